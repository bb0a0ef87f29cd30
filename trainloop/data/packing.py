"""Divides the rows of an update among the ranks, and into micro-batches. No cut changes the result."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainloop.data.example import Example, sequences_of

MIN_SHARED_TOKENS = 16  # a shorter prefix saves less than its extra attention call costs


@dataclass(eq=False)
class MicroBatch:
    examples: list[Example]
    is_dummy: bool = False  # it only keeps a rank in step with the others, and what it gives is multiplied by 0
    collated: Any = None  # what the task's `collate` makes of it, if that was done ahead

    def weighted(self, sums: dict[str, Any]) -> dict[str, Any]:
        return {name: 0 * value for name, value in sums.items()} if self.is_dummy else sums


def divide_among_ranks(rows: Sequence[int], tokens: np.ndarray, world_size: int) -> list[list[int]]:
    """Give each row, longest first, to the rank with the fewest tokens so far."""
    rows_by_rank: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for row in sorted(rows, key=lambda row: -tokens[row]):
        load, rank = loads[0]
        rows_by_rank[rank].append(row)
        heapq.heapreplace(loads, (load + int(tokens[row]), rank))
    return rows_by_rank


def pack(examples: Sequence[Example], token_budget: int, max_rows: int) -> list[list[Example]]:
    """Few micro-batches of about equal size within both limits. An example above the budget goes alone."""
    fitting_tokens = sum(min(example.tokens, token_budget) for example in examples)
    fewest = max(math.ceil(fitting_tokens / token_budget), math.ceil(len(examples) / max_rows))
    batches: list[list[Example]] = [[] for _ in range(fewest)]
    open_batches = [(0, index) for index in range(fewest)]
    for example in sorted(examples, key=lambda example: -example.tokens):
        if open_batches and (open_batches[0][0] == 0 or open_batches[0][0] + example.tokens <= token_budget):
            load, index = heapq.heappop(open_batches)
        else:
            load, index = 0, len(batches)
            batches.append([])
        batches[index].append(example)
        if len(batches[index]) < max_rows:
            heapq.heappush(open_batches, (load + example.tokens, index))
    return batches


def group_by_length(examples: Sequence[Example], token_budget: int, max_rows: int) -> list[list[Example]]:
    """Micro-batches for padding: examples of like length together, with the padding counted against the budget."""

    def width(example: Example) -> int:
        return max(map(len, example.sequences))

    batches: list[list[Example]] = []
    sequences = 0
    for example in sorted(examples, key=width, reverse=True):
        sequences += len(example.sequences)
        if not batches or len(batches[-1]) == max_rows or sequences * width(batches[-1][0]) > token_budget:
            batches.append([])
            sequences = len(example.sequences)
        batches[-1].append(example)
    return batches


# Prefixes that sequences share are computed once


@dataclass
class Segment:
    """Consecutive tokens that one or more sequences have in common, together with all that comes before it."""

    ids: list[int]
    depth: int  # the position of its first token in those sequences
    parent: int | None  # the segment before it


def find_segments(sequences: Sequence[list[int]], share: bool = True) -> tuple[list[Segment], list[list[int]]]:
    """The segments, each after its parent, and for each sequence the segments that spell it."""
    if not share:
        return [Segment(ids, 0, None) for ids in sequences], [[index] for index in range(len(sequences))]
    segments: list[Segment] = []
    paths: list[list[int]] = [[] for _ in sequences]
    pending: list[tuple[list[int], int, int | None]] = [(list(range(len(sequences))), 0, None)]
    while pending:
        members, depth, parent = pending.pop()
        groups = defaultdict(list)
        for member in members:
            if opening := tuple(sequences[member][depth : depth + MIN_SHARED_TOKENS]):
                groups[opening].append(member)
        for group in groups.values():
            # What the first and the last in sorted order have in common, all have.
            first = min(sequences[member] for member in group)
            last = max(sequences[member] for member in group)
            end = common_length(first, last)
            for member in group:
                paths[member].append(len(segments))
            pending.append((group, end, len(segments)))
            segments.append(Segment(first[depth:end], depth, parent))
    return segments, paths


def distinct_tokens(examples: Sequence[Example]) -> int:
    segments, _ = find_segments([sequence.ids for sequence in sequences_of(examples)])
    return sum(len(segment.ids) for segment in segments)


def pack_by_prefix(examples: Sequence[Example], token_budget: int, max_rows: int) -> list[list[Example]]:
    """Micro-batches of rows that start alike. A shared token counts once against the budget."""
    batches: list[list[Example]] = []
    load = 0
    for example in sorted(examples, key=lambda example: example.sequences[0].ids):
        alone = distinct_tokens([example])
        shared = common_length(batches[-1][-1].sequences[0].ids, example.sequences[0].ids) if batches else 0
        added = alone - (shared if shared >= MIN_SHARED_TOKENS else 0)
        if batches and load + added <= token_budget and len(batches[-1]) < max_rows:
            batches[-1].append(example)
            load += added
        else:
            batches.append([example])
            load = alone
    return batches


def common_length(first: list[int], second: list[int]) -> int:
    if first is second:
        return len(first)
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
