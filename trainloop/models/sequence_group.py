"""Sequence parallelism after DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank runs one stretch of the pack through the model. For attention it trades that for the whole pack on some of the
heads, so rows, prefixes and windows need no other treatment than on one rank.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainloop.models.fast.batch import Part, TokenBatch


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share each micro-batch. All call its methods together, and gradients flow back through them."""

    size: int
    rank: int = 0
    process_group: Any = None  # None in a dry run, which needs only the shapes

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


def with_own_part(batch: TokenBatch, group: SequenceGroup) -> TokenBatch:
    """The stretches are equally long, so the last ones end in padding."""
    tokens = batch.inputs["input_ids"].shape[1]
    length = math.ceil(tokens / group.size)
    start = group.rank * length
    inputs = dict(batch.inputs)
    for name in ("input_ids", "position_ids"):
        inputs[name] = nn.functional.pad(inputs[name], (0, length * group.size - tokens))[:, start : start + length]
    own = ((batch.positions >= start) & (batch.positions < start + length)).nonzero()[:, 0]
    return replace(batch, part=Part(inputs, batch.positions[own] - start, batch.targets[own], own))


def whole_logprobs(own: Tensor, batch: TokenBatch, group: SequenceGroup) -> Tensor:
    """Every rank gets those of all predictions, so that a task's loss needs to know of no split."""
    assert batch.part is not None
    return group.sum(own.new_zeros(len(batch.targets)).index_copy(0, batch.part.predictions, own))


def whole_pack(own: Tensor, group: SequenceGroup) -> Tensor:
    """From (this rank's tokens, width) to (all tokens, width), with the padding at the end."""
    before, after = group.rank * len(own), (group.size - 1 - group.rank) * len(own)
    return group.sum(nn.functional.pad(own, (0, 0, before, after)))


def attend_across_ranks(
    attend: Callable[..., Tensor],
    group: SequenceGroup,
    tokens: int,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Takes (1, heads, own tokens, width) and returns (1, own tokens, heads, width). The pack has `tokens`."""
    heads, length = query.shape[1:3]
    key_heads = _key_heads_to_divide(heads, key.shape[1], group.size)
    keys_by_rank = [len(range(rank, key_heads, group.size)) for rank in range(group.size)]
    heads_by_rank = [count * heads // key_heads for count in keys_by_rank]
    own_heads = heads_by_rank[group.rank]

    def to_whole_pack(tensor: Tensor, by_rank: list[int]) -> Tensor:
        tensor = tensor[0].to(value.dtype)  # under autocast, rotary tables widen queries and keys
        if len(tensor) < sum(by_rank):
            tensor = tensor.repeat_interleave(sum(by_rank) // len(tensor), dim=0)
        stretches = group.all_to_all(tensor, by_rank, [by_rank[group.rank]] * group.size)
        return stretches.unflatten(0, (group.size, -1)).transpose(0, 1).flatten(1, 2)[None, :, :tokens]

    first_head = sum(heads_by_rank[: group.rank])
    attended = attend(
        _on_some_heads(module, slice(first_head, first_head + own_heads), heads // key_heads),
        to_whole_pack(query, heads_by_rank),
        to_whole_pack(key, keys_by_rank),
        to_whole_pack(value, keys_by_rank),
    )
    padded = nn.functional.pad(attended[0], (0, 0, 0, 0, 0, length * group.size - tokens))
    stretches = padded.unflatten(0, (group.size, length)).transpose(1, 2).flatten(0, 1)
    return group.all_to_all(stretches, [own_heads] * group.size, heads_by_rank).transpose(0, 1)[None]


def _key_heads_to_divide(heads: int, key_heads: int, ranks: int) -> int:
    """Keys are repeated until the ranks get equally many, or else until each head has its own."""
    even = math.lcm(key_heads, ranks)
    return even if heads % even == 0 else heads


def _on_some_heads(module: nn.Module, heads: slice, heads_per_key: int) -> nn.Module:
    """A model's own attention function reads these two from its module."""
    view: Any = copy.copy(module)
    view.num_key_value_groups = heads_per_key
    if (sinks := getattr(module, "sinks", None)) is not None:
        vars(view)["sinks"] = sinks[heads]
    return view
