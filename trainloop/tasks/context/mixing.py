"""What is added to the training rows, and how several data sets are mixed."""

import math
from dataclasses import replace

import numpy as np

from trainloop.config.tasks.context import ContextSettings
from trainloop.data.dataset import DerivedPart, Part
from trainloop.data.example import Example, Tokens
from trainloop.errors import UsageError
from trainloop.tasks.context.rows import units_of

SMALLEST_SHARE = 0.01


def mixing_probabilities(sizes: list[int]) -> list[float]:
    """By size, but a tiny set gets the smallest share, unless those shares would leave nothing for the others."""
    is_tiny = [size <= SMALLEST_SHARE * sum(sizes) for size in sizes]
    left = 1 - SMALLEST_SHARE * sum(is_tiny)
    if left < SMALLEST_SHARE / 2:
        return [size / sum(sizes) for size in sizes]
    others = sum(size for size, tiny in zip(sizes, is_tiny, strict=True) if not tiny)
    return [SMALLEST_SHARE if tiny else left * size / others for size, tiny in zip(sizes, is_tiny, strict=True)]


def draws_per_epoch(sizes: list[int]) -> list[int]:
    """An epoch ends once every set has been seen whole; those that run out sooner start again."""
    probabilities = mixing_probabilities(sizes)
    length = max(size / probability for size, probability in zip(sizes, probabilities, strict=True))
    return [math.ceil(round(probability * length, 6)) for probability in probabilities]


def with_added_prompts(part: Part, settings: ContextSettings, seed: int) -> Part:
    """Repeat prompts join their own row. Each negative prompt is a further row."""
    rows, random = len(part.positions), np.random.RandomState(seed)
    if settings.add_negative_prompt and rows < 2:
        raise UsageError(f"--add-negative-prompt needs another row to borrow from, and {part.name} has only one.")
    repeats = random.random_sample(rows) < settings.repeat_prob
    partners = (np.arange(rows) + random.randint(1, max(rows, 2), rows)) % rows
    questions = random.randint(2**31, size=rows)

    def make(row: int) -> Example:
        example = part.fetch(row % rows)
        sequences, with_context = example.sequences, example.extra["with_context"]
        if row >= rows:  # the other row's context is in the prompt, for the teacher as for the student
            borrowed = part.fetch(partners[row - rows]).extra["with_context"]
            with_context = [borrowed[questions[row - rows] % len(borrowed)]]
            sequences = [Tokens(**with_context[0])]
        elif repeats[row] and (repeat := example.extra["repeat"]):
            sequences, with_context = [*sequences, Tokens(**repeat[0])], with_context + repeat[1:]
        extra = {"context": example.extra["context"], "with_context": with_context}
        return replace(example, sequences=sequences, units=units_of(sequences, settings), extra=extra)

    return DerivedPart(part, 2 * rows if settings.add_negative_prompt else rows, make)
