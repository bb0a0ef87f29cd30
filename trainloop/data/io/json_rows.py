"""Reads JSON Lines and JSON arrays a row at a time. Each row is parsed alone, so no row can change another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from json_stream.iterators import ensure_file
from json_stream.select_tokenizer import default_tokenizer
from json_stream.tokenizer import TokenType

from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, read_lines, read_pieces, too_long
from trainloop.errors import BadRow, UsageError

MAX_NESTING = 64
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_NO_OBJECT = "not a JSON object. Write each row as {...}."
_UP_TO_A_BRACE = re.compile(r"[^{}]*[{}]|[^{}]+")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"the key {repeated!r} occurs twice in one object. Keep one.")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json(path: Path) -> Iterator[Record]:
    opening = next((text.lstrip() for _, text in islice(read_pieces(path, 2**16), 2**10) if text.strip()), "")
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
        raise BadRow(f"not valid JSON: {_describe(error)}.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _describe(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    further_down = f", {error.lineno - 1} lines further down" if error.lineno > 1 else ""
    return f"{error.msg} at column {error.colno}{further_down}"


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
    return row if isinstance(row, dict) else BadRow(_NO_OBJECT)


def _read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line := line.strip():
            yield Record(number, _as_row(line))


def _read_values(path: Path) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over several lines each.

    The streaming tokenizer finds where each row starts and ends. Its text is then parsed as a line of JSON Lines is.
    """
    feed = _Feed(path)
    in_array = False
    depth = first_line = 0  # of the present row
    for kind, token in feed.tokens():
        bracket = token if kind == TokenType.OPERATOR else None
        if bracket == "[" and not depth and not in_array:
            in_array = True
        elif bracket == "]" and not depth and in_array:
            in_array = False
        elif bracket in ("{", "["):
            if not depth:
                first_line = feed.line
                feed.start_with(bracket)
            depth += 1
            if depth > 2 * MAX_NESTING:  # a little too deep is only a bad row
                raise UsageError(f"{path}:{first_line}: {_TOO_DEEP}")
        elif bracket in ("}", "]") and depth:
            depth -= 1
            if not depth:
                text = feed.take()
                yield Record(first_line, _as_row(text) if text.startswith("{") else BadRow(_NO_OBJECT))
        elif not depth and bracket != ",":
            yield Record(feed.line, BadRow(_NO_OBJECT))
    if in_array or depth:
        raise UsageError(f"{path}:{feed.line}: a JSON array or object is never closed. The file may be cut short.")


class _Feed:
    """Hands a file to the tokenizer no further than to the next brace, and keeps the text of the present row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1
        self.start_with("")

    def start_with(self, text: str) -> None:
        self._kept, self._length = [text], len(text)

    def take(self) -> str:
        text = "".join(self._kept)
        self.start_with("")
        return text

    def tokens(self) -> Iterator[tuple[int, Any]]:
        self._fault: UsageError | None = None
        try:
            yield from default_tokenizer(ensure_file(self._pieces()))
        except (OSError, ValueError) as error:  # the tokenizer turns ours into one of its own
            fault = str(error).partition(" at index")[0]
            raise self._fault or UsageError(f"{self.path}:{self.line}: not valid JSON: {fault}. Correct it.") from None

    def _pieces(self) -> Iterator[str]:
        try:
            for line, text in read_pieces(self.path, 2**16):
                self.line = line
                for piece in _UP_TO_A_BRACE.findall(text):
                    self._kept.append(piece)
                    self._length += len(piece)
                    if self._length > MAX_ROW_CHARACTERS:
                        raise too_long(self.path, self.line)
                    # It would stop at half a character, or at the marks that joined files keep. The row has them.
                    yield piece.replace("\\u", "\\n").replace("\ufeff", " ").replace("\x1a", " ")
        except UsageError as error:
            self._fault = error
            raise
