"""The training and test rows of a run."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from trainloop.config import Config
from trainloop.data.cache import Statistics, encode_file
from trainloop.data.example import Example, Tokens
from trainloop.data.readers import Row, find_file
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass
class Examples:
    """Encoded rows on disk. Only a few numbers per row are held in memory."""

    path: Path
    table: datasets.Dataset
    statistics: Statistics
    positions: np.ndarray  # in the table
    tokens: np.ndarray
    units: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, rows: np.ndarray) -> "Examples":
        return replace(self, positions=self.positions[rows], tokens=self.tokens[rows], units=self.units[rows])

    def fetch(self, rows: Sequence[int]) -> list[Example]:
        examples = []
        for row in rows:
            record = self.table[int(self.positions[row])]
            sequences = [Tokens(*pair) for pair in zip(record["ids"], record["scored"], strict=True)]
            extra = json.loads(record["extra"])
            examples.append(Example(sequences, record["units"], extra, source=f"{self.path}:{record['line']}"))
        return examples

    def shortest(self) -> Example:
        return self.fetch([int(self.tokens.argmin())])[0]


@dataclass
class Data:
    train: Examples
    test: Examples | None

    @property
    def longest(self) -> int:
        return max(examples.statistics.longest for examples in (self.train, self.test) if examples)

    @property
    def largest_id(self) -> int:
        return max(examples.statistics.largest_id for examples in (self.train, self.test) if examples)

    def fingerprints(self) -> dict[str, str | None]:
        return {
            "training data": self.train.statistics.fingerprint,
            "test data": self.test.statistics.fingerprint if self.test else None,
        }


def load_data(config: Config, encode: Callable[[Row], Example], encoding_key: dict[str, Any]) -> Data:
    def load(name: str) -> Examples:
        path = find_file(name)
        table, statistics = encode_file(path, encode, encoding_key, config.cache_dir)
        tokens, units = (table.data.column(column).to_numpy() for column in ("tokens", "units"))
        logger.info("%s: %d rows (%s), %d tokens.", path, len(table), ", ".join(statistics.formats), tokens.sum())
        if statistics.cut:
            logger.warning("%s: %d rows were cut to fit. Raise --ctx-len to keep them whole.", path, statistics.cut)
        for reason, count in statistics.dropped.items():
            logger.warning("%s: %d dropped because %s.", path, count, reason)
        return Examples(path, table, statistics, np.arange(len(table)), tokens, units)

    train = load(config.train_path)
    if config.test_path:
        return Data(train, load(config.test_path))
    if config.test_size:
        if len(train) < 2:
            raise UsageError(f"{train.path} has one row, which --test-size cannot split. Add rows or a --test-path.")
        held_out = min(max(round(config.test_size * len(train)), 1), len(train) - 1)
        order = np.random.RandomState(config.seed).permutation(len(train))
        return Data(train.select(np.sort(order[held_out:])), train.select(np.sort(order[:held_out])))
    logger.info("Nothing is evaluated: there is neither --test-path nor --test-size. All rows train.")
    return Data(train, None)
