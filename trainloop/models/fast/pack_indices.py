"""Indices with which a GPU attends over a pack in a few padded groups. They are made once for all layers."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trainloop.models.fast.batch import Layout, to_device

SHORTEST_GROUP = 32  # shorter segments are cheaper to pad than to launch apart


@dataclass
class Group:
    """Segments of like length, each padded with copies of its last token."""

    queries: Tensor  # (segments, queries) places in the pack
    keys: Tensor  # (segments, keys)
    positions: Tensor | None  # (segments, queries) each query's index among its keys, if a prefix comes before it


@lru_cache(maxsize=2)
def padded_groups(layout: Layout, device: torch.device) -> tuple[list[Group], Tensor]:
    """The groups, and where each token of the pack is among their queries. Padding at most doubles a length."""
    contexts = layout.key_places()
    members = defaultdict(list)
    for length, context in zip(layout.lengths, contexts, strict=True):
        members[_size_class(length), _size_class(len(context))].append((length, context))

    groups, found_at, padded_tokens = [], np.empty(sum(layout.lengths), dtype=np.int64), 0
    for segments in members.values():
        queries = _padded([context[-length:] for length, context in segments])
        keys = _padded([context for _, context in segments])
        positions = None
        if any(len(context) > length for length, context in segments):
            positions = to_device(_padded([np.arange(len(context))[-length:] for length, context in segments]), device)
        groups.append(Group(to_device(queries, device), to_device(keys, device), positions))
        for length, context in segments:
            found_at[context[-length:]] = padded_tokens + np.arange(length)
            padded_tokens += queries.shape[1]
    return groups, to_device(found_at, device)


def _size_class(length: int) -> int:
    return (max(length, SHORTEST_GROUP) - 1).bit_length()


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows]).astype(np.int64)
