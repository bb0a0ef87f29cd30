"""Reads a file of rows for a command that answers each."""

import sys
from collections.abc import Callable
from typing import TypeVar

from trainloop.data.io.readers import Reader
from trainloop.data.rows import Row, WatchedRow
from trainloop.errors import BadRow, UsageError

T = TypeVar("T")


def read_all(reader: Reader, read: Callable[[Row], T]) -> list[T]:
    """All rows are checked before the first is answered."""
    items = []
    for file, (line, row, _) in reader:
        try:
            if isinstance(row, BadRow):
                raise row
            items.append(read(WatchedRow(row, folder=reader.folder_of(file))))
        except BadRow as error:
            raise UsageError(f"{reader.source(file, line)}: {error}") from None
    for file, remark in reader.remarks:
        print(f"trainloop: in {reader.files[file]}, {remark}.", file=sys.stderr)
    return items
