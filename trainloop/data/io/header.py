"""Finds a table's header: below any title, and above any data row that happens to hold the names of columns."""

from collections.abc import Collection, Sequence
from statistics import mode
from typing import Any

from trainloop.data.io.files import column_name

ROWS_SEARCHED = 50
_USUAL_NAMES = {"question", "answer", "response", "label", "q", "a"}  # no format has them, but many headers do


def names_in(cells: Sequence[Any]) -> set[str]:
    return {column_name(cell) for cell in cells if isinstance(cell, str)} - {""}


def width_of(cells: Sequence[Any]) -> int:
    """Without the empty cells at its end."""
    return max((index + 1 for index, cell in enumerate(cells) if str(cell).strip()), default=0)


def find_header(rows: Sequence[Sequence[Any]], known_columns: Collection[str]) -> int | None:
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
