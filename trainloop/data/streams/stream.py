"""One data set as an endless, shuffled stream of rows, whose order depends only on the seed."""

import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainloop.data.io.columnar import count_characters
from trainloop.data.io.files import Record, damaged
from trainloop.data.io.readers import Reader
from trainloop.data.streams.shards import Shard, find_shards, line_at
from trainloop.errors import UsageError, describe

logger = logging.getLogger(__name__)

CHARACTERS_PER_BUFFER = 2**26


@dataclass(frozen=True)
class Place:
    """Where the buffer was filled from, and how far it has been used. A resume fills it again from there."""

    passes: int = 0  # finished
    shard: int = 0  # in this pass's order
    rows_before: int = 0  # of that shard
    taken: int = 0
    checksum: int | None = None  # of the buffer


class StreamRow(NamedTuple):
    shard: Shard
    record: Record


class Stream:
    """Each pass takes the shards in another order. The buffer is filled, shuffled and used up, again and again."""

    place: Place

    def __init__(self, reader: Reader, key: list[int], buffer_rows: int) -> None:
        self.reader, self.key, self.buffer_rows = reader, key, buffer_rows
        self.shards = find_shards(reader)
        self.go_to(Place())

    def go_to(self, place: Place) -> bool:
        """Whether the rows there are still the same."""
        self._next = place
        self._rows = self._read_from(place)
        self._fill()
        is_same = place.checksum in (None, self.place.checksum)
        self.place = replace(self.place, taken=min(place.taken, len(self._buffer)))
        return is_same

    def take(self) -> StreamRow:
        if self.place.taken == len(self._buffer):
            passes = self.place.passes
            self._fill()
            if self.place.passes > passes == 0:
                logger.warning("%s has been read to its end, so its rows repeat from here on.", self.reader.spec)
        self.place = replace(self.place, taken=self.place.taken + 1)
        return self._buffer[self.place.taken - 1]

    def first_rows(self, count: int) -> list[StreamRow]:
        """Of the present buffer, without taking them."""
        return self._buffer[:count]

    def source(self, row: StreamRow, with_line: bool = False) -> str:
        """Finding the line of an offset takes reading the file up to there."""
        path, place = self.reader.files[row.shard.file], row.record.line
        if not row.shard.counts_bytes:
            return f"{path}:{place}"
        return f"{path}:{line_at(path, place)}" if with_line else f"{path}, byte {place}"

    def _fill(self) -> None:
        """A buffer ends with its pass, so that no row repeats before all have been seen."""
        start, rows = self._next, self._read_buffer()
        if not rows:
            start = self._next = Place(start.passes + 1)
            self._rows = self._read_from(start)
            rows = self._read_buffer()
        if not rows:
            raise UsageError(f"{self.reader.spec} has no rows, or gives them only once. A stream must be repeatable.")
        order = np.random.RandomState([*self.key, start.passes, start.shard, start.rows_before, 1]).permutation(
            len(rows)
        )
        self._buffer = [rows[index] for index in order]
        checksum = zlib.crc32(ascii([row.record.row for row in rows[:: math.ceil(len(rows) / 100)]]).encode())
        self.place = replace(start, taken=0, checksum=checksum)

    def _read_buffer(self) -> list[StreamRow]:
        rows, characters = [], 0
        for shard, count, row in self._rows:
            rows.append(row)
            characters += count_characters(row.record.row)
            if len(rows) == self.buffer_rows or characters > CHARACTERS_PER_BUFFER:
                self._next = Place(self._next.passes, shard, count)
                return rows
        self._next = Place(self._next.passes, len(self.shards))
        return rows

    def _read_from(self, start: Place) -> Iterator[tuple[int, int, StreamRow]]:
        """To the end of the pass. Each row comes with its shard's place in the order, and its own number there."""
        order = np.random.RandomState([*self.key, start.passes]).permutation(len(self.shards))
        for index in range(start.shard, len(order)):
            shard, skipped = self.shards[order[index]], start.rows_before if index == start.shard else 0
            try:
                for count, record in enumerate(islice(shard.read(), skipped, None), skipped + 1):
                    yield index, count, StreamRow(shard, self.reader.with_plain_names(record))
            except (OSError, UnicodeError, pa.ArrowException) as error:
                path = self.reader.files[shard.file]
                if path.is_file():
                    raise damaged(path, error) from None
                raise UsageError(f"Reading {self.reader.spec} fails with {describe(error)}. Try --resume.") from error
