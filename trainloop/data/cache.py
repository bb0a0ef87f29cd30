"""Encodes a data set once, into a memory-mapped `datasets` table that every process and later run shares."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from filelock import FileLock

from trainloop.data.encoding import SCHEMA, Encode, Statistics, encode_in_chunks
from trainloop.data.io.readers import Reader
from trainloop.errors import TrainingError, UsageError, abridge

logger = logging.getLogger(__name__)

ENCODING_VERSION = 2  # raise it whenever the same input would be encoded differently
BYTES_PER_BATCH = 2**23  # large, because opening the table touches every batch
MAX_LISTED_ERRORS = 20


def encode_data_set(
    reader: Reader, encode: Encode, encoding_key: dict[str, Any], cache_dir: str | None, skip_bad_rows: bool
) -> tuple[datasets.Dataset, Statistics]:
    """`encoding_key` must hold everything, besides the row, that `encode` depends on."""
    root = Path(cache_dir).expanduser() if cache_dir else Path(datasets.config.HF_DATASETS_CACHE) / "trainloop"
    key = json.dumps([ENCODING_VERSION, reader.key(), encoding_key, skip_bad_rows], sort_keys=True)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if cached := _open(folder):
                logger.info("%s: using cached tokens.", reader.spec)
                return cached
            logger.info("%s: tokenising.", reader.spec)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                statistics = _write(reader, encode, folder / "examples.arrow", skip_bad_rows)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            # Written last: an entry without it is unfinished.
            (folder / "statistics.json").write_text(json.dumps(vars(statistics)))
            return datasets.Dataset.from_file(str(folder / "examples.arrow")), statistics
    except OSError as error:
        raise TrainingError(f"Cannot write the token cache in {root}: {error}. Choose another --cache-dir.") from None


def list_bad_rows(reader: Reader, statistics: Statistics) -> str:
    return "\n".join(f"{reader.files[file]}:{line}: {fault}" for file, line, fault in statistics.bad_rows)


def _open(folder: Path) -> tuple[datasets.Dataset, Statistics] | None:
    try:
        statistics = Statistics(**json.loads((folder / "statistics.json").read_text()))
        table = datasets.Dataset.from_file(str(folder / "examples.arrow"))
    except (OSError, ValueError, TypeError):
        return None
    return (table, statistics) if len(table) == statistics.rows else None


def _write(reader: Reader, encode: Encode, target: Path, skip_bad_rows: bool) -> Statistics:
    statistics, digest = Statistics(), hashlib.sha256()
    waiting: list[pa.RecordBatch] = []
    with pa.ipc.new_stream(str(target), SCHEMA) as writer:
        for batch, counts in encode_in_chunks(reader, encode):
            statistics.add(counts)
            del statistics.bad_rows[MAX_LISTED_ERRORS:]
            if statistics.bad >= MAX_LISTED_ERRORS and not skip_bad_rows:
                break
            digest.update(batch.column("hash").to_numpy().astype("<u8").tobytes())
            waiting.append(batch)
            if sum(batch.nbytes for batch in waiting) > BYTES_PER_BATCH:
                writer.write_batch(pa.concat_batches(waiting))
                waiting.clear()
        if waiting:
            writer.write_batch(pa.concat_batches(waiting))
    if statistics.bad and not (skip_bad_rows and statistics.rows):
        listing = list_bad_rows(reader, statistics)
        if not statistics.rows and len({fault for *_, fault in statistics.bad_rows}) == 1:
            raise UsageError(listing.partition("\n")[0])  # the file as a whole is wrong
        raise UsageError(f"{listing}\nCorrect such rows, or add --skip-bad-rows to leave them out.")
    if not statistics.rows:
        dropped = abridge(f"{count} dropped because {reason}" for reason, count in statistics.dropped.items())
        raise UsageError(f"{reader.spec} has no usable rows: {dropped or 'it is empty'}.")
    statistics.remarks = reader.remarks
    statistics.fingerprint = digest.hexdigest()
    return statistics
