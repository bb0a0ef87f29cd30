"""The rows of a sheet as its owner sees them: without what is hidden or struck out, and with merged cells filled."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet._reader import WorkSheetParser

from trainloop.data.io.cell_formats import shown_text
from trainloop.data.io.sheet_layout import Layout, Merge
from trainloop.errors import BadRow


@dataclass
class SheetRow:
    line: int
    cells: dict[int, str | BadRow]  # as they are shown, by column. A fault only counts if a task reads its column.
    numbers: dict[int, float]  # the values behind those cells that are numbers
    covered: list[range]  # columns that are merged into a cell to their left
    follows_gap: bool  # a blank row is above it


class VisibleRows:
    """Those that hold something. `left_out` has the lines of the others so far, by what they are."""

    def __init__(self, sheet: Any, layout: Layout) -> None:
        self.sheet = sheet
        self.layout = layout
        self.left_out: dict[str, list[int]] = defaultdict(list)

    def __iter__(self) -> Iterator[SheetRow]:
        merges: list[tuple[Merge, Any]] = []  # those that reach this row, each with its first cell
        last_line, follows_gap = 0, False
        for line, cells in _stored_rows(self.sheet, self.layout):
            merges = [(merge, cell) for merge, cell in merges if line in merge.rows]
            merges += [(merge, cell) for cell in cells if (merge := self.layout.merges.get((line, cell.column)))]
            own = [cell for cell in cells if self._is_shown(cell, merges)]
            if not own:
                continue
            follows_gap |= any(blank not in self.layout.hidden_rows for blank in range(last_line + 1, line))
            last_line = max([line, *(merge.rows[-1] for merge, _ in merges)])
            if kind := self._kind_to_leave_out(line, own):
                self.left_out[kind].append(line)
                continue
            from_above = [cell for _, cell in merges if cell.row < line and self._is_shown(cell, [])]
            shown = sorted(own + from_above, key=lambda cell: cell.column)
            yield SheetRow(
                line,
                cells={cell.column: self._text(cell) for cell in shown},
                numbers={cell.column: cell.value for cell in shown if _is_number(cell)},
                covered=[merge.columns[1:] for merge, _ in merges if len(merge.columns) > 1],
                follows_gap=follows_gap,
            )
            follows_gap = False

    def _is_shown(self, cell: Any, merges: list[tuple[Merge, Any]]) -> bool:
        """A cell may keep its value under a merged one."""
        is_covered = any(cell.column in merge.columns and cell is not first for merge, first in merges)
        return not is_covered and cell.column not in self.layout.hidden_columns

    def _kind_to_leave_out(self, line: int, cells: list[Any]) -> str | None:
        if line in self.layout.hidden_rows:
            return "hidden rows"
        if line in self.layout.total_rows:
            return "totals"
        return "struck-out rows" if all(cell.font.strike for cell in cells) else None

    def _text(self, cell: Any) -> str | BadRow:
        if (cell.row, cell.column) in self.layout.without_result:
            return BadRow(f"the formula in {cell.coordinate} has no stored result. Save the file from a spreadsheet.")
        if cell.data_type == "e":
            return BadRow(f"the cell {cell.coordinate} shows the error {cell.value}. Correct it.")
        if cell.font.strike:
            return BadRow(f"the cell {cell.coordinate} is struck out. Correct it, or strike out the whole row.")
        text = shown_text(cell.value, cell.number_format)
        if text is None:
            return BadRow(
                f"the cell {cell.coordinate} has the format {cell.number_format}, which cannot be reproduced. "
                "Format it as text, or save the sheet as CSV."
            )
        return text


def merged_across(line: int, column: int) -> BadRow:
    return BadRow(f"the cell {get_column_letter(column)}{line} is merged with one to its left. Unmerge and fill it.")


def _is_number(cell: Any) -> bool:
    return type(cell.value) in (int, float) and not cell.font.strike


def _stored_rows(sheet: Any, layout: Layout) -> Iterator[tuple[int, list[Any]]]:
    """Only the cells that hold something. `sheet.rows` makes all 16,384 of a row whose last one has a colour."""
    book = sheet.parent
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as file:
        parser = WorkSheetParser(file, sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)
        for line, stored in parser.parse():
            cells = [ReadOnlyCell(sheet, **cell | {"row": line}) for cell in stored]
            yield line, [cell for cell in cells if _is_filled(cell) or (line, cell.column) in layout.without_result]


def _is_filled(cell: Any) -> bool:
    return cell.value is not None and cell.value != ""
