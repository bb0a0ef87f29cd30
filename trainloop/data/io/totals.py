"""Refuses a table's totals, where they are typed or pasted as values, so that no formula gives them away."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainloop.data.io.files import Record
from trainloop.errors import BadRow

_TOTAL = r"(?:grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計|总计"
_SUMMARY = re.compile(rf"(?:{_TOTAL}|average|avg|mean|median|count|overall)\W*", re.IGNORECASE)
_NAMED_TOTAL = re.compile(rf"(?:{_TOTAL})\W*", re.IGNORECASE)
LARGEST_RATING = 10
_NUMBER = re.compile(r"-?\d{1,18}(\.\d+)?")


class Candidate(NamedTuple):
    """A row that may be a total."""

    record: Record
    numbers: dict[Any, float]  # by column
    texts: list[str]  # its other cells that hold something
    follows_gap: bool = False


@dataclass
class _Sum:
    """Of a column, since the last total."""

    value: float = 0
    largest: float = 0
    terms: int = 0  # without zeros

    def add(self, number: float) -> None:
        self.value += number
        self.largest = max(self.largest, abs(number))
        self.terms += number != 0

    def is_shown_by(self, number: float, least_terms: int) -> bool:
        """Labels such as -1, 0 and 1 often add up to one of themselves, which says nothing."""
        is_telling = self.terms >= least_terms and abs(number) > self.largest
        return is_telling and math.isclose(number, self.value, rel_tol=1e-4)


def refuse_totals(rows: Iterator[Candidate]) -> Iterator[Record]:
    sums: dict[Hashable, _Sum] = defaultdict(_Sum)
    following = next(rows, None)
    while following:
        row, following = following, next(rows, None)
        ends_table = following is None or following.follows_gap
        if row.numbers and _is_total(row, sums, ends_table):
            sums.clear()
            fault = BadRow("the row looks like a total of those above it. Remove it or, if it is data, move it up.")
            yield Record(row.record.line, fault)
            continue
        for column, number in row.numbers.items():
            sums[column].add(number)
        yield row.record


def refuse_totals_in_text(records: Iterator[Record]) -> Iterator[Record]:
    """For a table whose cells are all text."""
    return refuse_totals(map(_with_numbers_read, records))


def _with_numbers_read(record: Record) -> Candidate:
    cells = {} if isinstance(record.row, BadRow) else record.row
    numbers = {name: float(cell) for name, cell in cells.items() if _NUMBER.fullmatch(cell)}
    return Candidate(record, numbers, [cell for name, cell in cells.items() if cell and name not in numbers])


def _is_named_summary(row: Candidate) -> bool:
    return bool(row.numbers) and len(row.texts) == 1 and _SUMMARY.fullmatch(row.texts[0].strip()) is not None


def _is_total(row: Candidate, sums: dict[Hashable, _Sum], ends_table: bool) -> bool:
    """It takes two of three signs: its name, its place and its value. "Total disaster" may be an ordinary text."""

    def adds_up(least_terms: int, above: float = 0) -> bool:
        large = {column: number for column, number in row.numbers.items() if abs(number) > above}
        return any(sums[column].is_shown_by(number, least_terms) for column, number in large.items())

    if ends_table and _is_named_summary(row):
        return True
    if not adds_up(least_terms=2):
        return False
    if any(_NAMED_TOTAL.fullmatch(text.strip()) for text in row.texts):
        return True
    # Ratings and row numbers add up by chance, as 1, 2 and 3 do.
    mentions_total = any(re.search(rf"\b(?:{_TOTAL})\b", text.lower()) for text in row.texts if len(text) < 40)
    if mentions_total and adds_up(least_terms=2, above=LARGEST_RATING):
        return True
    return (mentions_total or ends_table) and adds_up(least_terms=4)
