"""Ways to turn an update's micro-batches into its gradient. Each returns this rank's sums."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.data.example import Example

Sums = dict[str, Tensor]
Batches = list[list[Example]]  # an empty one only keeps this rank in step; what it gives is zero


@dataclass
class Passes:
    """What a gradient rule may ask of the backend, and what it may know of the whole update."""

    forward: Callable[[list[Example]], Sums]
    backward: Callable[[Tensor, bool], None]  # divides by `units`; the flag marks the update's last call
    gather: Callable[[Any], list[Any]]  # one value from every rank, in rank order
    rank: int
    world_size: int
    rows: int
    units: int


def add_sums(totals: Sums, sums: Sums) -> None:
    """On the device and without waiting for it; in float64 where it has that, for long evaluations."""
    for name, value in sums.items():
        if name != "sequence_losses":
            totals[name] = totals.get(name, 0) + value.detach().to(torch.float32 if value.is_mps else torch.float64)


def summed(batches: Batches, passes: Passes, objective: Callable[[Sums], Tensor]) -> Sums:
    """For a loss that is a sum over rows."""
    totals: Sums = {}
    for number, examples in enumerate(batches, 1):
        sums = passes.forward(examples)
        passes.backward(objective(sums), number == len(batches))
        add_sums(totals, sums)
    return totals


def coupled(batches: Batches, passes: Passes, joint_loss: Callable[[Tensor, list[Example]], Tensor]) -> Sums:
    """For a loss over the "outputs" of all rows of the update, on all ranks, at one micro-batch's memory.

    A first pass without gradients gives the outputs, and so the loss's slope at each. A second carries those back.
    """
    if passes.world_size == len(batches) == 1 and batches[0]:
        loss = joint_loss(passes.forward(batches[0])["outputs"], batches[0])
        passes.backward(loss, True)
        return {"loss": loss.detach()}
    torch.manual_seed(seed := torch.initial_seed())
    with torch.no_grad():
        own = torch.cat([passes.forward(examples)["outputs"][: len(examples)] for examples in batches])
    by_rank = passes.gather((own.cpu(), [example for examples in batches for example in examples]))
    outputs = [each.to(own.device).requires_grad_() for each, _ in by_rank]
    loss = joint_loss(torch.cat(outputs), [example for _, examples in by_rank for example in examples])
    (slopes,) = torch.autograd.grad(loss, outputs[passes.rank])
    torch.manual_seed(seed)  # the same dropout masks again
    for number, (examples, slope) in enumerate(zip(batches, slopes.split(list(map(len, batches))), strict=True), 1):
        passes.backward((passes.forward(examples)["outputs"][: len(examples)] * slope).sum(), number == len(batches))
    return {"loss": loss.detach() * (passes.rank == 0)}


def clipped_and_noised(
    losses: Iterable[Tensor],
    parameters: list[nn.Parameter],
    clip: float,
    noise_multiplier: float,
    expected_rows: float,
    random: np.random.Generator,
) -> Sums:
    """DP-SGD on one process: each loss's gradient is clipped, and their sum gets noise once. It reveals no sums."""
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for loss in losses:
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        norm = float(nn.utils.get_total_norm(gradients))
        if math.isfinite(norm):  # skipping the whole update would give the row away
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient, alpha=clip / max(norm, clip))
    for parameter, total in zip(parameters, totals, strict=True):
        noise = torch.as_tensor(random.standard_normal(total.shape, dtype=np.float32), device=total.device)
        parameter.grad = total.add_(noise, alpha=noise_multiplier * clip).div_(expected_rows)
    return {}
