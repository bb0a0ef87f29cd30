"""Reads a row's label, and settles the set of labels from all training rows."""

import ast
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from trainloop.data.dataset import Examples, Part
from trainloop.data.text.messages import kind
from trainloop.data.text.spans import check_characters
from trainloop.errors import BadRow, UsageError, abridge, suggest

logger = logging.getLogger(__name__)

Label = str | list[str] | float  # one class, several, or the number to predict

MAX_LABEL_CHARACTERS = 1000
MAX_CLASSES = 100_000
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


def read_number(value: Any, column: str) -> float:
    """A table has every cell as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) < 1e18:  # its square must fit into fp32
            return number
    shown = repr(value[:40]) if isinstance(value, str) else f"{value!r:.40}"
    raise BadRow(f"{column!r} is {shown}. Write a finite number, with a decimal point, as in 3.5.")


def read_classes(value: Any, column: str) -> str | list[str]:
    if isinstance(value, str) and value.strip().startswith("["):  # a list in a cell, as JSON or pandas writes it
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip())
    if not isinstance(value, list):
        return _name(value, column)
    names = [_name(item, column) for item in value]
    if len(set(names)) < len(names):
        raise BadRow(f"{column!r} lists a label twice. List the labels that apply, by name, and not a 0 or 1 for each.")
    return sorted(names)


def _name(value: Any, column: str) -> str:
    """1, 1.0 and "1" are one label, whichever kind of file they come from."""
    if isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false")):
        return str(value).lower()
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise BadRow(f"{column!r} is {kind(value) if value == value else 'NaN'}. Write a name, a number or a list.")
    name = str(value)
    if not name.strip():
        raise BadRow(f"{column!r} is empty. Fill it in or remove the row.")
    if len(name) > MAX_LABEL_CHARACTERS:
        raise BadRow(f"{column!r} has over {MAX_LABEL_CHARACTERS:,} characters. Name the labels with --label-field.")
    check_characters(name)
    return re.sub(r"\.0+$", "", name) if _NUMBER.fullmatch(name) else name


def labels_in(examples: Examples) -> Iterator[Label]:
    return (extra["label"] for part in examples.parts for extra in part.extras())


def as_list(label: Any) -> list[str]:
    return label if isinstance(label, list) else [label]


def count_classes(examples: Examples) -> Counter[str]:
    return Counter(name for label in labels_in(examples) for name in as_list(label))


def sorted_classes(train: Examples) -> list[str]:
    """Numbers are sorted as numbers."""
    counts = count_classes(train)
    are_numbers = all(map(_NUMBER.fullmatch, counts))
    advice = "add --regression" if are_numbers else "check --label-field"
    if len(counts) > MAX_CLASSES:
        raise UsageError(f"The rows have {len(counts):,} labels, and the limit is {MAX_CLASSES:,}. Perhaps {advice}.")
    if len(counts) < 2:
        raise UsageError(f"The training rows have only the label {abridge(counts) or '[]'}. Add rows with another.")
    if len(counts) > max(10, len(train) / 2) or (are_numbers and any("." in name for name in counts)):
        logger.warning("%d rows have %d labels, such as %s. Perhaps %s.", len(train), len(counts), min(counts), advice)

    spellings = defaultdict(list)
    for name in sorted(counts):
        spellings["".join(name.casefold().split())].append(f"{name!r} ({counts[name]} rows)")
    for alike in [alike for alike in spellings.values() if len(alike) > 1][:20]:
        logger.warning("These labels differ only in case or spaces, and count as different: %s.", ", ".join(alike))
    return sorted(counts, key=float if are_numbers else str)


def refuse_unknown(examples: Examples, classes: list[str], multi_label: bool) -> None:
    known = set(classes)
    for index, label in enumerate(labels_in(examples)):
        if unknown := [name for name in as_list(label) if name not in known]:
            raise UsageError(
                f"{examples.fetch([index])[0].source}: the label {unknown[0]!r} is not among those that the model is "
                f"trained on.{suggest(unknown[0], classes)} Correct it, or add training rows that have it."
            )
        if isinstance(label, list) and len(label) != 1 and not multi_label:
            raise UsageError(
                f"{examples.fetch([index])[0].source}: the row has {len(label)} labels, and the model is trained to "
                "give one. Correct it, or train with --multi-label."
            )


def rarest_classes(part: Part) -> np.ndarray:
    """A number for each row's class or, if it has several, for the rarest."""
    labels = [as_list(extra["label"]) for extra in part.extras()]
    counts = Counter(name for names in labels for name in names)
    rank = {name: index for index, name in enumerate(sorted(counts, key=lambda name: (counts[name], name)))}
    return np.array([min(map(rank.__getitem__, names), default=-1) for names in labels])
