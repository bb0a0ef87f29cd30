"""Cuts a data set into shards: pieces that can each be read without those before it."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from trainloop.data.io.columnar import read_columnar, read_parquet
from trainloop.data.io.files import MAX_ROW_CHARACTERS, Record, damaged
from trainloop.data.io.folders import KINDS, suffix_of
from trainloop.data.io.in_memory import InMemoryReader, plain
from trainloop.data.io.json_rows import as_row
from trainloop.data.io.readers import Reader
from trainloop.errors import BadRow, refuse_lfs_pointers

BYTES_PER_SHARD = 2**20
BYTES_HASHED = 2**26  # of all files together
_STEPS_ROW_BY_ROW = {"", "Arrow", "RebatchedArrow", "Mapped", "Filtered", "Formatted"}


@dataclass(frozen=True)
class Shard:
    file: int  # among the reader's
    read: Callable[[], Iterator[Record]]
    counts_bytes: bool = False  # whether a record's `line` is its offset, as the lines before it are not counted


def find_shards(reader: Reader) -> list[Shard]:
    if isinstance(reader, InMemoryReader):
        return (
            _of_an_iterable(reader.rows, reader.files[0])
            if reader.is_iterable
            else [Shard(0, partial(reader.read, reader.files[0]))]
        )
    if reader.on_hub:
        return _of_an_iterable(reader.load_from_hub(streaming=True), reader.files[0])
    return [shard for index in range(len(reader.files)) for shard in _of_a_file(reader, index)]


def _of_an_iterable(rows: Any, name: Path) -> list[Shard]:
    def read(part: Iterable[Any]) -> Iterator[Record]:
        return read_columnar(name, map(plain, part))

    count = rows.num_shards if isinstance(rows, datasets.IterableDataset) and _can_be_sharded(rows) else 1
    if count == 1:
        return [Shard(0, partial(read, rows))]
    return [Shard(0, partial(lambda index: read(rows.shard(count, index)), index)) for index in range(count)]


def _can_be_sharded(rows: datasets.IterableDataset) -> bool:
    """After `skip`, `take` and their like, its shards together would hold other rows than it does."""
    return set(re.findall(r"'type': '(\w*)ExamplesIterable'", repr(rows.state_dict()))) <= _STEPS_ROW_BY_ROW


def _of_a_file(reader: Reader, index: int) -> list[Shard]:
    path = reader.files[index]
    refuse_lfs_pointers(path)
    if KINDS.get(suffix_of(path)) == "parquet":
        return [Shard(index, partial(read_parquet, path, group)) for group in range(_count_row_groups(path))]
    parse = _parser_of_lines(path, reader)
    if parse is None:
        return [Shard(index, partial(reader.read, path))]
    starts = range(0, path.stat().st_size, BYTES_PER_SHARD)
    return [Shard(index, partial(_read_lines, path, start, parse), counts_bytes=True) for start in starts]


def _count_row_groups(path: Path) -> int:
    try:
        return pyarrow.parquet.read_metadata(path).num_row_groups
    except (OSError, pyarrow.ArrowException) as error:
        raise damaged(path, error) from None


def _parser_of_lines(path: Path, reader: Reader) -> Callable[[str], Any] | None:
    """For a large, uncompressed UTF-8 file that has one row on each line."""
    if path.stat().st_size <= BYTES_PER_SHARD or reader.encoding or path.suffix.lower() != suffix_of(path):
        return None
    with path.open("rb") as file:
        first_line = file.readline(MAX_ROW_CHARACTERS)
    if not json.detect_encoding(first_line).startswith("utf-8") or not first_line.endswith(b"\n"):
        return None
    first_row = next(reader.read(path), Record(0, {})).row
    parsers: list[Callable[[str], Any]] = [as_row] if reader.text_rows != "line" else [as_row, _as_text]
    return next((parse for parse in parsers if parse(first_line.decode("utf-8-sig", "replace")) == first_row), None)


def _as_text(line: str) -> dict[str, str]:
    return {"text": line.rstrip()}


def _read_lines(path: Path, start: int, parse: Callable[[str], Any]) -> Iterator[Record]:
    """Those that begin within the shard."""
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline(BYTES_PER_SHARD + 1)
        while (offset := file.tell()) < start + BYTES_PER_SHARD and (line := file.readline(4 * MAX_ROW_CHARACTERS)):
            try:
                text = line.decode("utf-8-sig")
            except UnicodeDecodeError:
                yield Record(offset, BadRow("it is not UTF-8 text. Save the file as UTF-8."))
                continue
            if len(text) > MAX_ROW_CHARACTERS:
                yield Record(offset, BadRow(f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."))
            elif text.strip():
                yield Record(offset, parse(text))


def line_at(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        sizes = [min(BYTES_PER_SHARD, offset - start) for start in range(0, offset, BYTES_PER_SHARD)]
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def fingerprint(reader: Reader) -> str:
    """Of the files' sizes and content: all of it in a small corpus, and evenly spread pieces in a large one."""
    digest = hashlib.sha256()
    if isinstance(reader, InMemoryReader) or reader.on_hub:
        return hashlib.sha256(reader.spec.encode()).hexdigest()
    sizes = [path.stat().st_size for path in reader.files]
    stride = BYTES_PER_SHARD * max(1, math.ceil(sum(sizes) / BYTES_HASHED))
    piece = min(BYTES_PER_SHARD, max(4096, BYTES_HASHED // len(sizes)))
    for path, size in zip(reader.files, sizes, strict=True):
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(piece))
    return digest.hexdigest()
