"""One data set as an endless, shuffled stream of rows, whose order depends only on the seed."""

import heapq
import logging
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from trainloop.config.groups import DataSettings
from trainloop.data.io.files import damaged
from trainloop.data.io.readers import Reader
from trainloop.data.rows import Record, count_characters
from trainloop.data.streams.shards import Shard, find_shards, line_at
from trainloop.errors import UsageError, abridge, describe

logger = logging.getLogger(__name__)

CHARACTERS_PER_BUFFER = 2**26


@dataclass(frozen=True)
class Place:
    """Where the buffer was filled from, and how far it has been used. A resume fills it again from there."""

    passes: int = 0  # finished
    group: int = 0  # of shards, in this pass's order
    rows_before: list[int] = field(default_factory=list)  # of each shard in that group
    taken: int = 0
    checksum: int | None = None  # of the buffer


class StreamRow(NamedTuple):
    shard: Shard
    record: Record


class Stream:
    """Each pass deals the shards into groups. Those of a group are read side by side, to fill a shuffled buffer."""

    place: Place

    def __init__(
        self,
        reader: Reader,
        key: list[int],
        buffer_rows: int,
        open_shards: int = DataSettings.open_shards,
        row_wise_functions: bool = False,
    ) -> None:
        self.reader, self.key, self.buffer_rows = reader, key, buffer_rows
        self.shards = find_shards(reader, open_shards, row_wise_functions)
        self.num_groups = max(1, math.ceil(len(self.shards) / open_shards))
        reader.where.start(row.record for *_, row in islice(self._read_from(Place()), buffer_rows))
        if absent := reader.where.absent:  # a later row may have it, so the stream cannot just stay whole
            raise UsageError(
                f"--where names the column {min(absent)!r}, which none of the first rows of {reader.spec} has. "
                "Correct the name, or give that stream's rows the column."
            )
        self.go_to(Place())
        if len(self.shards) == 1 and self._next.group == 0:
            logger.warning(
                "%s is one shard, so only the %d rows of a buffer are mixed. If it is sorted, shuffle it first, "
                "or see docs/streaming.md for what can be cut into shards.",
                *(reader.spec, len(self._buffer)),
            )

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
            return self.reader.source(row.shard.file, place)
        return f"{path}:{line_at(path, place)}" if with_line else f"{path}, byte {place}"

    def _fill(self) -> None:
        """A buffer ends with its pass, so that no row repeats before all have been seen."""
        start, rows = self._next, self._read_buffer()
        if not rows:
            start = self._next = Place(start.passes + 1)
            self._rows = self._read_from(start)
            rows = self._read_buffer()
        if not rows and (reasons := self.reader.where.dropped()):
            raise UsageError(f"{self.reader.spec} has no usable rows: {abridge(reasons)}.")
        if not rows:
            raise UsageError(f"{self.reader.spec} has no rows, or gives them only once. A stream must be repeatable.")
        seed = [*self.key, start.passes, start.group, sum(start.rows_before), 1]
        order = np.random.RandomState(seed).permutation(len(rows))
        self._buffer = [rows[index] for index in order]
        checksum = zlib.crc32(ascii([row.record.row for row in rows[:: math.ceil(len(rows) / 100)]]).encode())
        self.place = replace(start, taken=0, checksum=checksum)

    def _read_buffer(self) -> list[StreamRow]:
        rows, characters = [], 0
        for group, counts, row in self._rows:
            record = self.reader.where.apply(row.record)
            if record is None:
                continue
            rows.append(StreamRow(row.shard, record))
            characters += count_characters(row.record.row)
            if len(rows) == self.buffer_rows or characters > CHARACTERS_PER_BUFFER:
                self._next = Place(self._next.passes, group, counts.copy())
                return rows
        self._next = Place(self._next.passes, self.num_groups)
        return rows

    def _read_from(self, start: Place) -> Iterator[tuple[int, list[int], StreamRow]]:
        """To the end of the pass. Each row comes with its group, and the rows read so far of each shard in that."""
        groups = self._deal_shards(start.passes)
        for group in range(start.group, self.num_groups):
            shards = [self.shards[index] for index in groups[group] if index < len(self.shards)]
            skipped = dict(enumerate(start.rows_before)) if group == start.group else {}
            counts = [skipped.get(slot, 0) for slot in range(len(shards))]
            readers = [self._read_shard(shard, slot, counts[slot]) for slot, shard in enumerate(shards)]
            # The shard that is least far along goes next, so that long and short ones end together.
            for _, slot, record in heapq.merge(*readers):
                counts[slot] += 1
                yield group, counts, StreamRow(shards[slot], self.reader.with_plain_names(record))

    def _deal_shards(self, passes: int) -> np.ndarray:
        """Each block of neighbouring shards gives one to every group, so that a group spans a sorted data set."""
        random = np.random.RandomState([*self.key, passes])
        starts = range(0, max(1, len(self.shards)), self.num_groups)
        return np.transpose([start + random.permutation(self.num_groups) for start in starts])

    def _read_shard(self, shard: Shard, slot: int, skipped: int) -> Iterator[tuple[float, int, Record]]:
        """Each row comes with the share of the shard that lies before its middle."""
        try:
            num_rows, records = shard.open(skipped)
            for number, record in enumerate(records, skipped):
                yield (number + 0.5) / max(1, num_rows), slot, record
        except (OSError, UnicodeError, pa.ArrowException) as error:
            path = self.reader.files[shard.file]
            if path.is_file():
                raise damaged(path, error) from None
            raise UsageError(f"Reading {self.reader.spec} fails with {describe(error)}. Try --resume.") from error
