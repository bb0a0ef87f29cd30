"""Columns of labels. A task marks them among its known columns, so that a reader gives what their cells stand for."""

from collections.abc import Collection, Sequence
from typing import Any

import datasets

from trainloop.data.rows import Record, column_name
from trainloop.errors import BadRow, DropRow

NO_LABEL = "the label is -1, which stands for none"


class NumberColumn(str):
    """It holds a number to predict. A spreadsheet gives the cell's value, and not the rounded text that it shows."""


class ClassColumn(str):
    """It holds classes. A `datasets.ClassLabel` gives their names, and not their numbers."""

    model_classes: Sequence[str]  # if they are known before any row is read

    def __new__(cls, name: str, model_classes: Sequence[str] = ()) -> "ClassColumn":
        column = super().__new__(cls, name)
        column.model_classes = model_classes
        return column


def describe_unlabelled(source: str) -> str:
    return (
        f"{source} has no labels: in every row {NO_LABEL}. Leave it out, and hold out labelled rows with --test-size. "
        "`trainloop predict` labels its rows with a trained model."
    )


def declared_classes(features: datasets.Features, known_columns: Collection[str]) -> dict[str, list[str]]:
    """The names in each `ClassColumn` that is a ClassLabel, or a list of them."""
    by_name = {column_name(name): getattr(feature, "feature", feature) for name, feature in features.items()}
    declared = {}
    for column in known_columns:
        feature = by_name.get(column)
        if isinstance(column, ClassColumn) and isinstance(feature, datasets.ClassLabel):
            declared[str(column)] = _names_for_model(list(feature.names), set(column.model_classes))
    return declared


def _names_for_model(names: list[str], model_classes: set[str]) -> list[str]:
    """A model whose classes are the numbers keeps them."""
    numbers = [str(index) for index in range(len(names))]
    knows_numbers = model_classes <= {"-1", *numbers} and not model_classes <= set(names)
    return numbers if knows_numbers else names


def with_class_names(record: Record, declared: dict[str, list[str]]) -> Record:
    if not declared or isinstance(record.row, BadRow):
        return record
    named = {column: _named(record.row[column], names) for column, names in declared.items() if column in record.row}
    return record._replace(row=record.row | named)


def _named(value: Any, names: list[str]) -> Any:
    """Or the fault, which counts only if a task reads the cell."""
    if value in (-1, [-1]):
        return DropRow(NO_LABEL)
    numbers = value if isinstance(value, list) else [value]
    if not all(isinstance(number, int) and 0 <= number < len(names) for number in numbers):
        return BadRow(f"the label is {value!r:.40}, and its ClassLabel has {len(names)} names. Correct one of them.")
    return [names[number] for number in numbers] if isinstance(value, list) else names[value]
