"""Runs an encoder's layers on the real tokens alone. Its embeddings and its head still see the padded batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trainloop.models.miniature import text_layers

UNPADDED_ATTENTION = "trainloop_unpadded"


@dataclass
class Unpadding:
    mask: Tensor  # (rows, length) true for the real tokens
    places: Tensor  # (tokens,) where those are in the flattened batch
    sources: Tensor  # (rows * length,) the token that fills each place; padding repeats its row's last
    lengths: list[int]

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        return cls(mask.bool(), mask.flatten().nonzero()[:, 0], mask.flatten().cumsum(0) - 1, mask.sum(1).tolist())

    def to(self, device: torch.device, non_blocking: bool = False) -> "Unpadding":
        mask, places, sources = (
            each.to(device, non_blocking=non_blocking) for each in (self.mask, self.places, self.sources)
        )
        return Unpadding(mask, places, sources, self.lengths)

    def unpad(self, padded: Tensor) -> Tensor:
        """(rows, length, ...) to (1, tokens, ...)."""
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def pad(self, packed: Tensor) -> Tensor:
        return packed[0].index_select(0, self.sources).unflatten(0, self.mask.shape)


def layer_stack(model: Any) -> nn.Module:
    """The module that runs the layers one after another."""
    first = text_layers(model)[0]
    layers = next(module for module in model.modules() if first in module.children())
    return next(module for module in model.modules() if layers in module.children())


@contextmanager
def without_padding(stack: nn.Module, unpadding: Unpadding) -> Iterator[None]:
    def before(_stack: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if args:
            return (unpadding.unpad(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": unpadding.unpad(kwargs["hidden_states"])}

    def after(_stack: nn.Module, _args: Any, output: Any) -> None:
        output.last_hidden_state = unpadding.pad(output.last_hidden_state)

    with stack.register_forward_pre_hook(before, with_kwargs=True), stack.register_forward_hook(after):
        yield


def unpadded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    unpadding: Unpadding,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    attend = partial(scaled_dot_product_attention, dropout_p=options.get("dropout", 0.0), scale=options.get("scaling"))
    if query.is_cpu:  # where a call costs little and padding much, and the kernel for 16 bits is the slower one
        rows = zip(*(tensor.float().split(unpadding.lengths, dim=2) for tensor in (query, key, value)), strict=True)
        with torch.autocast("cpu", enabled=False):
            return torch.cat([attend(*row).transpose(1, 2) for row in rows], dim=1).to(value.dtype), None
    return attend_side_by_side(attend, unpadding, query, key, value), None


def attend_side_by_side(attend: Callable[..., Tensor], unpadding: Unpadding, *packed: Tensor) -> Tensor:
    query, key, value = (unpadding.pad(tensor.transpose(1, 2)).transpose(1, 2) for tensor in packed)
    return unpadding.unpad(attend(query, key, value, unpadding.mask[:, None, None]).transpose(1, 2))


AttentionInterface.register(UNPADDED_ATTENTION, unpadded_attention)
