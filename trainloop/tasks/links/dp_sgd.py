"""DP-SGD on one process: secure random numbers, Poisson sampling, the noisy gradient and the privacy budget."""

import json
import logging
import math
import os
import secrets
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainloop.checkpoint.atomic import write_file
from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.config.tasks.embedding import LEDGER, PrivacySettings
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError, reading

logger = logging.getLogger(__name__)

# Few floats can come out of a single draw, so its last bits may show whether a value was added to it.
# A sum of several leaves no such gaps (Holohan and Braghin, 2021).
DRAWS_PER_NORMAL = 4
History = tuple[tuple[float, float, int], ...]  # stretches of noise multiplier, sampling rate and steps
LARGEST_FOR_PRV = 50  # beyond this epsilon, its grid overflows or fills the memory


class SecureRandom:
    """The operating system's cryptographic generator, with the methods of NumPy's. No draw gives another away."""

    def random(self, size: int) -> np.ndarray:
        """Uniform between 0 and 1, and never either."""
        bits = np.frombuffer(os.urandom(8 * size), dtype=np.uint64) >> 12
        return (bits + 0.5) / 2**52

    def integers(self, below: int, size: int) -> list[int]:
        return [secrets.randbelow(below) for _ in range(size)]

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        draws = (torch.special.ndtri(torch.from_numpy(self.random(size))).numpy() for _ in range(DRAWS_PER_NORMAL))
        return np.reshape(sum(draws), shape) / math.sqrt(DRAWS_PER_NORMAL)


class PrivateGradient:
    """That of one update: each row's gradient is clipped, and their sum gets noise once."""

    def __init__(self, parameters: list[nn.Parameter], clip: float) -> None:
        self.parameters = parameters
        self.clip = clip
        self.totals = [torch.zeros_like(parameter) for parameter in parameters]

    def take_row(self) -> None:
        """Move the gradient that one row's backward pass has left in the parameters into the sum."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients))
        for parameter, total in zip(self.parameters, self.totals, strict=True):
            # A gradient that is not finite is left out. Skipping the whole update would give the row away.
            if parameter.grad is not None and math.isfinite(norm):
                total.add_(parameter.grad, alpha=self.clip / max(norm, self.clip))
            parameter.grad = None

    def release(self, noise_multiplier: float, expected_rows: int, random: SecureRandom) -> None:
        """Leave the noisy mean in the parameters, for the optimiser."""
        for parameter, total in zip(self.parameters, self.totals, strict=True):
            noise = torch.as_tensor(random.standard_normal(total.shape)).to(total)
            parameter.grad = total.add_(noise, alpha=noise_multiplier * self.clip).div_(expected_rows)


@cache
def epsilon_of(history: History, delta: float) -> float:
    """The lower of two upper bounds: Opacus's PRV accountant where it can be computed, and its Renyi one."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    if not history:
        return 0.0
    if any(sigma == 0 for sigma, *_ in history):
        return math.inf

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

    sigma: float  # set by `resume`, so that no step can be taken before the noise is known

    def __init__(self, config: Config, edges: int) -> None:
        privacy, expected_rows = config.own(PrivacySettings), config.batch.global_batch_size
        self.run = config.run
        self.target_epsilon = privacy.epsilon
        self.rate = expected_rows / edges
        self.delta = privacy.delta or 1 / edges
        self.given_sigma = privacy.noise_multiplier or 0.0
        self.ledger = Path(config.run.output_dir).expanduser() / LEDGER
        self.history: History = ()

    def resume(self, saved: list[Any], steps_left: int) -> None:
        """`saved` is a checkpoint's history. With --epsilon, what is left of it sets the noise."""
        if self.run.resume and self.ledger.exists():
            with reading(self.ledger, "Restore it: without it, epsilon could be too low."):
                saved = max(saved, read_json_object(self.ledger)["history"], key=_steps)
        elif saved and not self.run.allow_changes:
            raise UsageError(
                f"{self.ledger} is missing, so the steps taken after the checkpoint are unknown, and epsilon could be "
                "too low. Restore it or, if there were none, add --allow-changes."
            )
        self.history = tuple(map(tuple, saved))
        if self.target_epsilon is None:
            self.sigma = self.given_sigma
        else:
            self.sigma = self._solve(self.target_epsilon, steps_left)
            if self.history and self.sigma > (before := self.history[-1][0]):
                logger.warning(
                    "To stay within --epsilon, the noise multiplier rises from %.4g to %.4g. To keep it, resume with a "
                    "larger --epsilon and --allow-changes.",
                    before,
                    self.sigma,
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
            if fits(middle):
                high = middle
            else:
                low = middle
        return high


def _steps(history: Any) -> int:
    return sum(steps for *_, steps in history)


class PoissonSchedule(Schedule):
    """Each update takes every edge with the same chance."""

    def __init__(self, ordinary: Schedule, random: SecureRandom) -> None:
        """It has as many steps and epochs as the `ordinary` schedule."""
        super().__init__(ordinary.sizes, ordinary.global_batch_size, max_steps=ordinary.total_steps)
        self.edges, self.random = sum(self.sizes), random
        if self.global_batch_size > self.edges:
            raise UsageError(f"--global-batch-size {self.global_batch_size} is above the {self.edges} edges. Lower it.")

    def rows(self, step: int) -> list[int]:
        return np.flatnonzero(self.random.random(self.edges) < self.global_batch_size / self.edges).tolist()
