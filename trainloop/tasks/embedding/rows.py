"""Reads a query, its positives and its hard negatives, from the rows of sentence-transformers or of BGE."""

import re
from collections.abc import Collection

from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import Row, column_name, has_value, peek, restore_empty_cells, text_field
from trainloop.data.text.marks import as_switch, drop_if_unwanted
from trainloop.errors import BadRow, abridge

_QUERIES = ("query", "anchor")
_POSITIVES = ("positive", "positives", "pos")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
# It opens with a quoted text, or holds only numbers. "[1] Smith, 2020" is a passage.
_LIST_IN_A_CELL = re.compile(r"""\s*\[(\s*["']|[-\d.,\s]*\]\s*$)""")


class SearchRows:
    def __init__(
        self, query: str | None, positive: str | None, negatives: list[str] | None, filtered: Collection[str]
    ) -> None:
        """The columns that the field flags name, and those that --where does."""
        self.queries = [column_name(query)] if query else _QUERIES
        self.positives = [column_name(positive)] if positive else _POSITIVES
        self.negatives = [column_name(name) for name in negatives or []]
        self.columns = (*self.queries, *self.positives, *(self.negatives or ["negative"]))
        self.explained = {*self.columns, *filtered}

    def read(self, row: Row) -> tuple[str, list[str], list[str]]:
        """The query, its positives and its negatives."""
        restore_empty_cells(row)
        query_column = _find_column(row, self.queries, "--prompt-field")
        positive_column = _find_column(row, self.positives, "--completion-field")
        drop_if_unwanted(row, other_uses=("label", *self.columns))
        query, positives = text_field(row, query_column), _texts(row, positive_column)
        if not positives:
            raise BadRow(f"{positive_column!r} is empty. Fill it in or remove the row.")
        self._refuse_graded_pair(row)
        if _holds_list(row, positive_column):
            self._refuse_graded_list(row, positive_column)

        negative_columns = [_find_column(row, [name], "--negative-field") for name in self.negatives]
        if not negative_columns:
            negative_columns = [name for name in row if _NEGATIVE.fullmatch(name)]
        return query, positives, [text for name in negative_columns for text in _texts(row, name)]

    def _refuse_graded_pair(self, row: Row) -> None:
        for name in ("label", "score"):
            if name in row and name not in self.explained and not as_switch(row[name]):
                raise BadRow(
                    f"its {name!r} is not 1 or true, yet its passage would train as a positive. Choose the rows with "
                    f"--where {name}=1 or --where '{name}>=0.8', or remove the column."
                )

    def _refuse_graded_list(self, row: Row, passages: str) -> None:
        """sentence-transformers' "labeled-list" has positives and negatives in one list, and a grade for each."""
        for name in ("labels", "scores"):
            if name in self.explained or not _holds_list(row, name):
                continue
            if not all(map(as_switch, json_list(row[name], name))):
                raise BadRow(
                    f"its {name!r} are not all 1, yet all of {passages!r} would train as positives. "
                    f"Move the other passages into a column 'negatives', and remove {name!r}."
                )


def _find_column(row: Row, names: Collection[str], flag: str) -> str:
    present = [name for name in names if name in row]
    if not present:
        wanted = " or ".join(map(repr, names))
        raise BadRow(f"there is no column {wanted}; found {abridge(row) or 'none'}. Name the right one with {flag}.")
    return next((name for name in present if has_value(row, name)), present[0])


def _holds_list(row: Row, name: str) -> bool:
    """A table has it as JSON. Asking does not count as using the column."""
    value = peek(row, name)
    return isinstance(value, list) or (isinstance(value, str) and _LIST_IN_A_CELL.match(value) is not None)


def _texts(row: Row, name: str) -> list[str]:
    if not has_value(row, name):
        return []
    if not _holds_list(row, name):
        return [text_field(row, name)]
    items = {f"{name}[{index}]": item for index, item in enumerate(json_list(row[name], name))}
    return [text_field(items, path) for path in items]
