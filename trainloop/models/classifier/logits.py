"""Gives a classifier's logits for each sequence, by the fastest path that is exact for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.models.causality import is_decoder
from trainloop.models.classifier.unpadding import UNPADDED_ATTENTION, Unpadding, layer_stack, without_padding
from trainloop.models.fast.attention import use_attention
from trainloop.models.fast.backbone import Backbone
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.path import FastPath

Inputs = dict[str, Any]  # for one forward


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
        self._stack = layer_stack(model)

    def _lay_out(self, sequences: Sequence[Tokens]) -> Inputs:
        inputs = super()._lay_out(sequences)
        return inputs | {"unpadding": Unpadding.of(inputs["attention_mask"])}

    def _forward(self, inputs: Inputs) -> Tensor:
        with without_padding(self._stack, inputs["unpadding"]):
            return super()._forward(inputs)


class PackedDecoderLogits(PaddedLogits):
    """The head reads each sequence's last token. Sequences that start alike compute that start once."""

    def __init__(self, model: Any, fast_path: FastPath, graphs: Graphs | None) -> None:
        super().__init__(model, fast_path)
        self.backbone = Backbone(model, fast_path, graphs)

    def _lay_out(self, sequences: Sequence[Tokens]) -> Inputs:
        batch = self.backbone.pack(sequences)
        return {"pack": batch.inputs, "ends": torch.tensor([int(places[-1]) for places in batch.places])}

    def _forward(self, inputs: Inputs) -> Tensor:
        hidden = self.backbone(inputs["pack"]).last_hidden_state
        return self.model.score(hidden[0].index_select(0, inputs["ends"]))


def logits_by(model: Any, fast_path: FastPath, graphs: Graphs | None = None) -> PaddedLogits:
    if fast_path.layout != "packed":
        return PaddedLogits(model, fast_path)
    if is_decoder(model):
        return PackedDecoderLogits(model, fast_path, graphs)
    return PackedEncoderLogits(model, fast_path)
