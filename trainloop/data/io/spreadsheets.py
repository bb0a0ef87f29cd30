"""Opens an .xlsx file, and chooses the sheet to read."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from trainloop.data.io.files import Record, damaged
from trainloop.data.io.header import ROWS_SEARCHED, names_in
from trainloop.data.io.tables import Remark
from trainloop.errors import UsageError, abridge, suggest

MAX_UNPACKED_BYTES = 2**30  # all of a workbook's texts are held in memory


def read_spreadsheet(path: Path, known_columns: Collection[str], name: str | None, remark: Remark) -> Iterator[Record]:
    # Late, since few runs need openpyxl.
    from trainloop.data.io.sheet_layout import read_layout
    from trainloop.data.io.sheet_table import read_sheet

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of 1 GiB. Save the sheet as CSV.")
            with closing(_open(path)) as workbook:
                sheet = workbook[_choose_sheet(path, workbook, known_columns, name, remark)]
                yield from read_sheet(path, sheet, read_layout(archive, sheet._worksheet_path), known_columns, remark)
    except UsageError:
        raise
    except zipfile.BadZipFile:
        raise UsageError(
            f"{path} is no .xlsx file, or it is cut short, or it has a password. Save it as .xlsx again, without one."
        ) from None
    except Exception as error:  # the library lets through whatever a damaged file causes
        raise damaged(path, error) from None


def _open(path: Path) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would lose if it saved the file
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs store wrong ones, and the rows beyond would be lost
    return workbook


def _choose_sheet(path: Path, workbook: Any, known_columns: Collection[str], name: str | None, remark: Remark) -> str:
    titles = [sheet.title for sheet in workbook.worksheets]
    if name is not None:
        if name not in titles:
            raise UsageError(f"{path} has no sheet {name!r}.{suggest(name, titles)} Its sheets: {abridge(titles)}.")
        return name

    visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    hidden = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state != "visible"]
    if not visible:
        raise UsageError(f"{path} has only hidden sheets: {abridge(hidden)}. Choose one with --sheet.")
    if hidden:
        remark(f"hidden sheets are left out: {abridge(hidden)}; --sheet chooses one")
    names_by_title = {
        sheet.title: names_in([cell for row in islice(sheet.values, ROWS_SEARCHED) for cell in row])
        for sheet in visible
    }
    filled = [title for title, names in names_by_title.items() if names] or [visible[0].title]
    candidates = [title for title in filled if names_by_title[title].intersection(known_columns)] or filled
    if len(candidates) > 1:
        raise UsageError(f"{path} has several sheets: {abridge(candidates)}. Choose one with --sheet.")
    if others := [title for title in filled if title != candidates[0]]:
        remark(f"the sheet {candidates[0]} is read, and not {abridge(others)}; --sheet chooses another")
    return candidates[0]
