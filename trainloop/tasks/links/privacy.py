"""Edge-level differential privacy: what a private run refuses, how it samples, and what it has spent."""

import json
import logging
import math
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from trainloop.checkpoints.atomic import write_file
from trainloop.checkpoints.folder import PRIVACY_LEDGER
from trainloop.config import Config, read_json_object
from trainloop.data.dataset import Examples
from trainloop.data.files import read_lines
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.settings import flag

logger = logging.getLogger(__name__)

History = tuple[tuple[float, float, int], ...]  # stretches of noise multiplier, sampling rate and steps
LARGEST_FOR_PRV = 50  # beyond this epsilon, its grid overflows or fills the memory
_REFUSED = {
    "test_size": "the edges that it holds out would be evaluated without protection",
    "train_weights": "every edge must have the same chance to be drawn",
    "train_ratios": "one edge would change which others are kept",
    "train_pools": "the guarantee does not cover metrics on training edges",
    "report_to": "trackers record when each update ends, which gives its size away",
    "profile": "the guarantee does not cover timings",
    "ds_config": "DeepSpeed does not give the gradient of a single edge",
    "fsdp": "FSDP does not give the gradient of a single edge",
}


def check_private_settings(config: Config) -> None:
    for name in config.changed(_REFUSED):
        raise UsageError(f"--private excludes {flag(name)}: {_REFUSED[name]}. Drop it.")
    if (config.epsilon is None) == (config.noise_multiplier is None):
        raise UsageError("--private needs exactly one of --epsilon and --noise-multiplier.")
    if not config.corpus_path:
        raise UsageError("--private needs --corpus-path: the public nodes to draw negatives from, as id<TAB>text.")
    if config.mx in ("fp16", "fp8"):
        raise UsageError(f"--private excludes --mx {config.mx}: its scaling depends on the edges. Use bf16 or no.")
    if find_spec("opacus") is None:
        raise UsageError("--private needs Opacus's accountant. Install it with: pip install opacus")


def read_corpus(name: str) -> list[str]:
    texts: dict[str, str] = {}
    try:
        for number, line in enumerate(read_lines(Path(name).expanduser()), 1):
            node, _, text = (part.strip() for part in line.partition("\t"))
            if (number == 1 and (node.lower(), text.lower()) == ("id", "text")) or not line.strip():
                continue
            if not text or node in texts:
                fault = f"the id {node} occurs twice. Keep one" if text else "a line must be id<TAB>text. Correct it"
                raise UsageError(f"{name}:{number}: {fault}.")
            texts[node] = text
    except (OSError, EOFError, UnicodeError) as error:
        raise UsageError(f"Cannot read --corpus-path {name}: {error}") from None
    if not texts:
        raise UsageError(f"--corpus-path {name} is empty. List every node as id<TAB>text.")
    return list(texts.values())


def refuse_repeated_edges(edges: Examples) -> None:
    seen: dict[frozenset[int], int] = {}
    for row, extra in enumerate(extra for part in edges.parts for extra in part.extras()):
        if (first := seen.setdefault(frozenset(extra["nodes"]), row)) != row:
            later, earlier = (example.source for example in edges.fetch([row, first]))
            raise UsageError(
                f"{later}: this edge repeats {earlier}, in one direction or the other, and would get less protection "
                "than stated. Keep each edge once."
            )


@cache
def epsilon_of(history: History, delta: float) -> float:
    """The lower of two upper bounds: Opacus's PRV accountant where it can be computed, and its Renyi one."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    if not history or any(sigma == 0 for sigma, *_ in history):
        return math.inf if history else 0.0

    def ask(accountant: Any) -> float:
        accountant.history = list(history)
        with warnings.catch_warnings(action="ignore"):  # of a bound that is looser than it could be
            return float(accountant.get_epsilon(delta))

    renyi = ask(RDPAccountant())
    try:
        tight = ask(PRVAccountant()) if renyi < LARGEST_FOR_PRV else math.inf
    except (ValueError, RuntimeError):  # its grid cannot resolve this delta
        tight = math.inf
    return tight if 0 < tight < renyi else renyi


class Accountant:
    """Counts a step on disk before it is taken, so that steps which a crash undoes stay counted."""

    def __init__(self, config: Config, edges: int) -> None:
        assert config.global_batch_size is not None
        if config.global_batch_size > edges:
            raise UsageError(f"--global-batch-size {config.global_batch_size} is above the {edges} edges. Lower it.")
        self.config, self.rate, self.delta = config, config.global_batch_size / edges, config.delta or 1 / edges
        self.ledger = Path(config.output_dir).expanduser() / PRIVACY_LEDGER
        self.sigma = config.noise_multiplier or 0.0
        self.history: History = ()

    def resume(self, saved: list[Any], steps_left: int) -> None:
        """`saved` is a checkpoint's history. With --epsilon, what is left of it sets the noise."""
        if self.config.resume and self.ledger.exists():
            saved = max(saved, read_json_object(self.ledger)["history"], key=_steps)
        elif saved and not self.config.allow_changes:
            raise UsageError(
                f"{self.ledger} is missing, so the steps taken after the checkpoint are unknown, and epsilon could be "
                "too low. Restore it or, if there were none, add --allow-changes."
            )
        self.history = tuple(map(tuple, saved))
        if self.config.epsilon is not None:
            self.sigma = self._solve(self.config.epsilon, steps_left)
            if self.history and self.sigma > (before := self.history[-1][0]):
                logger.warning(
                    "To stay within --epsilon, the noise multiplier rises from %.4g to %.4g. To keep it, resume with a "
                    "larger --epsilon and --allow-changes.",
                    *(before, self.sigma),
                )
        planned = epsilon_of(self._after(self.sigma, steps_left), self.delta)
        logger.info(
            "Noise multiplier %.4g: the run will end at epsilon %.4g, delta %.3g.", self.sigma, planned, self.delta
        )

    def spend(self) -> None:
        self.history = self._after(self.sigma, 1)
        write_file(self.ledger, json.dumps({"format_version": 1, "history": self.history}))

    def report(self) -> dict[str, Any]:
        return {
            "epsilon": epsilon_of(self.history, self.delta),
            "delta": self.delta,
            "noise_multiplier": self.sigma,
            "sampling_rate": self.rate,
            "noisy_steps": _steps(self.history),
        }

    def _after(self, sigma: float, steps: int) -> History:
        if self.history and self.history[-1][:2] == (sigma, self.rate):
            return (*self.history[:-1], (sigma, self.rate, self.history[-1][2] + steps))
        return (*self.history, (sigma, self.rate, steps)) if steps else self.history

    def _solve(self, target: float, steps: int) -> float:
        """The least noise, within 0.5%. Opacus's own search cannot start from a budget that is partly spent."""

        def fits(sigma: float) -> bool:
            return epsilon_of(self._after(sigma, steps), self.delta) <= target

        if self.history and (not steps or fits(self.history[-1][0])):
            return self.history[-1][0]
        low, high = 0.05, 1000.0
        if not fits(high):
            spent = epsilon_of(self.history, self.delta)
            raise UsageError(
                f"No amount of noise fits {steps} updates into --epsilon {target}, of which {spent:.3g} is spent. "
                "Raise it; on a resume, add --allow-changes."
            )
        while high > 1.005 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high


def _steps(history: Any) -> int:
    return sum(steps for *_, steps in history)


class PoissonSchedule(Schedule):
    """Each update takes every edge with the same chance. To draw one is to spend its share of the budget."""

    def __init__(self, sizes: list[int], config: Config, accountant: Accountant, random: np.random.Generator) -> None:
        super().__init__(sizes, config)
        self.accountant, self.random = accountant, random

    def rows(self, step: int) -> list[int]:
        self.accountant.spend()
        return np.flatnonzero(self.random.random(sum(self.sizes)) < self.accountant.rate).tolist()
