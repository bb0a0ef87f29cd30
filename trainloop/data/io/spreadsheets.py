"""Reads one sheet of an .xlsx file, with each cell as the text that a spreadsheet shows."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from trainloop.data.io.cell_formats import shown_text
from trainloop.data.io.columnar import count_characters
from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, damaged, too_long
from trainloop.data.io.header import ROWS_SEARCHED, find_header, names_in, width_of
from trainloop.data.io.tables import Cells, Remark, name_cells, remark_on_title
from trainloop.errors import BadRow, UsageError, abridge, suggest

MAX_UNPACKED_BYTES = 2**30  # all of a workbook's texts are held in memory


def read_spreadsheet(path: Path, known_columns: Collection[str], name: str | None, remark: Remark) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of 1 GiB. Save the sheet as CSV.")
        with closing(_open(path, results=True)) as results, closing(_open(path, results=False)) as formulas:
            name = _choose_sheet(path, results, known_columns, name, remark)
            opening = [cells for _, cells in islice(_rows(path, results[name], formulas[name]), ROWS_SEARCHED)]
            rows_above = find_header(opening, known_columns) or 0
            remark_on_title(["\t".join(map(str, cells)) for cells in opening[:rows_above]], remark)
            width = width_of(opening[rows_above]) if opening else 0
            table = islice(_rows(path, results[name], formulas[name], width), rows_above, None)
            yield from name_cells(path, table, known_columns, "Name every column.")
    except UsageError:
        raise
    except zipfile.BadZipFile:
        raise UsageError(
            f"{path} is no .xlsx file, or it is cut short, or it has a password. Save it as .xlsx again, without one."
        ) from None
    except Exception as error:  # the library lets through whatever a damaged file causes
        raise damaged(path, error) from None


def _open(path: Path, results: bool) -> Any:
    import openpyxl  # late, since few runs need it

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would lose if it saved the file
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=results, keep_links=False)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs store wrong ones, and the rows beyond would be lost
    return workbook


def _choose_sheet(path: Path, workbook: Any, known_columns: Collection[str], name: str | None, remark: Remark) -> str:
    titles = [sheet.title for sheet in workbook.worksheets]
    if name is not None:
        if name not in titles:
            raise UsageError(f"{path} has no sheet {name!r}.{suggest(name, titles)} Its sheets: {abridge(titles)}.")
        return name

    names_by_title = {
        sheet.title: names_in([cell for row in islice(sheet.values, ROWS_SEARCHED) for cell in row])
        for sheet in workbook.worksheets
    }
    filled = [title for title, names in names_by_title.items() if names] or titles[:1]
    candidates = [title for title in filled if names_by_title[title].intersection(known_columns)] or filled
    if len(candidates) > 1:
        raise UsageError(f"{path} has several sheets: {abridge(candidates)}. Choose one with --sheet.")
    if others := [title for title in filled if title != candidates[0]]:
        remark(f"the sheet {candidates[0]} is read, and not {abridge(others)}; --sheet chooses another")
    return candidates[0]


def _rows(path: Path, results: Any, formulas: Any, width: int = 0) -> Iterator[Cells]:
    """Rows that are narrower than `width` are filled up."""
    for number, pair in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        cells = [_cell(result, formula) for result, formula in zip(*pair, strict=True)]
        if count_characters(cells) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        yield number, cells + [""] * (width - len(cells))


def _cell(result: Any, formula: Any) -> str | BadRow:
    """A fault only counts if a task reads the cell's column."""
    if result.value is None and result.data_type == "n" and formula.data_type == "f":
        return BadRow(f"the formula in {result.coordinate} has no stored result. Save the file from a spreadsheet.")
    if result.value is None:
        return ""
    if result.data_type == "e":
        return BadRow(f"the cell {result.coordinate} shows the error {result.value}. Correct it.")
    text = shown_text(result.value, result.number_format)
    if text is None:
        return BadRow(
            f"the cell {result.coordinate} has the format {result.number_format}, which cannot be reproduced. "
            "Format it as text, or save the sheet as CSV."
        )
    return text
