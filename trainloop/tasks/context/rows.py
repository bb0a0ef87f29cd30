"""Encodes a context with its questions, adds prompts to the training rows, and mixes several data sets."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trainloop.config.tasks.context import ContextSettings
from trainloop.data.dataset import DerivedPart, Part
from trainloop.data.example import Example, Tokens
from trainloop.data.inputs import joined
from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import Row, text_field
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import Prompt, as_turns, text_or_messages
from trainloop.errors import BadRow, DropRow, UsageError
from trainloop.tasks.context.generator import ContextEncoder

REPEAT_PROMPT = "Repeat the text."
SMALLEST_SHARE = 0.01


def _units_of(sequences: list[Tokens], settings: ContextSettings) -> int:
    return 1 if settings.per_context_loss else sum(sequence.labels for sequence in sequences)


def encode_row(
    row: Row,
    settings: ContextSettings,
    ctx_len: int,
    exchange: Callable[[Prompt, str], Tokens],
    encoder: ContextEncoder | None,
) -> Example:
    """`exchange` encodes a prompt and its response. The baseline has no `encoder`.

    `extra` gets the encoder's tokens and, where the settings need them, the exchanges "with_context" in the prompt,
    and the "repeat" prompt without and then with it.
    """
    context = text_field(row, "context")
    prompts, responses = _items(row, "prompts", _prompt), _items(row, "responses", text_field)
    drop_if_unwanted(row)
    if len(prompts) != len(responses):
        raise BadRow(f"it has {len(prompts)} prompts and {len(responses)} responses. Give one for each.")

    def exchanges(with_context: bool, pairs: Any) -> list[Tokens]:
        return [exchange(_behind(context, prompt) if with_context else prompt, response) for prompt, response in pairs]

    pairs = list(zip(prompts, responses, strict=True))
    sequences = exchanges(settings.baseline, pairs)
    with_context = exchanges(True, pairs) if settings.use_kl_loss or settings.add_negative_prompt else []
    if max(map(len, sequences + with_context)) > ctx_len:
        raise DropRow(f"it is longer than --ctx-len {ctx_len}; raise it to keep such rows")
    if any(_labels(ours) != _labels(theirs) for ours, theirs in zip(sequences, with_context, strict=False)):
        raise BadRow("a response is tokenised differently after the context, so teacher and student cannot align.")
    example = Example(sequences, _units_of(sequences, settings), format="contexts")
    example.subjects = [context]
    example.given = [joined(context, *(turn.content() for prompt in prompts for turn in as_turns(prompt)))]
    if encoder is None:
        return example
    ids = encoder.tokenise(context)
    if len(ids) > min(ctx_len, encoder.max_tokens):
        raise DropRow("its context is longer than --ctx-len, or than the encoder can read")
    repeat = []
    if settings.repeat_prob:
        repeat += exchanges(False, [(REPEAT_PROMPT, context)])
        if settings.use_kl_loss:
            repeat += exchanges(True, [(REPEAT_PROMPT, context)])
    if max(map(len, repeat), default=0) > ctx_len:
        repeat = []
        example.notes.append("are too long for a repeat prompt")
    example.extra = {
        "context": ids,
        "with_context": list(map(_as_json, with_context)),
        "repeat": list(map(_as_json, repeat)),
    }
    return example


def _items(row: Row, name: str, read: Callable[[Row, str], Any]) -> list[Any]:
    if not (items := json_list(row.get(name), name)):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    named = {f"item {number} of {name}": item for number, item in enumerate(items, 1)}
    return [read(named, key) for key in named]


def _prompt(items: Row, name: str) -> Prompt:
    if not isinstance(items[name], list):
        return text_field(items, name)
    messages = text_or_messages(items, name)
    if isinstance(messages, str) or messages[-1].role != "user":
        raise BadRow(f"{name} must be text, or messages that end with the user's.")
    return messages


def _behind(context: str, prompt: Prompt) -> Prompt:
    if isinstance(prompt, str):
        return f"{context}\n\n{prompt}"
    return [*prompt[:-1], prompt[-1].with_parts(f"{context}\n\n", *prompt[-1].parts)]


def _as_json(sequence: Tokens) -> dict[str, Any]:
    return {"ids": sequence.ids, "scored": sequence.scored}


def _labels(sequence: Tokens) -> list[int]:
    return [token for token, scored in zip(sequence.ids, sequence.scored, strict=True) if scored]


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
        return replace(example, sequences=sequences, units=_units_of(sequences, settings), extra=extra)

    return DerivedPart(part, 2 * rows if settings.add_negative_prompt else rows, make)
