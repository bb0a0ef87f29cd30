"""The training and test rows of a run."""

import json
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from trainloop.config.config import Config
from trainloop.config.files import split_name
from trainloop.data.cache import encode_data_set, list_bad_rows
from trainloop.data.columns import WatchedRow
from trainloop.data.encoding import Encode, Statistics
from trainloop.data.example import Example, ImageRef, Tokens
from trainloop.data.findings import Findings, collect_findings
from trainloop.data.io.in_memory import InMemoryReader
from trainloop.data.io.readers import Reader
from trainloop.errors import BadRow, UsageError

logger = logging.getLogger(__name__)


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

    @property
    def files(self) -> list[Path]:
        return self.reader.files

    def column(self, name: str) -> np.ndarray:
        return self.table.data.column(name).to_numpy()[self.positions]

    def fetch(self, row: int) -> Example:
        record = self.table[int(self.positions[row])]
        sequences = [Tokens(*pair) for pair in zip(record["ids"], record["scored"], strict=True)]
        if record["images"]:
            for sequence, images in zip(sequences, json.loads(record["images"]), strict=True):
                sequence.images = tuple(ImageRef(*image) for image in images)
        source = f"{self.files[record['file']]}:{record['line']}"
        extra = json.loads(record["extra"]) | self.corrections.get(int(self.positions[row]), {})
        return Example(sequences, record["units"], extra, source=source, row=record["row"])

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
                yield number, f"{self.files[file]}:{line}", WatchedRow(row, empty_columns, self.reader.folder_of(file))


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
    train: Examples
    tests: dict[str, Examples]  # by name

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

    def leaked(self, part: Part) -> list[int]:
        """The rows of a test set that also occur in training."""
        return np.flatnonzero(np.isin(part.column("hash"), self.train.column("hash"))).tolist()

    def fingerprints(self) -> dict[str, list[str]]:
        fingerprints = [part.statistics.fingerprint for part in self.parts]
        return {
            "training_data": fingerprints[: len(self.train.parts)],
            "test_data": fingerprints[len(self.train.parts) :],
        }


def load_part(
    spec: str, split: str, config: Config, encode: Encode, key: dict[str, Any], columns: Collection[str]
) -> Part:
    settings = config.data
    name, location = split_name(spec)
    given_rows = config.objects.behind(spec)
    if given_rows is None:
        reader = Reader(location, columns, settings.text_rows, split, settings.sheet, settings.encoding)
    else:
        location = name
        reader = InMemoryReader(name, given_rows, columns)
    table, statistics = encode_data_set(reader, encode, key, settings.cache_dir, settings.skip_bad_rows)
    findings = collect_findings(reader.listing, statistics)
    part = Part(name, reader, table, statistics, np.arange(len(table), dtype=np.int32), findings)
    formats = statistics.describe_formats() or config.model.task
    logger.info("%s: %d rows (%s), %d tokens.", location, len(table), formats, part.column("tokens").sum())
    for fact in findings.facts:
        logger.info("%s: %s.", location, fact)
    for warning in findings.warnings:
        logger.warning("%s: %s.", location, warning)
    if statistics.bad:
        logger.warning("%s: %d bad rows are skipped:\n%s", location, statistics.bad, list_bad_rows(reader, statistics))
    return part


def load_data(
    config: Config,
    encode: Encode,
    key: dict[str, Any],
    columns: Collection[str],
    split_seed: int,
    strata: Callable[[Part], np.ndarray | None] = lambda part: None,
) -> Data:
    train = [load_part(spec, "train", config, encode, key, columns) for spec in config.data.train_path]
    tests = [load_part(spec, "test", config, encode, key, columns) for spec in config.data.test_path or []]
    if config.data.test_size:
        tests = [_hold_out(part, config.data.test_size, split_seed, strata(part)) for part in train]
    for part, ratio in zip(train, config.data.train_ratios or [], strict=False):
        _keep_share(part, ratio, config.optim.seed)
    if not tests:
        logger.info("Nothing is evaluated: there is neither --test-path nor --test-size. All rows train.")
    data = Data(Examples(train), name_test_sets(tests))
    for name, examples in data.tests.items():
        if leaked := data.leaked(examples.parts[0]):
            logger.warning(
                "%d of the %d test rows of %s also occur in training, so its loss will look too good. The first is %s.",
                len(leaked),
                len(examples),
                name,
                examples.fetch(leaked[:1])[0].source,
            )
    return data


def name_test_sets(parts: list[Part]) -> dict[str, Examples]:
    names = [part.name for part in parts]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"Two test sets are called {repeated[0]}. Name them, as in: first=a/test.csv second=b/test.csv"
        )
    return {part.name: Examples([part]) for part in parts}


def _hold_out(part: Part, share: float, seed: int, strata: np.ndarray | None) -> Part:
    """Takes rows out of `part`, and returns them. The pieces of a row stay together, unless it is the only one."""
    row_of_example = np.cumsum(part.column("piece") == 0) - 1
    if row_of_example[-1] == 0:
        row_of_example = np.arange(len(part.positions))
    rows = int(row_of_example[-1]) + 1
    if rows < 2:
        raise UsageError(f"{part.files[0]} has one row, which --test-size cannot split. Add rows or a --test-path.")
    count = min(max(round(share * rows), 1), rows - 1)
    shuffled = np.random.RandomState(seed).permutation(rows)
    chosen = shuffled[:count] if strata is None else shuffled[_in_proportion(strata[shuffled], count)]
    if not len(chosen):
        raise UsageError(f"Each row of {part.files[0]} is the only one of its class, so none can be held out.")
    is_held_out = np.isin(row_of_example, chosen)
    part.positions = np.flatnonzero(~is_held_out)
    return replace(part, positions=np.flatnonzero(is_held_out))


def _in_proportion(strata: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` places, by which each stratum keeps its share as nearly as it can. None gives up its last row."""
    _, kinds, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    earlier = np.empty(len(strata), dtype=np.int64)  # rows of the same stratum
    earlier[np.argsort(kinds, kind="stable")] = np.arange(len(strata)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = np.flatnonzero(earlier < sizes[kinds] - 1)
    share_used = (earlier[spare] + 0.5) / sizes[kinds[spare]]
    return spare[np.argsort(share_used, kind="stable")[:count]]


def _keep_share(part: Part, ratio: float, seed: int) -> None:
    rows = len(part.positions)
    count = math.floor(round(ratio * rows, 6))  # 0.29 * 100 is just below 29
    if count == 0:
        raise UsageError(f"--train-ratios {ratio} keeps none of the {rows} training rows of {part.name}. Raise it.")
    part.positions = np.sort(np.random.RandomState(seed).permutation(part.positions)[:count])
    logger.info("%s: --train-ratios keeps %d of %d training rows.", part.name, count, rows)
