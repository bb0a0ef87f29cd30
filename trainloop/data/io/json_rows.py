"""Reads JSON Lines and JSON arrays a row at a time. Each row is parsed alone, so no row can change another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, read_lines, read_pieces, too_long
from trainloop.errors import BadRow, UsageError

MAX_NESTING = 64
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_NO_OBJECT = "not a JSON object. Write each row as {...}."
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined keep their marks
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_WHOLE_STRING = re.compile(rf"{_STRING}\s*\S", re.DOTALL)
_UP_TO_A_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]+|{_STRING}(?=\s*[,:\]}}]))*', re.DOTALL)
_PLAIN_VALUE = re.compile(rf'{_STRING}|[^"][^,"\[\]{{}}]*', re.DOTALL)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"the key {repeated!r} occurs twice in one object. Keep one.")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(path: Path) -> Iterator[Record]:
    opening = next((text.lstrip() for _, text in islice(read_pieces(path, 2**16), 2**10) if text.strip()), "")
    spans_lines = re.match(r'\[|\{\s*?(?:"[^"]*"\s*:\s*\[[ \t]*)?\n', opening)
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
        raise BadRow(f"not valid JSON: {_describe(error)}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _describe(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    further_down = f", {error.lineno - 1} lines further down" if error.lineno > 1 else ""
    return f"{error.msg.removesuffix(' at')} at column {error.colno}{further_down}"


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return
    raise BadRow(_TOO_DEEP)


def as_row(text: str) -> dict[str, Any] | BadRow:
    try:
        row = parse_json(text)
    except BadRow as error:
        return error
    return row if isinstance(row, dict) else BadRow(_NO_OBJECT)


def _read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip():
            yield Record(number, as_row(line))


def _read_values(path: Path) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over several lines each."""
    window = _Window(path)
    in_array = False
    while character := window.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.take(1)
        else:
            line = window.line
            yield Record(line, as_row(window.take_value()))
    if in_array:
        raise window.never_closed()


class _Window:
    """The part of a file that holds the next row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pieces = read_pieces(path, 2**16)
        self.text = ""
        self.start = 0  # of what has not been taken yet
        self.line = 1

    def next_character(self) -> str:
        """Empty at the file's end."""
        skipped = 0
        while skipped <= MAX_ROW_CHARACTERS:
            gap = _BETWEEN_ROWS.match(self.text, self.start)
            skipped += len(self.take(len(gap[0]) if gap else 0))
            if self.start < len(self.text) or not self._widen():
                return self.text[self.start : self.start + 1]
        raise too_long(self.path, self.line)

    def take(self, length: int) -> str:
        taken = self.text[self.start : self.start + length]
        self.start += length
        self.line += taken.count("\n")
        return taken

    def take_value(self) -> str:
        while (end := self._end_of_value()) is None:
            if len(self.text) - self.start > MAX_ROW_CHARACTERS:
                raise too_long(self.path, self.line)
            if self._widen():
                continue
            if self.text[self.start] in '[{"':
                raise self.never_closed()
            return self.take(len(self.text))
        if end - self.start > MAX_ROW_CHARACTERS:
            raise too_long(self.path, self.line)
        return self.take(end - self.start)

    def _end_of_value(self) -> int | None:
        """By its brackets alone, so that a row with broken syntax ends too. None if the window ends first."""
        if self.text[self.start] not in "[{":
            value = _PLAIN_VALUE.match(self.text, self.start)
            return value.end() if value and value.end() < len(self.text) else None
        closers, end = [], self.start
        while end < len(self.text):
            character = self.text[end]
            if character == '"' and not _WHOLE_STRING.match(self.text, end):
                return None
            if character in "[{":
                closers.append("]" if character == "[" else "}")
            elif character != closers.pop():
                raise self._rows_run_together(end)
            if len(closers) > 100 * MAX_NESTING:
                raise UsageError(f"{self.path}:{self.line}: {_TOO_DEEP}")
            if not closers:
                return end + 1
            skipped = _UP_TO_A_BRACKET.match(self.text, end + 1)
            end = skipped.end() if skipped else end + 1
        return None

    def _rows_run_together(self, position: int) -> UsageError:
        """No such row can be skipped, since it might take others with it."""
        if self.text[position] == '"':
            line = self.line + self.text.count("\n", self.start, position)
            return UsageError(
                f'{self.path}:{line}: not valid JSON. Add a missing comma, or write a " in a text as \\".'
            )
        return UsageError(
            f"{self.path}:{self.line}: not valid JSON: the brackets of this row do not match. Correct them."
        )

    def never_closed(self) -> UsageError:
        return UsageError(
            f"{self.path}:{self.line}: a JSON array, object or string is never closed. The file may be cut short."
        )

    def _widen(self) -> bool:
        """To twice its size, so that a long row is parsed only a few times. False at the file's end."""
        rest, more, length = self.text[self.start :], [], 0
        for _, piece in self.pieces:
            more.append(piece)
            length += len(piece)
            if length > max(len(rest), 2**16):
                break
        if more:
            self.text, self.start = rest + "".join(more), 0
        return bool(more)
