"""Cuts rows into the micro-batches that suit a fast path, and counts what each computes."""

from collections.abc import Sequence

from trainloop.data.example import Example, sequences_of
from trainloop.data.packing import group_by_length, pack
from trainloop.data.prefixes import distinct_tokens, pack_by_prefix
from trainloop.models.fast.path import FastPath
from trainloop.models.memory.budget import Budget

PREFIXES_PAY_BELOW = 0.85  # the share of an update's tokens that is left once shared ones count once


def split_for(fast_path: FastPath, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
    if fast_path.layout == "single":
        return group_by_length(examples, budget.tokens, max_rows=1)
    if fast_path.layout == "padded":
        return group_by_length(examples, budget.tokens, max_rows)
    if "shared_prefixes" in fast_path.extras:
        total_tokens = sum(example.tokens for example in examples)
        if distinct_tokens(examples) < PREFIXES_PAY_BELOW * total_tokens:
            return pack_by_prefix(examples, budget.tokens_with_prefix, max_rows)
    return pack(examples, budget.tokens, max_rows)


def tokens_computed(fast_path: FastPath, examples: Sequence[Example]) -> int:
    lengths = [len(sequence) for sequence in sequences_of(examples)]
    if fast_path.layout == "padded":
        return len(lengths) * max(lengths)
    if "shared_prefixes" in fast_path.extras:
        return distinct_tokens(examples)
    return sum(lengths)
