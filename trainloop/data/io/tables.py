"""Reads CSV and TSV, in which every cell stays text. Spreadsheets share how the header and a total are found."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice
from operator import eq
from pathlib import Path
from statistics import mode
from typing import Any

from trainloop.data.io.files import read_lines, suffix_of
from trainloop.data.rows import MAX_ROW_CHARACTERS, Record, column_in_file, column_name, plain_names, too_long
from trainloop.errors import BadRow, UsageError

Remark = Callable[[str], None]  # tells the user of something that was passed over, or could be read in two ways
Cells = tuple[int, list[Any]]  # with the line at which they start

ROWS_SEARCHED = 50
MAX_NUMBERS_KEPT = 1000  # of each column, so that a table of any length can be streamed
_USUAL_NAMES = {"question", "answer", "response", "label", "q", "a"}  # no format has them, but many headers do
_NUMBER = re.compile(r" *[-+]?\d{1,18}([.,]\d+)?([eE][-+]?\d\d?)? *")


# CSV and TSV


def read_csv(path: Path, known_columns: Collection[str], encoding: str | None, remark: Remark) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    opening = list(islice(read_lines(path, encoding), ROWS_SEARCHED))
    lines_above, delimiter = _find_header_and_delimiter(path, opening, known_columns)
    remark_on_title([line for line in opening[:lines_above] if not _names_the_delimiter(line)], remark)

    # A header typed as "a, b" says that the space belongs to the separator, not to the text.
    names = "".join(opening[lines_above : lines_above + 1]).split(delimiter)
    is_spaced = len(names) > 1 and not names[0].startswith(" ") and all(name.startswith(" ") for name in names[1:])
    dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}

    def lines() -> Iterator[tuple[int, str]]:
        return islice(enumerate(read_lines(path, encoding), 1), lines_above, None)

    if delimiter == "\t" and len(names) > 1 and all(_is_whole_row(line, len(names)) for _, line in lines()):
        table = _split_each_line(lines(), dialect, remark)
    else:
        table = _split(path, lines(), dialect, remark)
    fix = f"Put a cell that holds {delimiter!r} in quotes, and name every column."

    def too_wide(row: Cells, width: int) -> str:
        return f"the row has {len(row[1])} cells, but the header has {width}. {fix}"

    return refuse_a_total(name_cells(path, table, count(1), known_columns, too_wide))


def _split(path: Path, lines: Iterator[tuple[int, str]], dialect: dict[str, Any], remark: Remark) -> Iterator[Cells]:
    for number, line in lines:
        further_lines = (further for _, further in lines)
        try:
            cells = next(csv.reader(chain([line], further_lines), **dialect))
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(path, number) from None
            raise UsageError(
                f"{path}:{number}: a cell opens a quotation mark that does not close at its end ({error}). "
                'Put such a cell in quotes, and double the quotes inside it: "She said ""hi"""'
            ) from None
        may_hold_rows = any("\n" in cell and (len(cells) == 1 or "\t" in cell) for cell in cells)
        if may_hold_rows and dialect["delimiter"] == "\t":
            remark(f"quotation marks make one row of the lines from {number} on. If they are rows, remove the marks")
        yield number, cells


def _is_whole_row(line: str, width: int) -> bool:
    """Or blank. A line that starts with a tab is more likely indented text inside a cell."""
    return not line.strip() or (line.count("\t") == width - 1 and bool(line.partition("\t")[0].strip('" ')))


def _split_each_line(lines: Iterator[tuple[int, str]], dialect: dict[str, Any], remark: Remark) -> Iterator[Cells]:
    """Many TSV files know no quoting. Where every line is a whole row, no quotation mark joins two of them."""
    has_remarked = False
    for number, line in lines:
        cells = line.removesuffix("\n").split("\t")
        try:
            unquoted = next(csv.reader([line], **dialect))
        except csv.Error:
            unquoted = []
        if len(unquoted) == len(cells):
            cells = unquoted
        elif line.strip() and not has_remarked:
            remark(f"quotation marks that enclose no cell are read as text, first in line {number}")
            has_remarked = True
        yield number, cells


def _names_the_delimiter(line: str) -> bool:
    return line.lower().startswith("sep=")


def _find_header_and_delimiter(path: Path, opening: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The lines above the header, and the delimiter: the one that gives the most known names, else several names."""
    delimiters = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|"
    best: tuple[int, ...] = ()
    found = 0, delimiters[0]
    for delimiter in delimiters:
        reader = csv.reader(("" if _names_the_delimiter(line) else line for line in opening), delimiter=delimiter)
        rows, starts = [], [0]
        with suppress(csv.Error):
            for cells in reader:
                rows.append(cells)
                starts.append(reader.line_num)
        index = find_header(rows, known_columns)
        if index is None:
            continue
        names = names_in(rows[index])
        known = len(names.intersection(known_columns))
        score = (known, not known and len(names) > 1, -starts[index], len(names))
        if score > best:
            best, found = score, (starts[index], delimiter)
    return found


# Any table: a header below any title, rows with named cells, and no total among them


def names_in(cells: Sequence[Any]) -> set[str]:
    return {column_name(cell) for cell in cells if isinstance(cell, str)} - {""}


def width_of(cells: Sequence[str]) -> int:
    """Without the empty cells at its end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def find_header(rows: Sequence[Sequence[str]], known_columns: Collection[str]) -> int | None:
    """Its index among the table's first rows. None if they are all blank."""
    filled = [index for index, cells in enumerate(rows) if width_of(cells)]
    if not filled:
        return None
    known = {index: len(names_in(rows[index]).intersection(known_columns)) for index in filled}
    best = max(filled, key=known.__getitem__)
    if not known[best]:
        return next((index for index in filled if len(names_in(rows[index])) > 1), filled[0])

    # A title is narrower than the table, or a blank row sets it apart. What is neither may be the table's own top.
    usual_width = min(mode(width_of(rows[index]) for index in reversed(filled)), width_of(rows[best]))
    top = best
    while top - 1 in known:
        top -= 1
    above = [index for index in range(top, best) if width_of(rows[index]) >= usual_width]
    for index in above:
        if known[index] or names_in(rows[index]) & _USUAL_NAMES:
            return index
    return above[0] if len(above) > known[best] else best


def remark_on_title(lines: list[str], remark: Remark) -> None:
    if filled := [text for line in lines if (text := line.strip(",;|\t\n "))]:
        remark(f"{len(filled)} lines above the header are passed over, from {filled[0][:60]!r} on")


def name_cells(
    path: Path,
    table: Iterator[Cells],
    column_numbers: Iterable[int],
    known_columns: Collection[str],
    too_wide: Callable[[Cells, int], str],
) -> Iterator[Record]:
    """`table` starts with its header. `too_wide` describes a row with cells beyond the header's width."""
    line, cells = next(table, (1, []))
    header = [column_in_file(str(cell)) for cell in cells]
    if repeated := [name for name in header if name in known_columns and header.count(name) > 1]:
        raise UsageError(f"{path}:{line}: two columns are named {repeated[0]!r}. Rename one.")
    width = width_of(header)
    numbered = zip(header[:width], column_numbers, strict=False)
    names = plain_names([name or f"unnamed_{number}" for name, number in numbered])

    for line, cells in table:  # tables that were joined repeat their header
        is_header_again = width > 1 and len(cells) == len(header) and all(map(eq, map(column_name, cells), header))
        if is_header_again or not width_of(cells):
            continue
        if width_of(cells) > width:
            yield Record(line, BadRow(too_wide((line, cells), width)))
        elif len(cells) < width:  # which ones it lacks cannot be known, and it may be half of a row
            yield Record(line, BadRow(f"the row has {len(cells)} cells, but the header has {width}. Fill it in."))
        else:
            yield Record(line, dict(zip(names, cells, strict=False)))


@dataclass
class _Column:
    total: float = 0
    magnitude: float = 0  # the total without signs
    numbers: set[float] = field(default_factory=set)

    def add(self, number: float) -> None:
        self.total += number
        self.magnitude += abs(number)
        if len(self.numbers) < MAX_NUMBERS_KEPT:
            self.numbers.add(number)

    def sums_to(self, number: float) -> bool:
        return abs(number - self.total) <= 1e-12 * self.magnitude  # as floats, 0.1 + 0.2 is not 0.3

    def could_be_data(self, number: float) -> bool:
        """Labels repeat, as 0, 1, 1 do. Row numbers add up only as 1, 2, 3 and as 0, 1, 2, 3."""
        counts_on = number == 3 and self.numbers - {0} == {1, 2}
        return not self.numbers or number in self.numbers or counts_on


def refuse_a_total(records: Iterator[Record]) -> Iterator[Record]:
    """That is a last row whose numbers are the sums of their columns, unless each could also be data."""
    last = next(records, None)
    if last is None:
        return
    columns: dict[str, _Column] = defaultdict(_Column)
    for record in records:
        for name, number in _numbers_in(last):
            columns[name].add(number)
        yield last
        last = record

    numbers = [(columns[name], number) for name, number in _numbers_in(last)]
    are_sums = all(column.sums_to(number) for column, number in numbers)
    if are_sums and not all(column.could_be_data(number) for column, number in numbers):
        fault = "the last row's numbers are the sums of their columns. Remove that total or, if it is data, move it up."
        last = Record(last.line, BadRow(fault))
    yield last


def _numbers_in(record: Record) -> Iterator[tuple[str, float]]:
    """A spreadsheet's cell knows the number behind the text that it shows."""
    if isinstance(record.row, BadRow):
        return
    for name, cell in record.row.items():
        if getattr(cell, "number", None) is not None:
            yield name, cell.number
        elif isinstance(cell, str) and _NUMBER.fullmatch(cell):
            yield name, float(cell.replace(",", "."))
