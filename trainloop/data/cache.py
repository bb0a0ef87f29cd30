"""Encodes a file once, into a memory-mapped `datasets` table that every process and later run shares."""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from filelock import FileLock

from trainloop.data.example import Example
from trainloop.data.readers import Row, read_rows
from trainloop.errors import BadRow, DropRow, TrainingError, UsageError, abridge

logger = logging.getLogger(__name__)

CACHE_VERSION = 1  # raise it whenever the same input would be encoded differently
ROWS_PER_BATCH = 1000
MAX_LISTED_ERRORS = 10
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "scored": pa.list_(pa.list_(pa.bool_())),
        "extra": pa.string(),
        "units": pa.int32(),
        "tokens": pa.int32(),
        "line": pa.int64(),
    }
)


@dataclass
class Statistics:
    rows: int = 0
    cut: int = 0
    longest: int = 0  # tokens in the longest sequence
    largest_id: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)  # by reason
    formats: dict[str, int] = field(default_factory=Counter)
    fingerprint: str = ""  # of the encoded rows, so it ignores how and where the file was saved


def encode_file(
    path: Path, encode: Callable[[Row], Example], encoding_key: dict[str, Any], cache_dir: str | None
) -> tuple[datasets.Dataset, Statistics]:
    """`encoding_key` must hold everything, besides the row, that `encode` depends on."""
    root = Path(cache_dir).expanduser() if cache_dir else Path(datasets.config.HF_DATASETS_CACHE) / "trainloop"
    try:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    key = hashlib.sha256(json.dumps([CACHE_VERSION, content, encoding_key], sort_keys=True).encode()).hexdigest()
    folder = root / key[:32]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if cached := _open(folder):
                logger.info("%s: using cached tokens.", path)
                return cached
            logger.info("%s: tokenising.", path)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                statistics = _write(path, encode, folder / "examples.arrow")
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            # Written last: an entry without it is unfinished.
            (folder / "statistics.json").write_text(json.dumps(vars(statistics)))
            return datasets.Dataset.from_file(str(folder / "examples.arrow")), statistics
    except OSError as error:
        raise TrainingError(f"Cannot write the token cache in {root}: {error}. Choose another --cache-dir.") from None


def _open(folder: Path) -> tuple[datasets.Dataset, Statistics] | None:
    try:
        statistics = Statistics(**json.loads((folder / "statistics.json").read_text()))
        table = datasets.Dataset.from_file(str(folder / "examples.arrow"))
    except (OSError, ValueError):
        return None
    return (table, statistics) if len(table) == statistics.rows else None


def _write(path: Path, encode: Callable[[Row], Example], target: Path) -> Statistics:
    statistics, digest = Statistics(), hashlib.sha256()
    errors: list[str] = []
    records: list[dict[str, Any]] = []
    with pa.ipc.new_stream(str(target), SCHEMA) as writer:
        for line, row in read_rows(path):
            try:
                if isinstance(row, BadRow):
                    raise row
                example = encode(row)
            except BadRow as error:
                errors.append(f"{path}:{line}: {error}")
                if len(errors) == MAX_LISTED_ERRORS:
                    break
                continue
            except DropRow as reason:
                statistics.dropped[str(reason)] += 1
                continue
            statistics.rows += 1
            statistics.cut += example.cut
            statistics.longest = max(statistics.longest, *map(len, example.sequences))
            statistics.largest_id = max(statistics.largest_id, *(max(s.ids) for s in example.sequences))
            statistics.formats[example.extra.pop("format", "")] += 1
            record = {
                "ids": [sequence.ids for sequence in example.sequences],
                "scored": [sequence.scored for sequence in example.sequences],
                "extra": json.dumps(example.extra),
                "units": example.units,
            }
            digest.update(json.dumps(record).encode())
            records.append(record | {"tokens": example.tokens, "line": line})
            if len(records) == ROWS_PER_BATCH:
                writer.write_batch(pa.RecordBatch.from_pylist(records, SCHEMA))
                records.clear()
        writer.write_batch(pa.RecordBatch.from_pylist(records, SCHEMA))
    if errors:
        raise UsageError("\n".join(errors))
    if not statistics.rows:
        dropped = abridge(f"{count} dropped because {reason}" for reason, count in statistics.dropped.items())
        raise UsageError(f"{path} has no usable rows: {dropped or 'the file is empty'}.")
    statistics.fingerprint = digest.hexdigest()
    return statistics
