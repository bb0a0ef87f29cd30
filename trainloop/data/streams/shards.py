"""Cuts a data set into shards: pieces that can each be read without those before it."""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from trainloop.data.io.columnar import read_columnar, read_parquet
from trainloop.data.io.files import KINDS, PACKED, damaged, suffix_of
from trainloop.data.io.json_rows import as_row
from trainloop.data.io.readers import InMemoryReader, Reader, plain
from trainloop.data.rows import MAX_ROW_CHARACTERS, OVER_THE_LIMIT, Record
from trainloop.errors import BadRow, refuse_lfs_pointers

# About how many rows it has, and those to read. The count sets its pace beside others, and so the stream's order.
OpenShard = tuple[float, Iterator[Record]]

BYTES_PER_SHARD = 2**20
BYTES_HASHED = 2**26  # of all files together


@dataclass(frozen=True)
class Shard:
    file: int  # among the reader's
    open: Callable[[int], OpenShard]  # it skips so many rows
    counts_bytes: bool = False  # whether a record's `line` is its offset, as the lines before it are not counted


def find_shards(reader: Reader, wanted: int, row_wise_functions: bool) -> list[Shard]:
    """A data set with fewer than `wanted` shards is cut finer, where its kind allows that."""
    if isinstance(reader, InMemoryReader):
        if reader.is_iterable:
            return _of_an_iterable(reader.rows, reader.files[0], row_wise_functions)
        return _cut_in_memory(_shard(0, 1, reader.read, reader.files[0]), wanted)
    if reader.on_hub:
        return _of_an_iterable(reader.load_from_hub(streaming=True), reader.files[0], row_wise_functions=True)

    shards, total_size = [], sum(path.stat().st_size for path in reader.files)
    for index, path in enumerate(reader.files):
        refuse_lfs_pointers(path)
        pieces = _share_of(wanted, path.stat().st_size, total_size)
        try:
            shards += _of_a_file(reader, index, pieces)
        except (OSError, UnicodeError, pyarrow.ArrowException) as error:
            raise damaged(path, error) from None
    return shards


def _share_of(pieces: int, size: int, total_size: int) -> int:
    return max(1, pieces * size // max(1, total_size))


def _shard(file: int, num_rows: int, read: Callable[..., Iterable[Record]], *arguments: Any) -> Shard:
    return Shard(file, lambda skipped: (num_rows, islice(read(*arguments), skipped, None)))


def _ranges(length: int, pieces: int, longest: float = math.inf) -> list[range]:
    """At least one, so that an empty row group keeps its place in the order."""
    step = int(min(longest, max(1, math.ceil(length / pieces))))
    return [range(start, min(start + step, length)) for start in range(0, max(1, length), step)]


def _of_an_iterable(rows: Any, name: Path, row_wise_functions: bool) -> list[Shard]:
    count = rows.num_shards if _can_be_sharded(rows, row_wise_functions) else 1

    def read(index: int) -> Iterator[Record]:
        return read_columnar(name, map(plain, rows.shard(count, index) if count > 1 else rows))

    return [_shard(0, 1, read, index) for index in range(count)]


def _can_be_sharded(rows: Any, row_wise_functions: bool) -> bool:
    """Whether its shards together are sure to hold its rows. Any function may remember the rows that it has seen."""
    if not isinstance(rows, datasets.IterableDataset) or rows._distributed:
        return False
    harmless = ["RebatchedArrowExamplesIterable", "FormattedExamplesIterable", "SelectColumnsIterable"]
    if row_wise_functions:
        harmless += ["MappedExamplesIterable", "FilteredExamplesIterable"]
    step: Any = rows._ex_iterable
    while type(step).__name__ in harmless and not getattr(step, "with_indices", False):
        step = step.ex_iterable
    return type(step).__name__ in ("ExamplesIterable", "ArrowExamplesIterable")


def _of_a_file(reader: Reader, index: int, pieces: int) -> list[Shard]:
    path = reader.files[index]
    if KINDS.get(suffix_of(path)) == "parquet":
        metadata = pyarrow.parquet.read_metadata(path)
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        return [
            _shard(index, len(rows), read_parquet, path, group, rows)
            for group, size in enumerate(sizes)
            for rows in _ranges(size, _share_of(pieces, size, metadata.num_rows))
        ]
    if parse := _parser_of_lines(path, reader):
        spans = _ranges(path.stat().st_size, pieces, longest=BYTES_PER_SHARD)
        return [Shard(index, partial(_open_lines, path, span, parse), counts_bytes=True) for span in spans]
    return _cut_in_memory(Shard(index, partial(_open_whole_file, reader, path)), pieces)


def _cut_in_memory(whole: Shard, pieces: int) -> list[Shard]:
    """Rows that can only be read from the first one on are cut in memory, if they fit."""
    if pieces == 1:
        return [whole]
    _, all_records = whole.open(0)
    records, is_all = _first_records(all_records, pieces * BYTES_PER_SHARD)
    if not is_all:
        return [whole]
    # Copies, because a task may change a row that the next pass needs again.
    parts = [records[rows.start : rows.stop] for rows in _ranges(len(records), pieces)]
    return [_shard(whole.file, len(part), map, deepcopy, part) for part in parts]


def _first_records(records: Iterator[Record], characters: int) -> tuple[list[Record], bool]:
    """And whether they are all."""
    first = []
    for record in records:
        first.append(record)
        characters -= len(str(record.row))
        if characters < 0:
            return first, False
    return first, True


def _open_whole_file(reader: Reader, path: Path, skipped: int) -> OpenShard:
    """The number of a large file's rows follows from the room that its first ones take."""
    records = reader.read(path)
    first, is_all = _first_records(records, BYTES_PER_SHARD)
    remaining = islice(chain(first, records), skipped, None)
    if is_all:
        return len(first), remaining
    sample = str([record.row for record in first]).encode()
    if path.suffix.lower() in PACKED:
        sample = zlib.compress(sample)
    return len(first) * path.stat().st_size / len(sample), remaining


def _parser_of_lines(path: Path, reader: Reader) -> Callable[[str], Any] | None:
    """For a large, uncompressed UTF-8 file that has one row on each line."""
    if path.stat().st_size <= BYTES_PER_SHARD or reader.encoding or path.suffix.lower() in PACKED:
        return None
    kind = reader.kind(path)
    if kind != "json" and (kind, reader.text_rows) != ("text", "line"):
        return None
    with path.open("rb") as file:
        first_line = file.readline(MAX_ROW_CHARACTERS)
    if not json.detect_encoding(first_line).startswith("utf-8") or not first_line.endswith(b"\n"):
        return None
    parse = as_row if kind == "json" else _as_text
    first_row = next(reader.read(path), Record(0, {})).row
    return parse if parse(first_line.decode("utf-8-sig", "replace")) == first_row else None


def _as_text(line: str) -> dict[str, str]:
    return {"text": line.rstrip()}


def _lines(path: Path, span: range) -> Iterator[tuple[int, str | BadRow]]:
    """Those that begin within the span of bytes, each with its offset."""
    with path.open("rb") as file:
        if span.start:
            file.seek(span.start - 1)
            file.readline(len(span) + 1)
        while (offset := file.tell()) < span.stop and (line := file.readline(4 * MAX_ROW_CHARACTERS)):
            try:
                text = line.decode("utf-8-sig")
            except UnicodeDecodeError:
                yield offset, BadRow("it is not UTF-8 text. Save the file as UTF-8.")
                continue
            if len(text) > MAX_ROW_CHARACTERS:
                yield offset, BadRow(OVER_THE_LIMIT)
            elif text.strip():
                yield offset, text


def _open_lines(path: Path, span: range, parse: Callable[[str], Any], skipped: int) -> OpenShard:
    lines = islice(_lines(path, span), skipped, None)
    records = (Record(offset, line if isinstance(line, BadRow) else parse(line)) for offset, line in lines)
    return sum(1 for _ in _lines(path, span)), records


def line_at(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        sizes = [min(BYTES_PER_SHARD, offset - start) for start in range(0, offset, BYTES_PER_SHARD)]
        return 1 + sum(file.read(size).count(b"\n") for size in sizes)


def fingerprint(reader: Reader) -> str:
    """Of the files' sizes and content: all of it in a small corpus, and evenly spread pieces in a large one."""
    if isinstance(reader, InMemoryReader) or reader.on_hub:
        return hashlib.sha256(reader.spec.encode()).hexdigest()
    sizes = [path.stat().st_size for path in reader.files]
    stride = BYTES_PER_SHARD * max(1, math.ceil(sum(sizes) / BYTES_HASHED))
    piece = min(BYTES_PER_SHARD, max(4096, BYTES_HASHED // len(sizes)))
    digest = hashlib.sha256()
    for path, size in zip(reader.files, sizes, strict=True):
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(piece))
    return digest.hexdigest()
