"""Tells a sheet's table from the notes that people write below it."""

import math
import re
from collections.abc import Iterator

from trainloop.data.io.sheet_rows import SheetRow
from trainloop.errors import BadRow

MAX_NOTE_ROWS = 20  # a longer block below a blank row is more of the table
MAX_DOUBTFUL_ROWS = 3  # and so is a longer one than this, unless it calls itself a note
_NOTE = re.compile(r"(?:(?:foot)?notes?|sources?|comments?|remarks?|legend|n\.?b\.?)\s*(?::|$)", re.IGNORECASE)

Verdict = tuple[SheetRow, BadRow | None]  # with the fault of a row that may be no data


def without_notes(rows: Iterator[SheetRow], note_lines: list[int]) -> Iterator[Verdict]:
    """Notes stand below the table, after a blank row. Their lines are added to `note_lines`."""
    waiting: list[SheetRow] = []  # from a blank row on, for as long as the table may have ended there
    rows_above = gaps_above = 0
    least_filled = math.inf  # of the rows above
    opens_like_notes = False  # as a table of comments does
    for row in rows:
        waiting.append(row)
        while waiting and not (rows_above and waiting[0].follows_gap and len(waiting) <= MAX_NOTE_ROWS):
            first = waiting.pop(0)
            gaps_above += bool(rows_above and first.follows_gap)
            rows_above += 1
            least_filled = min(least_filled, len(first.cells))
            opens_like_notes |= _calls_itself_note(first)
            yield first, None

    blocks = _blocks(waiting)
    while blocks and _is_note(blocks[-1], least_filled, opens_like_notes):
        note_lines[:0] = [row.line for row in blocks.pop()]
    rest = [row for block in blocks for row in block]
    # Where blank rows also separate groups of data, the last group is nothing special.
    is_doubtful = len(blocks) == 1 and not gaps_above and len(rest) <= min(MAX_DOUBTFUL_ROWS, rows_above / 3)
    is_doubtful |= len(blocks) == 1 and _calls_itself_note(rest[0]) and not opens_like_notes
    fault = BadRow(
        "a blank row sets this row apart from the table, so it may be a note or a total. "
        "Remove it or, if it is data, remove the blank row."
    )
    for row in rest:
        yield row, fault if is_doubtful else None


def _blocks(rows: list[SheetRow]) -> list[list[SheetRow]]:
    blocks: list[list[SheetRow]] = []
    for row in rows:
        if row.follows_gap:
            blocks.append([])
        blocks[-1].append(row)
    return blocks


def _calls_itself_note(row: SheetRow) -> bool:
    return _NOTE.match(str(next(iter(row.cells.values()))).strip()) is not None


def _is_note(block: list[SheetRow], least_filled: float, table_opens_like_notes: bool) -> bool:
    """It takes two of three signs: it says so, it is short, and it is single cells where the table has several."""
    says_so = _calls_itself_note(block[0]) and not table_opens_like_notes
    is_narrow = least_filled > 1 and all(len(row.cells) == 1 for row in block)
    return says_so + is_narrow + (len(block) <= MAX_DOUBTFUL_ROWS) >= 2
