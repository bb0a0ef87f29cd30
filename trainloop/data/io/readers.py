"""Reads rows from whatever a data path names: files of any known kind, or a data set on the hub."""

import hashlib
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet

from trainloop.data.io.files import (
    KINDS,
    MAX_ROW_CHARACTERS,
    Record,
    column_name,
    find_files,
    open_text,
    read_lines,
    suffix_of,
    too_long,
)
from trainloop.data.io.json_rows import read_json
from trainloop.data.io.tables import read_table
from trainloop.errors import BadRow, UsageError, abridge

HUB_PREFIX = "hf:"


@dataclass
class Reader:
    """`known_columns` tell a table's header from a title above it."""

    spec: str
    known_columns: Collection[str]
    text_rows: str = "line"
    split: str = "train"  # of a hub data set, unless `spec` names one

    @cached_property
    def on_hub(self) -> bool:
        path = Path(self.spec)
        if self.spec.startswith(HUB_PREFIX):
            return True
        looks_like_a_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(@.+)?", self.spec) is not None
        return looks_like_a_name and suffix_of(path) not in KINDS and not path.parent.exists()

    @cached_property
    def files(self) -> list[Path]:
        return [Path(self.spec)] if self.on_hub else find_files(self.spec)

    def key(self) -> list[Any]:
        """All that the rows depend on."""
        if self.on_hub:
            return [self.spec, self._hub_rows._fingerprint]
        contents = []
        for path in self.files:
            try:
                with path.open("rb") as file:
                    contents.append([suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()])
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        return [contents, sorted(self.known_columns), self.text_rows]

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Each row, with the index of its file."""
        for index, path in enumerate(self.files):
            try:
                for record in self._read(path):
                    yield index, self._with_plain_names(record)
            except (OSError, EOFError, zlib.error, UnicodeError, pa.ArrowException) as error:
                raise UsageError(f"Cannot read {path}: {error}. The file may be damaged or cut short.") from None

    def _read(self, path: Path) -> Iterator[Record]:
        if self.on_hub:
            return read_columnar(path, self._hub_rows)
        kind = KINDS.get(suffix_of(path))
        if kind == "parquet":
            return _read_parquet(path)
        with open_text(path) as file:
            opening = file.read(4096).lstrip()
        if kind == "json" or (kind != "table" and re.match(r'(\[\s*)?\{\s*"', opening)):
            return read_json(path)
        if kind is None:
            raise UsageError(f"Cannot tell what kind of file {path} is. End its name in one of {abridge(KINDS, 20)}.")
        # Excel's "Unicode Text" is a table with tabs, in a .txt file.
        first_cells = list(map(column_name, opening.partition("\n")[0].split("\t")))
        if kind == "table" or (len(first_cells) > 1 and set(first_cells) & set(self.known_columns)):
            return read_table(path, self.known_columns)
        return _read_text(path, self.text_rows)

    def _with_plain_names(self, record: Record) -> Record:
        if isinstance(record.row, BadRow) or all(name in self.known_columns for name in record.row):
            return record
        names = list(map(column_name, record.row))
        if repeated := [name for name in self.known_columns if names.count(name) > 1]:
            return Record(
                record.line, BadRow(f"two columns are named {repeated[0]!r}, but for case or spaces. Keep one.")
            )
        return Record(record.line, dict(zip(names, record.row.values(), strict=True)))

    @cached_property
    def _hub_rows(self) -> datasets.Dataset:
        location, _, split = self.spec.removeprefix(HUB_PREFIX).partition("@")
        name, _, subset = location.partition(":")
        try:
            return datasets.load_dataset(name, subset or None, split=split or self.split)
        except Exception as error:
            raise UsageError(
                f"{self.spec} is neither a file here nor a data set that can be loaded from the hub: {error}\n"
                "Write a hub data set as owner/name, or owner/name:subset@split."
            ) from None


def _read_text(path: Path, unit: str) -> Iterator[Record]:
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(read_lines(path), 1):
        is_blank = not line.strip()
        if not lines:
            if is_blank:
                continue
            start, size = number, 0
        lines.append(line)
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise too_long(path, start)
        if unit == "line" or (unit == "paragraph" and is_blank):
            yield Record(start, {"text": "".join(lines).rstrip()})
            lines = []
    if lines:
        yield Record(start, {"text": "".join(lines).rstrip()})


def _read_parquet(path: Path) -> Iterator[Record]:
    with pyarrow.parquet.ParquetFile(path) as file:
        first_row = 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # before anything is unpacked
                raise too_long(path, first_row)
            first_row += group.num_rows
        yield from read_columnar(path, (row for batch in file.iter_batches(64) for row in batch.to_pylist()))


def read_columnar(path: Path, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        if count_characters(row) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        if row := _without_nulls(row):
            yield Record(number, row)


def count_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _without_nulls(value: Any) -> Any:
    """A column store fills in a null for each key that only other rows have, and cannot tell those from real ones."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
