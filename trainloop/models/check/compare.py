"""The comparison that all start-up checks make: a candidate's results against a reference's, tensor by tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainloop.errors import TrainingError, describe, is_out_of_memory

GRADIENT_TOLERANCE = 1e-3  # in fp32, for any one tensor, relative to its norm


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
