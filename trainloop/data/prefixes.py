"""Finds the prefixes that sequences share, so that each is computed once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trainloop.data.example import Example, sequences_of

MIN_SHARED_TOKENS = 16  # a shorter prefix saves less than its extra attention call costs


@dataclass
class Segment:
    """A run of tokens that one or more sequences have in common, together with all that comes before it."""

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
