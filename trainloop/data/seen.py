"""Chooses the test rows to score: those that training has not seen, and of many a sample.

A row is seen if all that precedes its last answer also precedes an answer that was trained on.
"""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from trainloop.config.groups import DataSettings

if TYPE_CHECKING:  # `trainloop report` imports this file, and needs no data library
    from trainloop.data.dataset import Examples, Part

logger = logging.getLogger(__name__)

LEFT_OUT, SCORED = "training_rows_left_out", "training_rows_scored"
NO_HASHES = np.empty(0, dtype=np.uint64)
_SAMPLE_SEED = 0  # not --seed, so that all runs are scored on the same rows


def identities(part: "Part") -> tuple[np.ndarray, np.ndarray]:
    """The hashes by which its examples are known again, each with the number of its example.

    Those of the tokens are among them, for rows that differ only beyond --ctx-len.
    """
    examples = np.arange(len(part.positions))
    aliases, owners = part.hashes("aliases")
    hashes = np.concatenate([part.whole_inputs(), part.column("hash"), aliases])
    return hashes, np.concatenate([examples, examples, owners])


def training_inputs(parts: Iterable["Part"], earlier: np.ndarray = NO_HASHES) -> np.ndarray:
    """What a model has seen once it has trained on these."""
    hashes = [earlier]
    for part in parts:
        hashes += [identities(part)[0], part.hashes("earlier_scored_inputs")[0]]
    return np.unique(np.concatenate(hashes))


def occurs_in(inputs: np.ndarray, part: "Part") -> np.ndarray:
    """For each of its examples."""
    is_seen = np.zeros(len(part.positions), dtype=bool)
    for hashes, owners in (identities(part), part.hashes("input_with_system_prompt")):
        is_seen[owners[np.isin(hashes, inputs)]] = True
    return is_seen


def leave_out_seen_rows(tests: list["Part"], inputs: np.ndarray, settings: DataSettings) -> None:
    for part in tests:
        if warning := choose_test_rows(part, occurs_in(inputs, part), settings):
            logger.warning("%s", warning)
        note_seen_turns(part, inputs, settings)


def note_seen_turns(part: "Part", inputs: np.ndarray, settings: DataSettings) -> None:
    """A new chat may hold earlier answers that were trained on. A metric of single turns passes over those."""
    if settings.keep_seen_test_rows or part.seen_scored:
        return
    earlier, owners = part.hashes("earlier_scored_inputs")
    rows, ends = part.column("row"), owners.searchsorted(owners, "right")
    for place in np.flatnonzero(np.isin(earlier, inputs)):
        part.seen_turns.setdefault(int(rows[owners[place]]), set()).add(int(place - ends[place]) - 1)


def choose_test_rows(part: "Part", is_seen: np.ndarray, settings: DataSettings) -> str | None:
    """Afterwards, the rows to score are the part's first ones. Returns a warning if training has seen any."""
    first_seen = part.fetch(int(is_seen.argmax())).source
    part.seen_left_out = 0
    if not (settings.keep_seen_test_rows or is_seen.all()):
        part.seen_left_out = int(is_seen.sum())
        part.positions, is_seen = part.positions[~is_seen], is_seen[~is_seen]

    order = np.arange(len(is_seen))
    if settings.max_test_rows and settings.test_sample == "random":
        order = in_random_order(part)
    scored, others = np.split(order, [settings.max_test_rows or len(order)])
    part.seen_scored = int(is_seen[scored].sum())
    part.positions = part.positions[np.concatenate([np.sort(scored), np.sort(others)])]
    sentence = describe_seen(part.seen_left_out, part.seen_scored)
    return f"{part.name}: {sentence} The first is {first_seen}." if sentence else None


def in_random_order(part: "Part") -> np.ndarray:
    """Of its examples. Two rows keep their order whichever others are left out, so all models get one sample."""
    rows = part.column("row")
    if part.is_held_out:  # as they are numbered in held_out.jsonl
        rows = np.unique(rows, return_inverse=True)[1]
    if rows.min() == rows.max():  # the pieces of one long text
        rows = part.column("piece")
    return np.random.RandomState(_SAMPLE_SEED).random_sample(rows.max() + 1)[rows].argsort(kind="stable")


def count_seen(tests: list["Examples"]) -> dict[str, int]:
    """What stands beside the scores of these test sets."""
    parts = [part for examples in tests for part in examples.parts]
    counts = {LEFT_OUT: sum(part.seen_left_out for part in parts), SCORED: sum(part.seen_scored for part in parts)}
    return {name: count for name, count in counts.items() if count}


def describe_seen(left_out: int, scored: int) -> str:
    sentences = []
    if left_out:
        sentences.append(f"{left_out} test rows also occur in training, and are left out of every score.")
    if scored:
        sentences.append(f"{scored} scored rows are training rows, whose scores say nothing about new ones.")
    return " ".join(sentences)
