"""The ranks that share each micro-batch under --sequence-parallel, and the two exchanges that they need."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class SequenceGroup:
    """All of its ranks must call its methods together. Gradients flow back through both exchanges."""

    size: int
    rank: int = 0
    process_group: Any = None  # None in a rehearsal, which needs only the shapes

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Along the first dimension, rank r gets `sent[r]` entries, and gives `received[r]`."""
        return _AllToAll.apply(tensor, sent, received, self.process_group)

    def sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor, self.process_group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: list[int], received: list[int], process_group: Any) -> Tensor:
        ctx.way_back = received, sent, process_group
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        if process_group is not None:
            dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=process_group)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(upstream, *ctx.way_back), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        total = tensor.clone(memory_format=torch.contiguous_format)
        if process_group is not None:
            dist.all_reduce(total, group=process_group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(upstream, ctx.process_group), None
