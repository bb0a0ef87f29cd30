"""Lays sequences out as tensors: packed end to end, or padded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trainloop.data.example import Tokens


@dataclass
class TokenBatch:
    inputs: dict[str, Any]  # keyword arguments for the model
    positions: Tensor  # (labels,) for each label, the place in the flattened batch that predicts it
    targets: Tensor  # (labels,) the label's token
    owners: Tensor  # (labels,) the label's sequence
    spans: list[slice]  # each sequence's place in the flattened batch
    label_counts: list[int]  # per sequence

    def to(self, device: torch.device, non_blocking: bool = False) -> "TokenBatch":
        def move(value: Any) -> Any:
            return value.to(device, non_blocking=non_blocking) if isinstance(value, Tensor) else value

        inputs = {name: move(value) for name, value in self.inputs.items()}
        return replace(
            self, inputs=inputs, positions=move(self.positions), targets=move(self.targets), owners=move(self.owners)
        )


def packed_batch(sequences: Sequence[Tokens]) -> TokenBatch:
    lengths = [len(sequence) for sequence in sequences]
    inputs = {
        "input_ids": torch.tensor([[token for sequence in sequences for token in sequence.ids]]),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "row_lengths": lengths,
    }
    return _with_labels(inputs, sequences, [0, *accumulate(lengths[:-1])])


def padded_batch(sequences: Sequence[Tokens]) -> TokenBatch:
    """Pads on the right, where a causal model cannot see it. Padding is known by its position, never by its id."""
    width = max(map(len, sequences))
    inputs = {
        "input_ids": torch.tensor([s.ids + s.ids[-1:] * (width - len(s)) for s in sequences]),
        "attention_mask": torch.tensor([[1] * len(s) + [0] * (width - len(s)) for s in sequences]),
    }
    return _with_labels(inputs, sequences, [row * width for row in range(len(sequences))])


def _with_labels(inputs: dict[str, Any], sequences: Sequence[Tokens], starts: list[int]) -> TokenBatch:
    labels = [
        (start + index - 1, sequence.ids[index], owner)
        for owner, (sequence, start) in enumerate(zip(sequences, starts, strict=True))
        for index, scored in enumerate(sequence.scored)
        if scored
    ]
    positions, targets, owners = torch.tensor(labels, dtype=torch.long).view(-1, 3).T.contiguous()
    spans = [slice(start, start + len(sequence)) for sequence, start in zip(sequences, starts, strict=True)]
    return TokenBatch(inputs, positions, targets, owners, spans, [sequence.labels for sequence in sequences])
