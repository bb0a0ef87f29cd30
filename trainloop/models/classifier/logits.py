"""Gives a classifier's logits for each sequence, by the fastest path that is exact for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trainloop.data.example import Tokens
from trainloop.models.causality import is_decoder
from trainloop.models.fast.attention import use_attention
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.miniature import text_layers

Inputs = dict[str, Any]  # for one forward

UNPADDED_ATTENTION = "trainloop_unpadded"


@dataclass
class TypedTokens(Tokens):
    """For the encoders that tell the two texts of a pair apart by their tokens' types."""

    types: Sequence[int] = ()


class PaddedLogits:
    """By the model's own forward."""

    def __init__(self, model: Any, fast_path: FastPath) -> None:
        self.model = model
        self.fast_path = fast_path
        config = model.config.get_text_config()
        self._options = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        fast_path.install(model)

    def collate(self, sequences: Sequence[Tokens]) -> list[Inputs]:
        if self.fast_path.layout == "single":
            return [self._lay_out([sequence]) for sequence in sequences]
        return [self._lay_out(sequences)]

    def __call__(self, batch: list[Inputs]) -> Tensor:
        """(sequences, outputs), in fp32."""
        return torch.cat([self._forward(inputs) for inputs in batch]).float()

    def _lay_out(self, sequences: Sequence[Tokens]) -> Inputs:
        width = max(map(len, sequences))

        def padded(rows: list[Sequence[int]], filling: int) -> Tensor:
            return torch.tensor([[*row, *[filling] * (width - len(row))] for row in rows])

        padding = self.model.config.get_text_config().pad_token_id or 0
        inputs = {
            "input_ids": padded([sequence.ids for sequence in sequences], padding),
            "attention_mask": padded([[1] * len(sequence) for sequence in sequences], 0),
        }
        types = [sequence.types if isinstance(sequence, TypedTokens) else () for sequence in sequences]
        if any(types):
            inputs["token_type_ids"] = padded(types, 0)
        return inputs

    def _forward(self, inputs: Inputs) -> Tensor:
        return self.model(**inputs, **self._options).logits


class PackedEncoderLogits(PaddedLogits):
    def __init__(self, model: Any, fast_path: FastPath) -> None:
        super().__init__(model, fast_path)
        use_attention(model, UNPADDED_ATTENTION)
        self._stack = _layer_stack(model)

    def _lay_out(self, sequences: Sequence[Tokens]) -> Inputs:
        inputs = super()._lay_out(sequences)
        return inputs | {"unpadding": Unpadding.of(inputs["attention_mask"])}

    def _forward(self, inputs: Inputs) -> Tensor:
        with _without_padding(self._stack, inputs["unpadding"]):
            return super()._forward(inputs)


class PackedDecoderLogits(PaddedLogits):
    """The head reads each sequence's last token. Sequences that start alike compute that start once."""

    def __init__(self, model: Any, fast_path: FastPath, graphs: Graphs | None) -> None:
        super().__init__(model, fast_path)
        self._scorer = Scorer(model, fast_path, balancing_weight=0, graphs=graphs)

    def _lay_out(self, sequences: Sequence[Tokens]) -> Inputs:
        batch = self._scorer.pack(sequences)
        return {"pack": batch.inputs, "ends": torch.tensor([int(places[-1]) for places in batch.places])}

    def _forward(self, inputs: Inputs) -> Tensor:
        hidden = self._scorer.backbone(inputs["pack"]).last_hidden_state
        return self.model.score(hidden[0].index_select(0, inputs["ends"]))


def logits_by(model: Any, fast_path: FastPath, graphs: Graphs | None = None) -> PaddedLogits:
    if fast_path.layout != "packed":
        return PaddedLogits(model, fast_path)
    if is_decoder(model):
        return PackedDecoderLogits(model, fast_path, graphs)
    return PackedEncoderLogits(model, fast_path)


# A packed encoder's layers run on the real tokens alone. Its embeddings and its head still see the padded batch.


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


def _layer_stack(model: Any) -> nn.Module:
    """The module that runs the layers one after another."""
    first = text_layers(model)[0]
    layers = next(module for module in model.modules() if first in module.children())
    return next(module for module in model.modules() if layers in module.children())


@contextmanager
def _without_padding(stack: nn.Module, unpadding: Unpadding) -> Iterator[None]:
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
