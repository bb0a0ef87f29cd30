"""--loss: a user's function that takes the place of the summed cross-entropy."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

from trainloop.errors import UsageError
from trainloop.models.fast.scoring import Scores

LossFunction = Callable[[Scores], Tensor]


def _made_up_sequences() -> list[list[float]]:
    """Their log-probabilities, from nearly certain tokens to very unlikely ones."""
    generator = random.Random(0)
    return [[-30.0], *([math.log(generator.random()) for _ in range(length)] for length in range(2, 65))]


def check_loss(function: LossFunction, device: torch.device) -> str:
    """Refuses one that is no sum. Returns its value on made-up scores, by which a resume knows it again."""
    sequences = _made_up_sequences()
    both = _value(function, sequences, device)
    if both != _value(function, sequences, device):
        return "varying"  # it is random, or keeps a state, so its values tell nothing
    apart = _value(function, sequences[::2], device) + _value(function, sequences[1::2], device)
    if not math.isclose(both, apart, rel_tol=1e-4, abs_tol=1e-6):
        raise UsageError(
            f"The loss is no sum: it is {both:.4g} for two batches together, and {apart:.4g} for the two apart. "
            "The run would depend on how rows fall into micro-batches. Use .sum() and not .mean(); the loop divides "
            "by the scored tokens of the whole update."
        )
    return f"{both:.4g}"


def _value(function: LossFunction, sequences: list[list[float]], device: torch.device) -> float:
    logprobs = torch.tensor([value for sequence in sequences for value in sequence], device=device, requires_grad=True)
    owners = torch.tensor([index for index, sequence in enumerate(sequences) for _ in sequence], device=device)
    balancing = torch.zeros(len(sequences), device=device)
    loss = function(Scores(logprobs, logprobs.sum(), owners, list(map(len, sequences)), balancing))
    if not (isinstance(loss, Tensor) and loss.ndim == 0):
        kind = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss returns a {kind}. Return a tensor of one number, as .sum() gives.")
    if not loss.requires_grad:
        raise UsageError("The loss has no gradient. Compute it from scores.logprobs, without detaching all of it.")
    if not loss.isfinite():
        raise UsageError(f"The loss is {loss.item()} for ordinary log-probabilities, which are below 0. Correct it.")
    return loss.item()
