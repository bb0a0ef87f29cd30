"""The comparison that all start-up checks make: a candidate's results against a reference's, tensor by tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.data.prefixes import MIN_SHARED_TOKENS
from trainloop.errors import TrainingError, describe, is_out_of_memory
from trainloop.models.fast.attention import SHORT_ROW

GRADIENT_TOLERANCE = 1e-3  # in fp32, for any one tensor, relative to its norm

# Lengths at which a model starts to behave differently.
THRESHOLDS = (
    "sliding_window",
    "attention_chunk_size",
    "window_size",
    "attention_window_size",
    "keep_window_size",
    "original_max_position_embeddings",
    "index_topk",
    "floor_scale",
)
ROW_LENGTH = 48


class Mismatch(Exception):
    pass


@dataclass
class Expected:
    """One result of the reference, and how far from it a candidate's may lie."""

    value: Tensor
    tolerance: float
    relative_to: Tensor | float = 1.0
    order: float = math.inf  # of the norm that measures the difference. By default, the worst entry counts.

    def error(self, found: Tensor | float) -> float:
        return float(torch.linalg.vector_norm((found - self.value.float()) / self.relative_to, self.order))


Results = dict[str, Tensor]  # each name fits the sentence "... is off by 2%"
Reference = dict[str, Expected]


def by_norm(results: Results, tolerance: float) -> Reference:
    """Each tensor as a whole, relative to its norm."""
    norms = {name: float(value.float().norm()) for name, value in results.items()}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = max(1e-3 * max(norms.values()), 1e-30)
    return {name: Expected(value, tolerance, max(norms[name], floor), order=2) for name, value in results.items()}


def compare(found: Results, reference: Reference) -> None:
    """Raises Mismatch for the first result that is too far off. A gradient that is missing counts as zero."""
    for name, expected in reference.items():
        error = expected.error(found.get(name, 0.0))
        if not error <= expected.tolerance:  # it may be NaN
            raise Mismatch(f"{name} is off by {error:.2%}")


def problem_in(check: Callable[..., None], *arguments: Any) -> str | None:
    """Runs a check, and says why its candidate fails, if it does."""
    try:
        check(*arguments)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, TrainingError):  # the machine's fault, not the candidate's
            raise
        return f"it fails with {describe(error).splitlines()[0]}"
    return None


def gradients_of(model: torch.nn.Module) -> Results:
    return {f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}


def probe_lengths(config: Any, longest: int) -> list[int]:
    """Unequal, and one of them past every threshold that the data crosses."""
    config = config.get_text_config()
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    crossed = [value for name in THRESHOLDS if type(value := settings.get(name)) is int and 0 < value < longest]
    if longest > SHORT_ROW:  # where our own attention changes its kernel
        crossed.append(SHORT_ROW)
    return [min(length, longest) for length in (11, max(crossed, default=0) + ROW_LENGTH, 3, 23)]


def probe_rows(model: Any, longest: int) -> list[Tokens]:
    """The two ends of each are scored."""
    config = model.config.get_text_config()
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in probe_lengths(config, longest):
        ids = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        rows.append(Tokens(ids, [i < 6 or i > length - ROW_LENGTH // 2 for i in range(length)]))
    rows[0].ids[-2:] = [config.vocab_size - 1] * 2  # added tokens come last
    if len(rows[1]) > MIN_SHARED_TOKENS + 4:  # it shares a prefix, with labels in it, and then goes its own way
        rows.append(Tokens(rows[1].ids[:-4] + rows[2].ids, rows[1].scored[:-4] + [True] * len(rows[2])))
    return rows
