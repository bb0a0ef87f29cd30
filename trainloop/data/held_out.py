"""The rows that --test-size holds out, as JSON Lines that any command can read."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainloop.data.dataset import Data, Part
from trainloop.data.images.in_chats import from_any_folder
from trainloop.data.rows import peek, spelling_of
from trainloop.errors import BadRow

HELD_OUT_FROM = "held_out_from"  # the column that names a row's set, if there are several


def holds_out_whole_rows(data: Data) -> bool:
    """Of a data set that is one long text, pieces are held out instead."""
    return all(len(part.table) > 1 and part.table[0]["row"] != part.table[-1]["row"] for part in data.train.parts)


def held_out_lines(data: Data) -> Iterator[str]:
    for part in data.held_out:
        for _, _, row in part.read_again():
            readable = {name: value for name, value in dict.items(row) if not isinstance(value, BadRow)}
            cells = dict.fromkeys(row.empty_columns) | from_any_folder(row, readable)
            if len(data.held_out) > 1:
                cells[HELD_OUT_FROM] = part.name
            line = json.dumps({spelling_of(name): cells[name] for name in cells}, ensure_ascii=False, default=str)
            yield line + "\n"


def as_held_out(part: Part) -> list[Part]:
    """The rows of such a file, in the sets that their run scored apart."""
    set_of_row = {number: str(peek(row, HELD_OUT_FROM) or part.name) for number, _, row in part.read_again()}
    names = np.array([set_of_row[number] for number in part.column("row")])
    if len(sets := dict.fromkeys(set_of_row.values())) == 1:
        return [part]
    return [replace(part, name=name, positions=part.positions[names == name], is_held_out=True) for name in sets]
