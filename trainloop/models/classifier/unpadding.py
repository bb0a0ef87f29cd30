"""Runs an encoder's layers on the real tokens alone. Its embeddings and its head still see the padded batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from trainloop.models.miniature import text_layers

UNPADDED_ATTENTION = "trainloop_unpadded"


@dataclass
class Unpadding:
    mask: Tensor  # (rows, length) true for the real tokens
    places: Tensor  # (tokens,) where those are in the flattened batch
    sources: Tensor  # (rows * length,) the token that fills each place; padding repeats its row's last

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        return cls(mask.bool(), mask.flatten().nonzero()[:, 0], mask.flatten().cumsum(0) - 1)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Unpadding":
        return Unpadding(*(tensor.to(device, non_blocking=non_blocking) for tensor in vars(self).values()))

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
    """Takes (1, heads, tokens, width). Only here do the rows stand side by side again."""
    query, key, value = (unpadding.pad(tensor.transpose(1, 2)).transpose(1, 2) for tensor in (query, key, value))
    visible, dropout = unpadding.mask[:, None, None], options.get("dropout", 0.0)
    attended = nn.functional.scaled_dot_product_attention(
        query, key, value, visible, dropout, scale=options.get("scaling")
    )
    return unpadding.unpad(attended.transpose(1, 2)), None


AttentionInterface.register(UNPADDED_ATTENTION, unpadded_attention)
