"""Reads rows from JSON Lines files."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainloop.errors import BadRow, UsageError

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[tuple[int, Row | BadRow]]:
    """Yield each line's number with its row, or with what is wrong with it."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                row = json.loads(line.decode())
            except (ValueError, RecursionError) as error:
                yield number, BadRow(f"not valid UTF-8 JSON ({error}). Each line must hold one JSON object.")
            else:
                yield number, row if isinstance(row, dict) else BadRow("not a JSON object. Write each row as {...}.")


def find_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"There is no file {name}. Check the path.")
    return path
