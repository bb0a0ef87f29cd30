"""Pads a pack to one of a few sizes, so that a CUDA graph of each can be replayed."""

import math
from typing import Any

import torch
from torch import nn

from trainloop.models.fast.batch import Layout, RowBounds

SMALLEST_STEP = 64  # tokens
TOKEN_SIZES_PER_DOUBLING = 8  # padding adds 4% on average, and an eighth at most
KEY_SIZES_PER_DOUBLING = 2  # spare keys are only copied, and no query meets them
FEWEST_ROWS = 32
SHORTEST_LIMIT = 512  # on a row's length. The attention kernel starts work for so many tokens of every row.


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
        key_places = nn.functional.pad(key_places, (0, spare), value=size)
    longest = torch.empty(_power_of_two(len(bounds.longest), at_least=SHORTEST_LIMIT), 0)
    return {
        "input_ids": nn.functional.pad(inputs["input_ids"], (0, size - tokens)),
        "position_ids": nn.functional.pad(inputs["position_ids"], (0, size - tokens)),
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
