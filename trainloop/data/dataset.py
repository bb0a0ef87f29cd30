"""The training and test rows of a run."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xxhash

from trainloop.config.config import Config
from trainloop.config.files import split_name
from trainloop.config.groups import DataSettings
from trainloop.data.cache import encode_data_set
from trainloop.data.encoding import Encode
from trainloop.data.example import Example, ImageRef, Tokens
from trainloop.data.findings import Findings, Statistics, collect_findings, list_bad_rows
from trainloop.data.inputs import add_group, take_out_template
from trainloop.data.io.readers import InMemoryReader, Reader
from trainloop.data.rows import Row, WatchedRow
from trainloop.data.where import RowFilter
from trainloop.errors import BadRow, UsageError

logger = logging.getLogger(__name__)


def example_of(record: dict[str, Any], source: str) -> Example:
    sequences = [Tokens(*pair) for pair in zip(record["ids"], record["scored"], strict=True)]
    if record["images"]:
        for sequence, images in zip(sequences, json.loads(record["images"]), strict=True):
            sequence.images = tuple(ImageRef(*image) for image in images)
    return Example(sequences, record["units"], json.loads(record["extra"]), source=source, row=record["row"])


@dataclass(frozen=True)
class Encoder:
    """How a task turns rows into examples."""

    encode: Encode
    cache_key: dict[str, Any] | None  # all that `encode` depends on besides the row; None if that is not known
    columns: Collection[str]


@dataclass
class Part:
    """Some or all rows of one encoded data set."""

    name: str
    reader: Reader
    table: datasets.Dataset
    statistics: Statistics
    positions: np.ndarray  # in the table
    findings: Findings
    corrections: dict[int, dict[str, Any]] = field(default_factory=dict)  # to `extra`, by position in the table
    is_a_sample: bool = False  # of a stream
    # Of a test set:
    is_held_out: bool = False
    seen_left_out: int = 0  # rows that also occur in training
    seen_scored: int = 0
    seen_turns: dict[int, set[int]] = field(default_factory=dict)  # by row; its last scored answer is -1

    @property
    def files(self) -> list[Path]:
        return self.reader.files

    def column(self, name: str) -> np.ndarray:
        return self.table.data.column(name).to_numpy()[self.positions]

    def hashes(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """All in a column of lists, and for each the number of its example."""
        lists = self.table.data.column(name).take(self.positions).combine_chunks()
        return lists.flatten().to_numpy(), lists.value_parent_indices().to_numpy()

    def whole_inputs(self) -> np.ndarray:
        """For each example, the hash of all that precedes its last answer."""
        inputs, owners = self.hashes("inputs")
        return inputs[np.diff(owners, append=-1) != 0]

    def count_rows(self) -> int:
        """A row may have several examples."""
        return len(np.unique(self.column("row")))

    def fetch(self, row: int) -> Example:
        record = self.table[int(self.positions[row])]
        example = example_of(record, self.reader.source(record["file"], record["line"]))
        example.extra |= self.corrections.get(int(self.positions[row]), {})
        return example

    def extras(self) -> Iterator[dict[str, Any]]:
        """Each row's `extra`, without reading its tokens."""
        column = self.table.data.column("extra")
        for position in self.positions.tolist():
            yield json.loads(column[position].as_py()) | self.corrections.get(position, {})

    def correct_extra(self, row: int, **values: Any) -> None:
        """For what a task can settle only once it has seen all rows. The cached table stays as it is."""
        self.corrections.setdefault(int(self.positions[row]), {}).update(values)

    def read_again(self, count: int | None = None) -> Iterator[tuple[int, str, WatchedRow]]:
        """The rows behind its first `count` examples as the reader gave them, each with its number, file and line."""
        wanted = set(self.column("row")[:count].tolist())
        for number, (file, (line, row, empty_columns)) in enumerate(islice(self.reader, max(wanted) + 1)):
            if number in wanted and not isinstance(row, BadRow):
                watched = WatchedRow(row, empty_columns, self.reader.folder_of(file))
                yield number, self.reader.source(file, line), watched


class DerivedPart(Part):
    """Rows that `make` builds, always alike, from those of another part. Only their sizes are kept."""

    def __init__(self, origin: Part, rows: int, make: Callable[[int], Example]) -> None:
        sizes = np.array([(e.tokens, e.units, max(map(len, e.sequences))) for e in map(make, range(rows))])
        statistics = replace(origin.statistics, longest=int(sizes[:, 2].max()))
        positions = np.resize(origin.positions, rows)
        super().__init__(origin.name, origin.reader, origin.table, statistics, positions, origin.findings)
        self.make = make
        hashes = super().column("hash") + (np.arange(rows) // len(origin.positions)).astype(np.uint64)
        self._columns = {"tokens": sizes[:, 0], "units": sizes[:, 1], "hash": hashes}

    def column(self, name: str) -> np.ndarray:
        return self._columns[name]

    def fetch(self, row: int) -> Example:
        return self.make(int(row))


class Examples:
    """The rows of its parts, end to end. They stay on disk; only a few numbers per row are held in memory."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.sizes = [len(part.positions) for part in parts]
        self.tokens, self.units = self.column("tokens"), self.column("units")
        self.has_no_gradient = np.zeros(len(self.tokens), dtype=bool)  # such rows count in the mean, but are not run
        self._starts = np.cumsum([0, *self.sizes])

    def __len__(self) -> int:
        return len(self.tokens)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.column(name) for part in self.parts])

    def fetch(self, rows: Iterable[int]) -> list[Example]:
        examples = []
        for row in rows:
            part = int(self._starts.searchsorted(row, "right")) - 1
            examples.append(self.parts[part].fetch(row - self._starts[part]))
        return examples

    def shortest(self) -> Example:
        return self.fetch([int(self.tokens.argmin())])[0]


@dataclass
class Data:
    train: Examples  # or, beside `Streams`, the sample of them that the checks and the memory plan look at
    tests: dict[str, Examples]  # by name
    held_out: list[Part] = field(default_factory=list, kw_only=True)  # by --test-size, even if others are scored

    @property
    def parts(self) -> list[Part]:
        return [part for examples in (self.train, *self.tests.values()) for part in examples.parts]

    @property
    def longest(self) -> int:
        return max(part.statistics.longest for part in self.parts)

    @property
    def largest_id(self) -> int:
        return max(part.statistics.largest_id for part in self.parts)

    @property
    def has_images(self) -> bool:
        return any(part.statistics.images for part in self.parts)

    def identity(self) -> dict[str, str]:
        """The split also depends on what earlier stages have trained on, which no setting shows."""
        positions = b"".join(np.sort(part.positions).tobytes() for part in self.held_out)
        return {"held_out_rows": xxhash.xxh3_64_hexdigest(positions)} if self.held_out else {}

    def fingerprints(self) -> dict[str, list[str]]:
        fingerprints = [part.statistics.fingerprint for part in self.parts]
        return {
            "training_data": fingerprints[: len(self.train.parts)],
            "test_data": fingerprints[len(self.train.parts) :],
        }


def open_reader(spec: str, split: str, config: Config, columns: Collection[str]) -> tuple[str, Reader]:
    """With the data set's name."""
    settings, (name, location) = config.data, split_name(spec)
    if (given_rows := config.objects.behind(spec)) is not None:
        reader: Reader = InMemoryReader(name, given_rows, columns)
    else:
        reader = Reader(location, columns, settings.text_rows, sheet=settings.sheet, encoding=settings.encoding)
    reader.split, reader.where = split, RowFilter(settings.where or [])
    if split == "train":
        tests = [open_reader(test_spec, "test", config, columns)[1] for test_spec in settings.test_path or []]
        reader.test_files = [file for test in tests for file in test.files]
    return name, reader


def with_identity(encode: Encode, settings: DataSettings) -> Encode:
    """Adds what the settings say about which rows are the same."""

    def encode_row(row: Row) -> Example | list[Example]:
        encoded = encode(row)
        for first in encoded[:1] if isinstance(encoded, list) else [encoded]:
            if settings.prompt_template:
                take_out_template(first, row, settings)
            first.system_prompt = settings.system_prompt
            if settings.group_by:
                add_group(first, row, settings.group_by)
        return encoded

    return encode_row


def log_findings(location: str, findings: Findings) -> None:
    for fact in findings.facts:
        logger.info("%s: %s.", location, fact)
    for warning in findings.warnings:
        logger.warning("%s: %s.", location, warning)


def load_part(spec: str, split: str, config: Config, encoder: Encoder) -> Part:
    settings = config.data
    name, reader = open_reader(spec, split, config, encoder.columns)
    location, encode_row = reader.spec, with_identity(encoder.encode, settings)
    table, statistics = encode_data_set(
        reader, encode_row, encoder.cache_key, settings.cache_dir, settings.skip_bad_rows
    )
    findings = collect_findings(reader, statistics)
    part = Part(name, reader, table, statistics, np.arange(len(table), dtype=np.int32), findings)
    formats = statistics.describe_formats() or config.model.task
    logger.info("%s: %d rows (%s), %d tokens.", location, len(table), formats, part.column("tokens").sum())
    log_findings(location, findings)
    if statistics.bad:
        logger.warning("%s: %d bad rows are skipped:\n%s", location, statistics.bad, list_bad_rows(reader, statistics))
    return part


def name_test_sets(parts: list[Part]) -> dict[str, Examples]:
    names = [part.name for part in parts]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"Two test sets are called {repeated[0]}. Name them, as in: first=a/test.csv second=b/test.csv"
        )
    return {part.name: Examples([part]) for part in parts}
