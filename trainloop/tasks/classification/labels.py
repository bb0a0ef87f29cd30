"""Reads a row's label, and finds the classes and the labels' form from all training rows."""

import ast
import json
import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import regex

from trainloop.data.dataset import Examples, Part
from trainloop.data.io.label_columns import NO_LABEL, describe_unlabelled
from trainloop.data.rows import Row, kind
from trainloop.data.text.tokens import check_characters
from trainloop.errors import BadRow, DropRow, UsageError, abridge, suggest

logger = logging.getLogger(__name__)

Label = str | list[str] | float  # one class, several, or the number to predict

MAX_LABEL_CHARACTERS = 1000
MAX_CLASSES = 100_000
ZERO_AND_ONE = ["0", "1"]
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")  # between the labels in a cell
_FLAGS = {"0": "0", "1": "1", "false": "0", "true": "1"}
_TICKS = _FLAGS | {"": "0", "no": "0", "yes": "1", "x": "1"}  # in a column for one class
# What spreadsheets, pandas and databases write in place of a value.
_NO_VALUE = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!)|NaN|nan|<NA>|NULL|\\N")
_PERHAPS_NO_VALUE = {"n/a", "na", "none", "null", "?", "-"}  # also the names of real classes
_DECIMAL = re.compile(r"-?\d+\.\d+")


def read_number(value: Any, column: str) -> float:
    """A table has every cell as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) < 1e18:  # its square must fit into fp32
            return number
    shown = repr(value[:40]) if isinstance(value, str) else f"{value!r:.40}"
    raise BadRow(f"{column!r} is {shown}. Write a finite number, with a decimal point, as in 3.5.")


def read_classes(value: Any, column: str, as_written: bool = False) -> str | list[str]:
    """A list of 0s and 1s keeps its order, for `read_vectors`. `as_written` keeps the text "1.0"."""
    if isinstance(value, str) and value.strip().startswith("["):
        value = _list_in_cell(value.strip())
    items = value if isinstance(value, list) else [value]
    names = [_name(item, column, as_written) for item in items]
    if not isinstance(value, list):
        return names[0]
    if len(names) > 1 and all(name in _FLAGS for name in names):
        return [_FLAGS[name] for name in names]
    if len(names) > 1 and all(type(item) in (int, float) and 0 <= item <= 1 for item in items):
        raise BadRow(f"{column!r} holds probabilities, which cannot be learned. Write 0 or 1 for each class.")
    if len(set(names)) < len(names):
        raise BadRow(f"{column!r} lists a label twice. List each once, or write a 0 or 1 for each class.")
    return sorted(names)


def as_zero_or_one(label: str | list[str]) -> str | list[str]:
    """False and true. Any other label stays as it is."""
    return _FLAGS.get(label, label) if isinstance(label, str) else label


def _list_in_cell(text: str) -> Any:
    """As JSON, pandas or NumPy writes it. Any other text stays as it is."""
    if re.fullmatch(r"\[[\d.\s]+\]", text):
        literal = "[" + ",".join(text[1:-1].split()) + "]"
    else:
        literal = re.sub(r"'\s+'", "', '", text)  # or Python would join NumPy's ['a' 'b'] into one name
    with suppress(ValueError, RecursionError):
        return json.loads(literal)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(literal)
    return text


def read_ticks(row: Row, columns: list[str]) -> list[str]:
    """The 0 or 1 in each class's own column."""
    flags = []
    for column in columns:
        if column not in row:
            raise BadRow(f"there is no column {column!r}; found {abridge(row)}. Correct --label-columns.")
        text = "" if row[column] is None else str(row[column]).strip().lower().removesuffix(".0")
        if text not in _TICKS:
            raise BadRow(f"{column!r} is {text[:40]!r}. Write 1 if the row has that class, and 0 if not.")
        flags.append(_TICKS[text])
    return flags


def columns_of_flags(row: Row) -> list[str]:
    """Those that may each stand for a class. Asking does not count as using them."""
    return [name for name, value in dict.items(row) if name != "id" and str(value).lower() in _FLAGS]


def _is_vector(names: list[str]) -> bool:
    return len(names) > 1 and set(names) <= {"0", "1"}


def check_is_a_label(label: str | list[str], column: str, classes: Collection[str]) -> None:
    """`classes` are the model's, if they are known. Any of those is a label."""
    if label == "-1" and classes and label not in classes:
        raise DropRow(NO_LABEL)
    for name in as_list(label):
        if name not in classes and _NO_VALUE.fullmatch(name.strip()):
            raise BadRow(
                f"{column!r} is {name}, which stands for a missing value. Fill it in or remove the row. "
                "If it is a class, list all classes with --label-names."
            )


def _name(value: Any, column: str, as_written: bool) -> str:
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
    if as_written and isinstance(value, str):
        return name
    return name.removesuffix(".0") if _NUMBER.fullmatch(name) else name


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
    _refuse_doubtful(train, counts)
    _refuse_other_spellings(counts)
    if len(counts) < 2:
        raise UsageError(f"The training rows have only the label {abridge(counts) or '[]'}. Add rows with another.")
    if len(counts) > max(10, len(train) / 2) or (are_numbers and any("." in name for name in counts)):
        logger.warning("%d rows have %d labels, such as %s. Perhaps %s.", len(train), len(counts), min(counts), advice)
    return sorted(sorted(counts), key=float if are_numbers else str)


def _refuse_other_spellings(counts: Counter[str]) -> None:
    are_whole_numbers = all(re.fullmatch(r"-?\d+(\.0+)?", name) for name in counts)
    spellings = defaultdict(list)
    for name in sorted(counts):
        plain = regex.sub(r"[\s\p{Cf}]", "", unicodedata.normalize("NFKC", name).casefold())
        spellings[plain.partition(".")[0] if are_whole_numbers else plain].append(f"{name!a} ({counts[name]} rows)")
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise UsageError(
            f"These labels differ only in case, spaces or form: {abridge(alike, 20, '; ')}. "
            "Spell each class in one way. If they are different classes, list all classes with --label-names."
        )


def _refuse_doubtful(train: Examples, classes: Collection[str]) -> None:
    """Labels that are more likely something else than a class."""
    doubts = dict.fromkeys(_perhaps_lists(classes), "may be a list of labels. If it is, add --multi-label")
    if missing := _perhaps_missing(classes):
        doubts[missing] = "may stand for no label. If it does, remove such rows"
    if missing == "-1":
        doubts[missing] += ", or leave -1 out of --label-names"
    if not doubts:
        return
    for index, label in enumerate(labels_in(train)):
        if isinstance(label, str) and label in doubts:
            raise UsageError(
                f"{train.fetch([index])[0].source}: the label {label!r} {doubts[label]}. "
                "If it is a class, list all classes with --label-names."
            )


def _perhaps_lists(classes: Collection[str]) -> list[str]:
    """Those with a piece that is a class too, or whose pieces all occur in other classes."""
    pieces = {name: set(_SEPARATOR.split(name.strip())) - {""} for name in classes}
    uses = Counter(piece for found in pieces.values() for piece in found)
    return [
        name
        for name, found in pieces.items()
        if len(found) > 1 and (any(piece in classes for piece in found) or all(uses[piece] > 1 for piece in found))
    ]


def _perhaps_missing(classes: Collection[str]) -> str | None:
    """The odd one out. Beside only 0 and 1, or among other negative numbers, -1 is a point on a scale."""
    numbers = {name for name in classes if _NUMBER.fullmatch(name)}
    words = set(classes) - numbers
    if len(numbers) > 1 and words and all(word.strip().lower() in _PERHAPS_NO_VALUE for word in words):
        return min(words)
    is_only_negative = [name for name in numbers if name.startswith("-")] == ["-1"]
    if is_only_negative and ({"0", "1", "2"} <= numbers or (words and len(numbers) == 1)):
        return "-1"
    return None


def refuse_unknown(examples: Examples, classes: list[str], multi_label: bool, has_one_output: bool) -> None:
    known = set(classes)
    for index, label in enumerate(labels_in(examples)):
        if label == "-1" and label not in known:
            source = examples.fetch([index])[0].source
            if all(other == "-1" for other in labels_in(examples)):
                raise UsageError(describe_unlabelled(source.rpartition(":")[0]))
            raise UsageError(
                f"{source}: the label is -1, which no training row has. If it stands for no label, remove such rows, "
                "or list the classes with --label-names, which leaves them out."
            )
        unknown = [name for name in as_list(label) if name not in known]
        if unknown and has_one_output:
            raise UsageError(
                f"{examples.fetch([index])[0].source}: the label is {unknown[0]!r}, and the model has one output, "
                f"which tells {classes[0]} from {classes[1]}. For two other labels, give that of a low score and then "
                "that of a high one as --label-names. For numbers, add --regression. "
                "For any classes, train a new head with --output-per-class."
            )
        if unknown:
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
    labels = list(map(as_list, _labels(part)))
    counts = Counter(name for names in labels for name in names)
    rank = {name: index for index, name in enumerate(sorted(counts, key=lambda name: (counts[name], name)))}
    return np.array([min(map(rank.__getitem__, names), default=-1) for names in labels])


# Forms that no row can decide alone. [0, 1] may be a one-hot vector, and 250.0 a code or the number 250.


def _labels(part: Part) -> list[Label]:
    return [extra["label"] for extra in part.extras()]


def read_vectors(part: Part, names: list[str] | None, is_one_class: bool = False) -> list[str] | None:
    """Turns a 0 or 1 for each class into the classes that have a 1. Returns all classes, if the rows have that form.

    Without `names`, a class is called by its position. `is_one_class` says that the model gives one label to a row.
    """
    labels = _labels(part)
    vectors = [label for label in labels if isinstance(label, list) and _is_vector(label)]
    # Among lists of other lengths, [0, 1] names two classes. A list that repeats a number never names classes.
    repeats = next((vector for vector in vectors if len(set(vector)) < len(vector)), None)
    if not repeats and len(vectors) < len(labels):
        return None
    width = len(repeats or vectors[0])
    if not repeats and names and len(names) != width:
        return None
    if names == ["0", "1"] and not is_one_class and all(vector == names for vector in vectors):
        return None

    names = names or [str(position) for position in range(width)]
    chosen = []
    for row, label in enumerate(labels):
        if not (isinstance(label, list) and _is_vector(label) and len(label) == len(names)):
            raise UsageError(
                f"{part.fetch(row).source}: the labels are lists with a 0 or 1 for each of {len(names)} classes, and "
                f"this row has {', '.join(as_list(label))[:80] or 'none'}. Give it {len(names)}, or name the classes."
            )
        chosen.append(sorted(name for name, flag in zip(names, label, strict=True) if flag == "1"))
    is_one_hot = all(len(classes) == 1 for classes in chosen)
    for row, classes in enumerate(chosen):
        part.correct_extra(row, label=classes[0] if is_one_hot else classes)
    return names


def split_lists(part: Part, names: list[str] | None) -> None:
    """Reads "delay, damage" as two labels, unless it is among the `names`."""
    known = set(names or [])
    for row, label in enumerate(_labels(part)):
        if isinstance(label, str) and label not in known and _SEPARATOR.search(label):
            part.correct_extra(row, label=sorted(set(_SEPARATOR.split(label.strip())) - {""}))


def keep_codes_apart(part: Part, names: list[str] | None, read_as_written: Callable[[Row], Label]) -> None:
    """1.0 is usually how pandas writes 1. Among labels such as 3.1, though, 250.0 and 250 are different codes."""
    classes = names or {name for label in _labels(part) for name in as_list(label)}
    if not any(map(_DECIMAL.fullmatch, classes)):
        return
    written = {number: read_as_written(row) for number, _, row in part.read_again()}
    codes = set(names or _told_apart_by_zero({name for label in written.values() for name in as_list(label)}))

    def class_of(name: str) -> str:
        return name if name in codes else name.removesuffix(".0")

    for row, number in enumerate(part.column("row").tolist()):
        label = written[number]
        if any(name in codes and _DECIMAL.fullmatch(name) and name.endswith(".0") for name in as_list(label)):
            part.correct_extra(
                row, label=sorted(map(class_of, label)) if isinstance(label, list) else class_of(str(label))
            )


def _told_apart_by_zero(names: set[str]) -> set[str]:
    alike = defaultdict(set)
    for name in names:
        alike[re.sub(r"\.0+$", "", name)].add(name)
    return {name for group in alike.values() if len(group) > 1 for name in group}
