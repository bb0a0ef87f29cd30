"""Reads an .xlsx file as its owner sees it: without what is hidden or struck out, and with merged cells filled."""

import datetime
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring, iterparse

from trainloop.data.io import tables
from trainloop.data.io.files import damaged
from trainloop.data.io.label_columns import NumberColumn
from trainloop.data.io.tables import ROWS_SEARCHED, Cells, Remark
from trainloop.data.rows import MAX_ROW_CHARACTERS, Record, too_long
from trainloop.errors import BadRow, UsageError, abridge, suggest

MAX_UNPACKED_BYTES = 2**30  # all of a workbook's texts are held in memory
PASTED_PICTURE = (
    "a picture is pasted into the row, and cannot be read from there. Save each picture as a file, and give its path "
    "in a column named image. Delete pictures that the model need not see."
)

Place = tuple[int, int]  # a row and a column, both from 1

LAST_COLUMN = 16_384
_ROW, _COLUMN, _MERGE, _VALUE, _TEXT, _FORMULA = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "col", "mergeCell", "v", "is", "f")
)
_AGGREGATE = re.compile(r"\b(?:SUM|SUBTOTAL|AGGREGATE|AVERAGE|MEDIAN|COUNTA?|MIN|MAX)\((?:\d+,)*([^()]*)\)")

# Those that the reader's own country decides.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_SECTIONS = re.compile(r'((?:"[^"]*"|\\.|[^;])*);')
_LITERAL = r'"[^"]*"|[\\_*].|\[[^\]]*\]'
_NUMBER_PARTS = re.compile(rf"{_LITERAL}|general|[0#]+(?:,[0#]+)*(?:\.[0#]*)?(?:e\+0+)?|.", re.IGNORECASE)
_DATE_PARTS = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_HALF_UP = Context(prec=400, rounding=ROUND_HALF_UP)


@dataclass
class Layout:
    filled_columns: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)
    total_rows: set[int] = field(default_factory=set)
    without_result: set[Place] = field(default_factory=set)  # formulas that no program has calculated
    merges: dict[Place, Place] = field(default_factory=dict)  # from the first cell to the last
    pictures: list[Place] = field(default_factory=list)  # their top left corners


class _Cell(str):
    """The text that a cell shows, with what stands behind it."""

    number: float | None = None
    fault: str | None = None  # it counts only if a task reads the cell

    def value(self, as_number: bool) -> Any:
        if as_number and self.number is not None:
            return self.number
        return BadRow(self.fault) if self.fault else str(self)


def read_spreadsheet(path: Path, known_columns: Collection[str], name: str | None, remark: Remark) -> Iterator[Record]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of 1 GiB. Save the sheet as CSV.")
            with closing(_open(path)) as workbook:
                sheet = workbook[_choose_sheet(path, workbook, known_columns, name, remark)]
                yield from _read_sheet(path, sheet, _read_layout(archive, sheet._worksheet_path), known_columns, remark)
    except UsageError:
        raise
    except zipfile.BadZipFile:
        raise UsageError(
            f"{path} is no .xlsx file, or it is cut short, or it has a password. Save it as .xlsx again, without one."
        ) from None
    except Exception as error:  # the library lets through whatever a damaged file causes
        raise damaged(path, error) from None


def _open(path: Path) -> Any:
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
        sheet.title: tables.names_in([cell for row in islice(sheet.values, ROWS_SEARCHED) for cell in row])
        for sheet in visible
    }
    filled = [title for title, names in names_by_title.items() if names] or [visible[0].title]
    candidates = [title for title in filled if names_by_title[title].intersection(known_columns)] or filled
    if len(candidates) > 1:
        raise UsageError(f"{path} has several sheets: {abridge(candidates)}. Choose one with --sheet.")
    if others := [title for title in filled if title != candidates[0]]:
        remark(f"the sheet {candidates[0]} is read, and not {abridge(others)}; --sheet chooses another")
    return candidates[0]


def _read_sheet(
    path: Path, sheet: Any, layout: Layout, known_columns: Collection[str], remark: Remark
) -> Iterator[Record]:
    if hidden := sorted(layout.hidden_columns & layout.filled_columns):
        remark(f"hidden columns are left out: {abridge(map(get_column_letter, hidden))}")
    columns = sorted(layout.filled_columns - layout.hidden_columns)
    rows = _visible_rows(path, sheet, layout, columns, remark)
    opening = list(islice(rows, ROWS_SEARCHED))
    header = tables.find_header([cells for _, cells in opening], known_columns)
    if header is None:
        return
    tables.remark_on_title(["\t".join(cells) for _, cells in opening[:header]], remark)

    def too_wide(row: Cells, width: int) -> str:
        line, cells = row
        place = f"{get_column_letter(columns[tables.width_of(cells) - 1])}{line}"
        return f"the cell {place} is beyond the header's last column. Name every column, or empty that cell."

    records = tables.name_cells(path, chain(opening[header:], rows), columns, known_columns, too_wide)
    number_columns = {name for name in known_columns if isinstance(name, NumberColumn)}
    pictured_lines = _lines_with_pictures(layout, last_column=columns[tables.width_of(opening[header][1]) - 1])
    other_pictures = Counter(line for line, _ in layout.pictures)
    for line, row, _ in tables.refuse_a_total(records):
        if line in pictured_lines:
            del other_pictures[line]
            yield Record(line, BadRow(PASTED_PICTURE))
        elif isinstance(row, BadRow):
            yield Record(line, row)
        else:
            yield Record(line, {name: cell.value(name in number_columns) for name, cell in row.items()})
    if other_pictures:
        remark(f"pictures outside the table's rows are left out: {other_pictures.total()}")


def _lines_with_pictures(layout: Layout, last_column: int) -> set[int]:
    """One picture beside the table is a logo. Several below each other are a column without a name."""
    places = [(line, column) for line, column in layout.pictures if column not in layout.hidden_columns]
    per_column = Counter(column for _, column in places)
    return {line for line, column in places if column <= last_column or per_column[column] > 1}


def _visible_rows(path: Path, sheet: Any, layout: Layout, columns: list[int], remark: Remark) -> Iterator[Cells]:
    """Each has a cell for all of `columns`. An empty list stands for blank rows, which set a title apart."""
    left_out: dict[str, list[int]] = defaultdict(list)
    merges: list[tuple[Any, int, int]] = []  # those that reach this row: the first cell, the last row and column
    last_line = 0
    for line, stored in _stored_rows(sheet, layout):
        merges = [(first, bottom, right) for first, bottom, right in merges if line <= bottom]
        merges += [(cell, *last) for cell in stored if (last := layout.merges.get((line, cell.column)))]
        merged = {column: first for first, _, right in merges for column in columns if first.column <= column <= right}
        # A cell may keep its value under a merged one.
        uncovered = [cell for cell in stored if merged.get(cell.column, cell) is cell]
        own = {cell.column: cell for cell in uncovered if cell.column not in layout.hidden_columns}
        if not own:
            continue
        if any(blank not in layout.hidden_rows for blank in range(last_line + 1, line)):
            yield line - 1, []
        last_line = max([line, *(bottom for _, bottom, _ in merges)])

        if line in layout.hidden_rows:
            left_out["hidden rows"].append(line)
        elif line in layout.total_rows:
            left_out["totals"].append(line)
        elif all(cell.font.strike for cell in own.values()):
            left_out["struck-out rows"].append(line)
        else:
            cells = [_shown(merged.get(column) or own.get(column), line, column, layout) for column in columns]
            if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                raise too_long(path, line)
            yield line, cells
    for kind, lines in left_out.items():
        remark(f"{kind} are left out: {len(lines)} (line {abridge(lines)})")


def _shown(stored: Any, line: int, column: int, layout: Layout) -> _Cell:
    if stored is None:
        return _Cell()
    if stored.column != column:
        cell = _Cell()
        cell.fault = f"the cell {get_column_letter(column)}{line} is merged with one to its left. Unmerge and fill it."
        return cell

    text = None
    if (stored.row, column) in layout.without_result:
        fault = f"the formula in {stored.coordinate} has no stored result. Save the file from a spreadsheet."
    elif stored.data_type == "e":
        fault = f"the cell {stored.coordinate} shows the error {stored.value}. Correct it."
    elif stored.font.strike:
        fault = f"the cell {stored.coordinate} is struck out. Correct it, or strike out the whole row."
    elif (text := shown_text(stored.value, stored.number_format)) is None:
        fault = (
            f"the cell {stored.coordinate} has the format {stored.number_format}, which cannot be reproduced. "
            "Format it as text, or save the sheet as CSV."
        )
    else:
        fault = None
    cell = _Cell(fault or text)  # a cell with a fault is neither blank nor a column's name
    cell.fault = fault
    if type(stored.value) in (int, float) and not stored.font.strike:
        cell.number = stored.value
    return cell


def _stored_rows(sheet: Any, layout: Layout) -> Iterator[tuple[int, list[Any]]]:
    """Only the cells that hold something. `sheet.rows` makes all 16,384 of a row whose last one has a colour."""
    book = sheet.parent
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as file:
        parser = WorkSheetParser(file, sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)
        for line, stored in parser.parse():
            cells = [ReadOnlyCell(sheet, **cell | {"row": line}) for cell in stored]
            yield line, [c for c in cells if c.value not in (None, "") or (line, c.column) in layout.without_result]


# Hidden and merged cells, totals and pictures. openpyxl tells these only of a workbook that it has loaded whole,
# which takes about 50 times the file's size in memory.


def _read_layout(archive: zipfile.ZipFile, member: str) -> Layout:
    """`member` is the sheet's file in the archive."""
    layout = Layout(pictures=list(_floating_pictures(archive, member)))
    row = 0
    with archive.open(member) as file:
        for _, element in iterparse(file):
            if element.tag == _ROW:
                row = int(float(element.get("r", row + 1)))
                _note_row(layout, element, row)
                element.clear()
            elif element.tag == _COLUMN and _is_hidden(element, "width"):
                last = min(int(element.get("max")), LAST_COLUMN)
                layout.hidden_columns.update(range(max(int(element.get("min")), 1), last + 1))
            elif element.tag == _MERGE:
                left, top, right, bottom = range_boundaries(element.get("ref"))
                layout.merges[top, left] = bottom, right
    return layout


def _is_hidden(element: Element, size: str) -> bool:
    return element.get("hidden") in ("1", "true") or float(element.get(size, 1)) == 0


def _note_row(layout: Layout, element: Element, row: int) -> None:
    if _is_hidden(element, "ht"):
        layout.hidden_rows.add(row)
    column = filled = summaries = 0
    for cell in element:
        column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else column + 1
        value, formula = cell.findtext(_VALUE), cell.findtext(_FORMULA)
        if value or formula is not None or cell.find(_TEXT) is not None:
            layout.filled_columns.add(column)
            filled += 1
        if formula is not None and not value and cell.get("t", "n") == "n":
            layout.without_result.add((row, column))
        if formula and _sums_up_its_column(formula, row, column):
            summaries += 1
        if formula and _sums_the_cells_above(formula.replace("$", ""), row, column):
            layout.total_rows.add(row)
        # Excel stores a picture in a cell as an error with metadata. Google Sheets and WPS store a formula.
        if (cell.get("vm") and value == "#VALUE!") or re.match(r"(_xlfn\.)?(IMAGE|DISPIMG)\(", formula or ""):
            layout.pictures.append((row, column))
    if summaries and filled - summaries <= 1:  # beside more than a name, an average may be one of the row's values
        layout.total_rows.add(row)


def _sums_the_cells_above(formula: str, row: int, column: int) -> bool:
    letter = get_column_letter(column)
    call = re.fullmatch(rf"(?:SUM\(|SUBTOTAL\((?:9|109),){letter}\d+:{letter}(\d+)\)", formula)
    return call is not None and int(call[1]) < row


def _sums_up_its_column(formula: str, row: int, column: int) -> bool:
    """The whole formula must be that, since 1+MAX(A$1:A4) numbers ordinary rows. So does COUNTA(A$1:A4)."""
    if re.match(r"COUNTA?\(\$?[A-Z]+\$\d+:\$?[A-Z]+\d", formula.upper()):
        return False
    call = _AGGREGATE.fullmatch(formula.upper().replace("$", "").replace(" ", ""))
    if not call:
        return False
    if call[0].startswith("SUBTOTAL") and "[" in call[1]:  # the total row of a table with named columns
        return True
    letter = get_column_letter(column)
    cells = re.fullmatch(rf"{letter}(\d+):{letter}(\d+)", call[1])
    return cells is not None and not int(cells[1]) <= row <= int(cells[2])


def _floating_pictures(archive: zipfile.ZipFile, member: str) -> Iterator[Place]:
    if get_rels_path(member) not in archive.namelist():
        return
    for link in get_dependents(archive, get_rels_path(member)):
        if not link.Type.endswith("/drawing"):
            continue
        drawing: Any = fromstring(archive.read(link.target))
        for anchor in drawing:
            if anchor.find(".//{*}pic") is not None:
                row, column = anchor.findtext("{*}from/{*}row", "0"), anchor.findtext("{*}from/{*}col", "0")
                yield int(row) + 1, int(column) + 1


# The text that a cell shows under its number format, in English


def shown_text(value: Any, number_format: str) -> str | None:
    """None for a format that is not known here, such as fractions or conditions."""
    if isinstance(value, str):
        return re.sub("(?:_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if re.search(r"\[[<>=]|\?/|#0[.0]*[eE]", number_format):
        return None
    sections = _SECTIONS.findall((number_format or "General") + ";")
    if isinstance(value, int | float):
        return _number(value, sections)
    if sections[0].startswith("[$-F800]"):  # the country's long date
        return _moment(value, "dddd, mmmm d, yyyy")
    return _moment(value, _LOCAL_DATES.get(sections[0], sections[0]))


def _literal(part: str) -> str:
    if part.startswith("["):  # a colour, a country, or a currency as in [$€-407]
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""
    if part.startswith(("_", "*")):  # padding
        return ""
    return part[1:-1] if part.startswith('"') else part.removeprefix("\\")


def _number(value: float, sections: list[str]) -> str | None:
    """The sections are for positive numbers, negative ones and zero."""
    section, sign = sections[0], "-" if value < 0 else ""
    if value < 0 and len(sections) > 1 and "@" not in sections[1]:
        section, sign = sections[1], ""
    elif value == 0 and len(sections) > 2:
        section = sections[2]

    parts = _NUMBER_PARTS.findall(section)
    number = Decimal(f"{abs(value):.15g}").scaleb(2 * parts.count("%"))  # a spreadsheet keeps 15 digits
    patterns = [part for part in parts if part[0] in "0#@" or part.lower() == "general"]
    is_in_groups = len(patterns) > 1  # as a telephone number is
    if "," in parts or ("?" in parts and value != 0) or (is_in_groups and "".join(patterns).strip("0#")):
        return None
    shown = _in_groups(number, patterns) if is_in_groups else [_digits(number, pattern) for pattern in patterns]
    texts = [shown.pop(0) if part in patterns else _literal(part) for part in parts if part != "?"]
    is_shown_as_zero = not re.search("[1-9]", "".join(texts))
    return ("" if is_shown_as_zero else sign) + "".join(texts).strip()


def _in_groups(number: Decimal, patterns: list[str]) -> list[str]:
    """They fill from the right, and the first takes what is left."""
    digits = _digits(number, "".join(patterns))
    groups: list[str] = []
    for pattern in reversed(patterns[1:]):
        groups.insert(0, digits[-len(pattern) :])
        digits = digits[: -len(pattern)]
    return [digits, *groups]


def _digits(number: Decimal, pattern: str) -> str:
    if pattern[0] not in "0#":
        return f"{number.normalize():f}"
    pattern, _, exponent_pattern = pattern.lower().partition("e+")
    whole_pattern, point, fraction_pattern = pattern.partition(".")
    exponent = ""
    if exponent_pattern:
        power = Context(len(fraction_pattern) + 1, ROUND_HALF_UP).plus(number).adjusted() if number else 0
        number, exponent = number.scaleb(-power), f"E{power:+0{len(exponent_pattern) + 1}}"

    rounded = _HALF_UP.quantize(number, Decimal(1).scaleb(-len(fraction_pattern)))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0") + exponent


def _moment(value: Any, section: str) -> str | None:
    """A date, a time of day or a duration."""
    parts = _DATE_PARTS.findall(section)
    midnight = datetime.datetime(1900, 1, 1)
    if isinstance(value, datetime.timedelta):
        moment, elapsed_hours = midnight + value, value // datetime.timedelta(hours=1)
    elif isinstance(value, datetime.time):
        moment, elapsed_hours = datetime.datetime.combine(midnight, value), value.hour
    else:
        moment, elapsed_hours = datetime.datetime.fromisoformat(value.isoformat()), 0

    moment += datetime.timedelta(seconds=0.5)  # to the nearest second
    codes = [part.lower() for part in parts]
    hour = moment.hour
    if "am/pm" in codes:
        hour = hour % 12 or 12
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    texts = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    shown = []
    for index, code in enumerate(codes):
        if code in texts:
            shown.append(moment.strftime(texts[code]))
        elif code in ("[h]", "[hh]"):
            shown.append(str(elapsed_hours).zfill(len(code) - 2))
        elif code[0] in numbers and len(code) <= 2:
            number = moment.minute if _means_minutes(codes, index) else numbers[code[0]]
            shown.append(str(number).zfill(len(code)))
        elif re.fullmatch(r"[a-z0]+|\[[ms]+\]", code) and code != "t":
            return None
        else:
            shown.append(_literal(parts[index]))
    return "".join(shown)


def _means_minutes(codes: list[str], index: int) -> bool:
    """m is the month, except after hours or before seconds."""

    def nearest(others: list[str]) -> str:
        return next((code.strip("[")[0] for code in others if re.fullmatch(r"[ymdhs]+|\[h+\]", code)), "")

    return codes[index][0] == "m" and (nearest(codes[:index][::-1]) == "h" or nearest(codes[index + 1 :]) == "s")
