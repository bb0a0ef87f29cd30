"""Cells arrive as the user sees them."""

import datetime
import zipfile

import openpyxl
import pytest

from tests.data.test_cache import encoded
from tests.data.test_readers import ROWS, read
from trainloop import UsageError
from trainloop.data.io import spreadsheets

MOMENT = datetime.datetime(2024, 3, 9, 14, 5, 7)
# What LibreOffice shows, apart from the local date, which is ISO's here.
SHOWN = [
    (7, "General", "7"),
    (7.0, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (-1234.5, "General", "-1234.5"),
    (123456789012, "0", "123456789012"),
    (7, "000", "007"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (0.5, "#.##", ".5"),
    (0.256, "0.0%", "25.6%"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (-12.5, '"$"#,##0.00', "-$12.50"),
    (-12.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($12.50)"),
    (12.5, "#,##0.00\\ [$€-407]", "12.50 €"),
    (0, '0.0;-0.0;"none"', "none"),
    (12, '0" kg"', "12 kg"),
    (5551234, "000-0000", "555-1234"),
    (98765, "0.00E+00", "9.88E+04"),
    (True, "General", "TRUE"),
    ("007", "@", "007"),
    (MOMENT, "mm-dd-yy", "2024-03-09"),
    (MOMENT, "dd/mm/yyyy hh:mm", "09/03/2024 14:05"),
    (MOMENT, "dddd, mmmm d, yyyy", "Saturday, March 9, 2024"),
    (MOMENT, "d-mmm-yy", "9-Mar-24"),
    (MOMENT.time(), "h:mm AM/PM", "2:05 PM"),
    (MOMENT.time(), "mm:ss", "05:07"),
    (datetime.timedelta(hours=30, minutes=2), "[h]:mm:ss", "30:02:00"),
]


def workbook(path, **sheets):
    """A cell is a value, or a value with its number format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = number_format
    book.save(path)
    return path


def test_numbers_and_dates_are_read_as_they_are_shown(tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["text"], *[[(value, form)] for value, form, _ in SHOWN]])
    assert [row["text"] for row in read(path)] == [text for _, _, text in SHOWN]


def test_a_sheet_with_a_title_and_gaps_gives_the_tokens_of_clean_rows(runs, tmp_path, capsys):
    cells = [[None, row["prompt"], row["completion"]] for row in ROWS]
    table = [["March"], [], [None, "Prompt ", "Completion", "Remark"], cells[0], [], *cells[1:]]
    path = workbook(tmp_path / "a.xlsx", About=[["Made in March"]], Rows=table)
    assert encoded(runs, train_path=path) == encoded(runs, train_path=runs.file("clean.jsonl", ROWS))
    log = capsys.readouterr().err
    assert "the sheet Rows is read, and not About" in log and "from 'March' on" in log


def test_several_sheets_of_rows_need_a_choice(runs, tmp_path):
    path = workbook(tmp_path / "a.xlsx", Cats=[["text"], ["a cat"]], Dogs=[["text"], ["a dog"], ["the dog"]])
    assert [len(encoded(runs, train_path=path, sheet=sheet)) for sheet in ("Cats", "Dogs")] == [1, 2]
    for sheet, message in [(None, "Cats, Dogs. Choose one with --sheet"), ("dogs", "Did you mean Dogs")]:
        with pytest.raises(UsageError, match=message):
            encoded(runs, train_path=path, sheet=sheet)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("=1+1", "formula in B2 has no stored result"), ("#N/A", "B2 shows the error #N/A"), ((0.5, "# ?/?"), "format")],
)
def test_a_cell_that_shows_no_known_text_is_a_bad_row_only_if_it_is_used(runs, tmp_path, cell, message):
    assert encoded(runs, train_path=workbook(tmp_path / "a.xlsx", rows=[["text", "sum"], ["a cat", cell]]))
    with pytest.raises(UsageError, match=f"b.xlsx:2: .*{message}"):
        encoded(runs, train_path=workbook(tmp_path / "b.xlsx", rows=[["prompt", "completion"], ["a cat", cell]]))


def test_a_formula_gives_its_stored_result_and_wrong_dimensions_lose_no_row(tmp_path):
    source = workbook(tmp_path / "a.xlsx", rows=[["text"], ["=6*7"], ["one_x000D_\ntwo"]])
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b"<v></v>", b"<v>42</v>").replace(b"<v/>", b"<v>42</v>")
            new.writestr(name, content.replace(b'"A1:A3"', b'"A1:A1"'))
    assert read(tmp_path / "b.xlsx") == [{"text": "42"}, {"text": "one\ntwo"}]


def test_a_workbook_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UsageError, match="more than the limit"):
        read(workbook(tmp_path / "a.xlsx", rows=[["text"], ["a"]]))
