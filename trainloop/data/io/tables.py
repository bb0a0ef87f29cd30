"""Reads CSV and TSV as spreadsheets save them. Every cell stays the text that it is."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, column_name, read_lines, suffix_of, too_long
from trainloop.errors import BadRow, UsageError

LINES_SEARCHED_FOR_HEADER = 50


def read_table(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header_line, delimiter = _find_header(path, known_columns)
    # A header typed as "a, b" says that the space belongs to the separator, not to the text.
    names = next(islice(read_lines(path), header_line, None), "").split(delimiter)
    spaced = len(names) > 1 and not names[0].startswith(" ") and all(name.startswith(" ") for name in names[1:])
    lines = islice(read_lines(path), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(path, line) from None
            raise UsageError(
                f"{path}:{line}: a cell opens a quotation mark that does not close at its end ({error}). "
                'Put such a cell in quotes, and double the quotes inside it: "She said ""hi"""'
            ) from None
        if not header:
            header = list(map(column_name, cells))
            if repeated := [name for name in header if name in known_columns and header.count(name) > 1]:
                raise UsageError(f"{path}:{line}: two columns are named {repeated[0]!r}. Rename one.")
            width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        elif not any(map(str.strip, cells)) or (width > 1 and list(map(column_name, cells)) == header):
            continue  # a blank row, or the header again where two files were joined
        elif any(map(str.strip, cells[width:])):
            fix = f"Put a cell that holds {delimiter!r} in quotes, and name every column."
            yield Record(line, BadRow(f"the row has {len(cells)} cells, but the header has {width}. {fix}"))
        elif len(cells) < width:
            yield Record(line, BadRow(f"the row has {len(cells)} cells, but the header has {width}. Fill it in."))
        else:
            yield Record(line, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def _find_header(path: Path, known_columns: Collection[str]) -> tuple[int, str]:
    """The line, from 0, and the delimiter: the first that gives the most known names, else the first with several."""
    delimiters = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|"
    best: tuple[int, ...] = ()
    found = 0, delimiters[0]
    for index, line in enumerate(islice(read_lines(path), LINES_SEARCHED_FOR_HEADER)):
        if line.lower().startswith("sep="):
            continue
        for delimiter in delimiters:
            with suppress(csv.Error):
                names = {column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])} - {""}
                known = len(names.intersection(known_columns))
                score = (known, not known and len(names) > 1, -index, len(names))
                if names and score > best:
                    best, found = score, (index, delimiter)
    return found
