"""Finds the table on a sheet, and gives its rows with named cells."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from openpyxl.utils import get_column_letter

from trainloop.data.io.columnar import count_characters
from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, column_in_file, column_name, too_long
from trainloop.data.io.header import ROWS_SEARCHED, find_header
from trainloop.data.io.label_columns import NumberColumn
from trainloop.data.io.sheet_layout import Layout
from trainloop.data.io.sheet_notes import without_notes
from trainloop.data.io.sheet_rows import SheetRow, VisibleRows, merged_across
from trainloop.data.io.tables import Remark, refuse_repeated_names, remark_on_title
from trainloop.data.io.totals import Candidate, refuse_totals
from trainloop.errors import BadRow, abridge

PASTED_PICTURE = (
    "a picture is pasted into the row, and cannot be read from there. Save each picture as a file, and give its path "
    "in a column named image. Delete pictures that the model need not see."
)


def read_sheet(
    path: Path, sheet: Any, layout: Layout, known_columns: Collection[str], remark: Remark
) -> Iterator[Record]:
    if hidden := sorted(layout.hidden_columns & layout.filled_columns):
        remark(f"hidden columns are left out: {abridge(map(get_column_letter, hidden))}")
    visible = VisibleRows(sheet, layout)
    rows = (_within_limit(path, row) for row in visible)
    opening = list(islice(rows, ROWS_SEARCHED))
    note_lines: list[int] = []
    pictures = Counter(line for line, _ in layout.pictures)
    if opening:
        index = _header_index(opening, known_columns)
        remark_on_title(["\t".join(map(str, row.cells.values())) for row in opening[:index]], remark)
        header = _texts_by_column(opening[index])
        refuse_repeated_names(path, opening[index].line, list(header.values()), known_columns)
        names = _names(header, layout)
        number_names = {name for name in known_columns if isinstance(name, NumberColumn)}
        pictured_lines = _lines_with_pictures(layout, last_column=max(names, default=0))

        def candidate(row: SheetRow, fault: BadRow | None) -> Candidate:
            if row.line in pictured_lines:
                del pictures[row.line]
                fault = BadRow(PASTED_PICTURE)
            record = Record(row.line, fault or _named_cells(row, names, number_names))
            texts = [str(cell) for column, cell in row.cells.items() if column not in row.numbers]
            return Candidate(record, row.numbers, texts, row.follows_gap)

        body = (row for row in chain(opening[index + 1 :], rows) if _is_data(row, header))
        yield from refuse_totals(candidate(row, fault) for row, fault in without_notes(body, note_lines))

    for kind, lines in (visible.left_out | {"notes below the table": note_lines}).items():
        if lines:
            remark(f"{kind} are left out: {len(lines)} (line {abridge(lines)})")
    if pictures:
        remark(f"pictures outside the table's rows are left out: {pictures.total()}")


def _within_limit(path: Path, row: SheetRow) -> SheetRow:
    if count_characters(row.cells) > MAX_ROW_CHARACTERS:
        raise too_long(path, row.line)
    return row


def _header_index(opening: list[SheetRow], known_columns: Collection[str]) -> int:
    columns = sorted({column for row in opening for column in row.cells})
    grid: list[list[Any]] = []
    indices = {}
    for index, row in enumerate(opening):
        if row.follows_gap:
            grid.append([])  # it sets a title apart
        indices[len(grid)] = index
        grid.append([row.cells.get(column, "") for column in columns])
    return indices.get(find_header(grid, known_columns) or 0, 0)


def _texts_by_column(row: SheetRow) -> dict[int, str]:
    return {column: column_in_file(str(cell)) for column, cell in row.cells.items() if str(cell).strip()}


def _names(header: dict[int, str], layout: Layout) -> dict[int, str]:
    """Also for the columns between the named ones, if they hold something."""
    last = max(header, default=0)
    columns = sorted(column for column in layout.filled_columns - layout.hidden_columns if column <= last)
    return {column: header.get(column, f"unnamed_{column}") for column in columns}


def _is_data(row: SheetRow, header: dict[int, str]) -> bool:
    """Not blank, and not the header again, as where tables were pasted together."""
    filled = [column for column, cell in row.cells.items() if str(cell).strip()]
    may_be_header = len(header) > 1 and filled == list(header)
    is_header = may_be_header and all(column_name(str(row.cells[column])) == header[column] for column in filled)
    return bool(filled) and not is_header


def _lines_with_pictures(layout: Layout, last_column: int) -> set[int]:
    """One picture beside the table is a logo. Several below each other are a column without a name."""
    places = [(line, column) for line, column in layout.pictures if column not in layout.hidden_columns]
    per_column = Counter(column for _, column in places)
    return {line for line, column in places if column <= last_column or per_column[column] > 1}


def _named_cells(row: SheetRow, names: dict[int, str], number_names: set[NumberColumn]) -> dict[str, Any] | BadRow:
    if stray := [column for column, cell in row.cells.items() if column not in names and str(cell).strip()]:
        place = f"{get_column_letter(stray[0])}{row.line}"
        return BadRow(f"the cell {place} is beyond the header's last column. Name every column, or empty that cell.")
    cells: dict[str, Any] = {}
    for column, name in names.items():
        if name in number_names and column in row.numbers:
            cells[name] = row.numbers[column]
        elif any(column in columns for columns in row.covered):
            cells[name] = merged_across(row.line, column)
        else:
            cells[name] = row.cells.get(column, "")
    return cells
