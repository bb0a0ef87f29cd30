"""A row as a reader gives it: its columns' names, its cells, and which of them a task has read."""

import copy
import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from trainloop.errors import BadRow, DropRow, UsageError, abridge, suggest

Row = dict[str, Any]

MAX_ROW_CHARACTERS = 2**24
OVER_THE_LIMIT = f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
FEW_VALUES = 10  # of a column, to be listed


class Record(NamedTuple):
    line: int  # where the row starts; in a JSON array or a file without lines, its number
    row: Row | BadRow
    empty_columns: tuple[str, ...] = ()  # a column store's nulls, which the row leaves out


def too_long(path: Path, line: int) -> UsageError:
    return UsageError(
        f"{path}:{line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
    )


def count_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


# Names of columns


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    """`Question Text`, ` question-text` and `question_text` are one name."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip()).casefold()


class RenamedColumn(str):
    """A column's plain name, where its file spells it otherwise."""

    spelling: str


def plain_names(columns: Iterable[str]) -> list[str]:
    """Columns that only their spelling tells apart, as A and a, keep it."""
    names = [column_in_file(spelling_of(column)) for column in columns]
    counts = Counter(names)
    return [name if counts[name] == 1 else spelling_of(name) for name in names]


def spelling_of(column: str) -> str:
    return column.spelling if isinstance(column, RenamedColumn) else column


@lru_cache(maxsize=4096)  # each row of a JSON file repeats the names
def column_in_file(spelling: str) -> str:
    """Like `column_name`, but it remembers the spelling, for output that repeats the column."""
    name = column_name(spelling)
    if name == spelling:
        return name
    renamed = RenamedColumn(name)
    renamed.spelling = spelling
    return renamed


def arguments_for(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Those that a user's function takes, under their own names. A parameter `max_len` also gets `Max Len`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    by_plain_name = {column_name(name): value for name, value in columns.items()}
    alike = {name: by_plain_name[column_name(name)] for name in parameters if column_name(name) in by_plain_name}
    return alike | {name: value for name, value in columns.items() if takes_any or name in parameters}


# Cells


def peek(row: Row, name: str) -> Any:
    """A cell's value or None, without counting as a use. `a.b` is the key b inside the column a."""
    if "." not in name or dict.__contains__(row, name):
        return dict.get(row, name)
    column, *keys = name.split(".")
    value = dict.get(row, column)
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = next((item for inner, item in value.items() if column_name(str(inner)) == key), None)
    return value


def restore_empty_cells(row: Row) -> None:
    """As nulls. A task with several formats needs them, or a row with a gap would pass as another format."""
    for name in getattr(row, "empty_columns", ()):
        row.setdefault(name, None)


def has_value(row: Row, name: str) -> bool:
    """Asking does not count as using the column. A table of mixed formats has empty cells for the other ones."""
    value = peek(row, name)
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def text_field(row: Row, name: str, *, may_be_empty: bool = False) -> str:
    if name not in row:
        raise BadRow(f"there is no column {name!r}; found {abridge(row) or 'none'}.{suggest(name, row)}")
    value = row[name]
    if not isinstance(value, str):
        raise BadRow(f"{name!r} is {kind(value)}, not text. Write it as a string.")
    if not (may_be_empty or value.strip()):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return value


def optional_text(row: Row, name: str) -> str:
    return "" if row.get(name) is None else text_field(row, name, may_be_empty=True)


def cell_as_text(row: Row, name: str) -> str:
    if isinstance(row.get(name), int | float):
        return json.dumps(row[name])
    if name in row and row[name] is None:
        return ""
    return text_field(row, name, may_be_empty=True)


def kind(value: Any) -> str:
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return "text" if isinstance(value, str) else names.get(type(value), f"a {type(value).__name__}")


class WatchedRow(dict[str, Any]):
    """A dict that notes which values are read. A cell that could not be read holds its fault, which it then raises."""

    def __init__(self, row: Row, empty_columns: tuple[str, ...] = (), folder: Path = Path()) -> None:
        super().__init__(row)
        self.folder = folder  # that of its file, where relative paths start
        self.files_named: list[Path] = []
        self.empty_columns = empty_columns
        self._read: set[str] = set()

    def __contains__(self, name: object) -> bool:
        if super().__contains__(name):
            return True
        plain = column_name(str(name))
        return super().__contains__(plain) or peek(self, plain) is not None

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        name = column_name(name)
        if super().__contains__(name):
            return self[name]
        self._read.add(name)
        return peek(self, name)

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        self._read.add(name)
        if isinstance(value, BadRow | DropRow):
            raise value
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def __iter__(self) -> Iterator[str]:
        """Overriding it makes `dict(row)` and `**row` go through `__getitem__`."""
        return super().__iter__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedRow":
        """It reads no cell."""
        return WatchedRow(copy.deepcopy(dict(super().items()), memo), self.empty_columns, self.folder)

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def unused(self) -> dict[str, Any]:
        """Those cells that hold something. Of a column that is read only as `a.b`, they are its other keys."""
        unused, cells = {}, list(super().items())
        for name, value in cells:  # the loop also reaches the keys that it appends
            if name in self._read or value in (None, "", "[]", [], {}):
                continue
            if isinstance(value, dict) and any(read.startswith(f"{name}.") for read in self._read):
                cells += [(f"{name}.{column_name(str(key))}", item) for key, item in value.items()]
            else:
                unused[name] = value
        return unused
