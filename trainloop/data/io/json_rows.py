"""Reads JSON: lines a row at a time, an array as a whole, and a value that a cell holds as text."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trainloop.data.io.files import read_lines, read_pieces, read_whole
from trainloop.data.rows import MAX_ROW_CHARACTERS, OVER_THE_LIMIT, Record, count_characters, kind
from trainloop.errors import BadRow, UsageError

MAX_ARRAY_BYTES = 2**30  # unpacked; its rows take several times as much memory
MAX_NESTING = 64
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_NO_OBJECT = "not a JSON object. Write each row as {...}."
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined keep their marks


def _object_or_fault(pairs: list[tuple[str, Any]]) -> dict[str, Any] | BadRow:
    """The fault is returned, so that one item of an array does not spoil the others."""
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
    return BadRow(f"the key {repeated!r} occurs twice in one object. Keep one.")


_DECODER = json.JSONDecoder(object_pairs_hook=_object_or_fault)


def is_json_array(path: Path) -> bool:
    """Or indented objects, which cannot be read by the line either."""
    opening = next((text.lstrip() for _, text in islice(read_pieces(path, 2**16), 2**10) if text.strip()), "")
    return re.match(r'\[|\{\s*?(?:"[^"]*"\s*:\s*\[[ \t]*)?\n', opening) is not None


def read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip():
            yield Record(number, as_row(line))


def read_json_array(path: Path) -> Iterator[Record]:
    """The library tells no item's line, so the records have their numbers instead."""
    for number, item in enumerate(_load_items(path), 1):
        if fault := _fault_in(item):
            item = fault
        elif not isinstance(item, dict):
            item = BadRow(_NO_OBJECT)
        elif count_characters(item) > MAX_ROW_CHARACTERS:
            item = BadRow(OVER_THE_LIMIT)
        yield Record(number, item)


def _load_items(path: Path) -> list[Any]:
    text = read_whole(path, MAX_ARRAY_BYTES)
    if text is None:
        raise UsageError(
            f"{path} is larger than the limit of 1 GiB for a JSON array, which is read as a whole. "
            "Save it as JSON Lines, with one object on each line, as `jq -c '.[]'` does."
        )
    items, end = [], 0
    # Several values may follow each other, as jq prints them.
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except RecursionError:
            raise UsageError(f"{path}: {_TOO_DEEP}") from None
        except ValueError as error:
            place = f"{path}:{error.lineno}" if isinstance(error, json.JSONDecodeError) else path
            fix = "Correct it or, if the file is cut short, fetch it again."
            raise UsageError(f"{place}: not valid JSON: {_describe(error)}. {fix}") from None
        items += value if isinstance(value, list) else [value]
    return items


def parse_json(text: str) -> Any:
    """Raises BadRow."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError as error:
        lines_down = getattr(error, "lineno", 1) - 1
        further_down = f", {lines_down} lines further down" if lines_down else ""
        raise BadRow(f"not valid JSON: {_describe(error)}{further_down}.") from None
    if fault := _fault_in(value):
        raise fault
    return value


def _describe(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _fault_in(value: Any) -> BadRow | None:
    """A repeated key at any depth, or too many levels."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
            elif isinstance(item, BadRow):
                return item
        if not inner:
            return None
        level = inner
    return BadRow(_TOO_DEEP)


def as_row(text: str) -> dict[str, Any] | BadRow:
    try:
        row = parse_json(text)
    except BadRow as error:
        return error
    return row if isinstance(row, dict) else BadRow(_NO_OBJECT)


def json_value(value: Any, path: str) -> Any:
    """The value itself, or the one that a string writes as JSON."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as fault:
        raise BadRow(f"{path}: {fault}") from None


def json_list(value: Any, name: str) -> list[Any]:
    """A list, or one written as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json_value(value, name)
    if not isinstance(value, list):
        raise BadRow(f"{name!r} is {kind(value)}, not a list. Write it as a JSON list.")
    return value
