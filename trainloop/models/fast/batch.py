"""Lays sequences out as tensors: packed end to end, or padded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainloop.data.example import Tokens
from trainloop.data.packing import find_segments

SMALLEST_STEP = 64  # tokens
TOKEN_SIZES_PER_DOUBLING = 8  # padding adds 4% on average, and an eighth at most
KEY_SIZES_PER_DOUBLING = 2  # spare keys are only copied, and no query meets them
FEWEST_ROWS = 32
SHORTEST_LIMIT = 512  # on a row's length. The attention kernel starts work for so many tokens of every row.


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for a GPU."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(eq=False)
class Layout:
    """The segments of a pack. Each attends to itself and to the shared prefixes before it, and to nothing else."""

    lengths: list[int]
    contexts: list[list[int]]  # for each segment, the segments that it attends to, ending with itself

    def key_places(self) -> list[np.ndarray]:
        """For each segment, the places in the pack that it attends to."""
        starts = [0, *accumulate(self.lengths)]
        return [np.concatenate([np.arange(starts[i], starts[i + 1]) for i in context]) for context in self.contexts]


class RowBounds(NamedTuple):
    """A layout as tensors, for the variable-length attention kernel."""

    cu_seqlens_q: Tensor  # (segments + 1,) where each segment's begin
    cu_seqlens_k: Tensor
    key_places: Tensor | None  # each segment's keys, end to end, if some share theirs. Spare ones lie past the pack.
    longest: Tensor  # (at least the most keys of a segment, 0). As a shape, the number can vary under the compiler.

    @classmethod
    def of(cls, layout: Layout) -> "RowBounds":
        key_lengths = [sum(layout.lengths[index] for index in context) for context in layout.contexts]
        cu_seqlens_q = torch.tensor([0, *accumulate(layout.lengths)], dtype=torch.int32)
        cu_seqlens_k = torch.tensor([0, *accumulate(key_lengths)], dtype=torch.int32)
        key_places = None
        if key_lengths != layout.lengths:
            key_places = torch.from_numpy(np.concatenate(layout.key_places()))
        return cls(cu_seqlens_q, cu_seqlens_k, key_places, torch.empty(max(key_lengths), 0))


@dataclass
class Part:
    """What one rank runs of a pack that is split over several."""

    inputs: dict[str, Any]
    positions: Tensor  # within this part
    targets: Tensor
    predictions: Tensor  # which of the whole pack's these are


@dataclass
class TokenBatch:
    inputs: dict[str, Any]  # keyword arguments for the model
    positions: Tensor  # (predictions,) places in the flattened batch whose next token is scored
    targets: Tensor  # (predictions,) those tokens
    repeats: Tensor | None  # (labels,) each label's prediction, where rows share some; else they are one to one
    owners: Tensor  # (labels,) each label's sequence
    places: list[np.ndarray]  # for each sequence, where its tokens are in the flattened batch
    label_counts: list[int]  # per sequence
    part: Part | None = None
    balancing_weights: Tensor | None = None  # (sequences,) what each one's balancing loss counts for in the task's

    @property
    def labels(self) -> Tensor:
        """(labels,) the scored tokens, sequence by sequence."""
        return self.targets if self.repeats is None else self.targets[self.repeats]

    def to(self, device: torch.device, non_blocking: bool = False) -> "TokenBatch":
        def move(value: Any) -> Any:
            if isinstance(value, TokenBatch | Part):
                return replace(value, **move(vars(value)))
            if isinstance(value, dict):
                return {name: move(item) for name, item in value.items()}
            if isinstance(value, RowBounds):
                return RowBounds(*map(move, value))
            if not isinstance(value, Tensor):
                return value
            # From pinned memory the copy is queued behind the GPU's work, while the host prepares the next batch.
            return (value.pin_memory() if non_blocking else value).to(device, non_blocking=non_blocking)

        return move(self)


def packed_batch(sequences: Sequence[Tokens], share_prefixes: bool = False, trim: bool = False) -> TokenBatch:
    """`trim` leaves out the tokens from each sequence's last label on, which predict nothing that is scored."""
    ends = [_last_label(sequence) if trim else len(sequence) for sequence in sequences]
    segments, paths = find_segments([s.ids[:end] for s, end in zip(sequences, ends, strict=True)], share_prefixes)
    lengths = [len(segment.ids) for segment in segments]
    contexts: list[list[int]] = []
    for index, segment in enumerate(segments):
        contexts.append([*(contexts[segment.parent] if segment.parent is not None else []), index])
    layout = Layout(lengths, contexts)
    inputs = {
        "input_ids": torch.tensor([[token for segment in segments for token in segment.ids]]),
        "position_ids": torch.cat([torch.arange(s.depth, s.depth + len(s.ids)) for s in segments])[None],
        "row_bounds": RowBounds.of(layout),
        "layout": layout,  # for the kinds of attention that the host steers
    }
    starts = [0, *accumulate(lengths)]
    places = [np.concatenate([np.arange(starts[index], starts[index + 1]) for index in path]) for path in paths]
    return _with_labels(inputs, sequences, places)


def padded_batch(sequences: Sequence[Tokens]) -> TokenBatch:
    """Pads on the right, where a causal model cannot see it. Padding is known by its position, never by its id."""
    width = max(map(len, sequences))
    inputs = {
        "input_ids": torch.tensor([s.ids + s.ids[-1:] * (width - len(s)) for s in sequences]),
        "attention_mask": torch.tensor([[1] * len(s) + [0] * (width - len(s)) for s in sequences]),
    }
    return _with_labels(inputs, sequences, [row * width + np.arange(len(s)) for row, s in enumerate(sequences)])


def _last_label(sequence: Tokens) -> int:
    return len(sequence) - 1 - sequence.scored[::-1].index(True) if sequence.labels else 1


def _with_labels(inputs: dict[str, Any], sequences: Sequence[Tokens], places: list[np.ndarray]) -> TokenBatch:
    pairs = []
    for sequence, place in zip(sequences, places, strict=True):
        labels = np.flatnonzero(sequence.scored)
        pairs.append(np.stack([place[labels - 1], np.asarray(sequence.ids)[labels]]))
    counts = [pair.shape[1] for pair in pairs]
    predictions, repeats = np.concatenate(pairs, axis=1), None
    if sum(map(len, places)) > inputs["input_ids"].numel():  # a prefix is shared, and its labels may be too
        distinct, inverse = np.unique(predictions, axis=1, return_inverse=True)
        if distinct.shape != predictions.shape:
            predictions, repeats = distinct, torch.as_tensor(inverse.reshape(-1))
    positions, targets = torch.as_tensor(predictions).contiguous()
    owners = torch.as_tensor(np.repeat(np.arange(len(counts)), counts))
    return TokenBatch(inputs, positions, targets, repeats, owners, places, counts)


# A compiled pack is padded to one of a few sizes, so that a CUDA graph of each can be replayed.


def padded_to_size(inputs: dict[str, Any], shares_prefixes: bool) -> dict[str, Any]:
    """The same pack as tensors alone. Padding comes last, as rows of its own, so every token keeps its place."""
    layout: Layout = inputs["layout"]
    tokens = sum(layout.lengths)
    size = round_up(tokens, TOKEN_SIZES_PER_DOUBLING)

    padding = [min(SHORTEST_LIMIT, size - start) for start in range(tokens, size, SHORTEST_LIMIT)]
    lengths = layout.lengths + padding
    lengths += [0] * (_power_of_two(len(lengths), at_least=FEWEST_ROWS) - len(lengths))
    contexts = layout.contexts + [[row] for row in range(len(layout.lengths), len(lengths))]
    bounds = RowBounds.of(Layout(lengths, contexts))

    key_places = None
    if shares_prefixes:  # also where this pack shares none, so that one compiled block serves all packs
        key_places = torch.arange(size) if bounds.key_places is None else bounds.key_places
        spare = round_up(len(key_places), KEY_SIZES_PER_DOUBLING) - len(key_places)
        key_places = pad(key_places, (0, spare), value=size)
    longest = torch.empty(_power_of_two(len(bounds.longest), at_least=SHORTEST_LIMIT), 0)
    return {
        "input_ids": pad(inputs["input_ids"], (0, size - tokens)),
        "position_ids": pad(inputs["position_ids"], (0, size - tokens)),
        "row_bounds": bounds._replace(key_places=key_places, longest=longest),
    }


def is_padded_to_size(inputs: dict[str, Any]) -> bool:
    """Only such a pack lacks the layout."""
    return "row_bounds" in inputs and "layout" not in inputs


def round_up(count: int, sizes_per_doubling: int) -> int:
    step = max(SMALLEST_STEP, _power_of_two(count) // (2 * sizes_per_doubling))
    return step * math.ceil(count / step)


def _power_of_two(count: int, at_least: int = 1) -> int:
    return 1 << (max(count, at_least) - 1).bit_length()
