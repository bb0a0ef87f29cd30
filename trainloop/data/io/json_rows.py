"""Reads JSON Lines and JSON arrays a row at a time. Each row is parsed alone, so no row can change another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, check_decoded, open_text, read_lines, too_long
from trainloop.errors import BadRow, UsageError

MAX_NESTING = 64
_BLANKS = re.compile(r"[\s\ufeff\x1a]*")
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"the key {repeated!r} occurs twice in one object. Keep one.")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        opening = file.read(2**16).lstrip()
    spans_lines = re.match(r"\[|\{[ \t]*\n", opening)
    return _read_values(path) if spans_lines else _read_json_lines(path)


def parse_json(text: str) -> Any:
    """Raises BadRow."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except BadRow:
        raise
    except ValueError as error:
        raise BadRow(
            f"not valid JSON: {getattr(error, 'msg', error)} at column {getattr(error, 'colno', 1)}."
        ) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return
    raise BadRow(_TOO_DEEP)


def _as_row(text: str) -> dict[str, Any] | BadRow:
    try:
        row = parse_json(text)
    except BadRow as error:
        return error
    return row if isinstance(row, dict) else BadRow("not a JSON object. Write each row as {...}.")


def _read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip():
            yield Record(number, _as_row(line))


def _read_values(path: Path) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over several lines each."""
    find_end = json.JSONDecoder().raw_decode
    buffer = ""
    start = 0  # of what is still unread in the buffer
    line = 1
    blanks = 0  # characters since the last row
    in_array = False
    with open_text(path) as file:

        def read_more() -> bool:
            nonlocal buffer, start
            buffer = buffer[start:]
            if max(len(buffer), blanks) > MAX_ROW_CHARACTERS:
                raise too_long(path, line)
            more = file.read(max(2**16, len(buffer)))
            buffer, start = check_decoded(buffer + more, path, line), 0
            return bool(more)

        while True:
            end = _BLANKS.match(buffer, start).end()  # type: ignore[union-attr]
            line += buffer.count("\n", start, end)
            blanks += end - start
            start = end
            if start == len(buffer):
                if read_more():
                    continue
                if in_array:
                    raise UsageError(
                        f"{path}:{line}: the JSON array is never closed. The file may have been cut short."
                    )
                return
            punctuation = ",]" if in_array else "["
            if buffer[start] in punctuation:
                in_array = buffer[start] != "]"
                start += 1
                blanks += 1
                continue
            try:
                _, end = find_end(buffer, start)
            except RecursionError:
                raise UsageError(f"{path}:{line}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                fault = line + buffer.count("\n", start, error.pos)
                may_be_cut = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated string")
                if may_be_cut and read_more():
                    continue
                raise UsageError(f"{path}:{fault}: not valid JSON: {error.msg}. Correct the file.") from None
            if end - start > MAX_ROW_CHARACTERS:
                raise too_long(path, line)
            yield Record(line, _as_row(buffer[start:end]))
            line += buffer.count("\n", start, end)
            blanks = 0
            start = end
