"""Encodes a data set once, into a memory-mapped `datasets` table that every process and later run shares."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from trainloop.data.encoding import SCHEMA, Encode, encode_in_chunks, stamp
from trainloop.data.findings import Statistics, why_unusable
from trainloop.data.io.readers import Reader
from trainloop.errors import TrainingError, UsageError

logger = logging.getLogger(__name__)

ENCODING_VERSION = 4  # raise it whenever the same input would be encoded differently; a resume then says so
TABLE, SUMMARY = "examples.arrow", "statistics.json"
SECONDS_WITHOUT_PROGRESS = 1800
BYTES_PER_BATCH = 2**23  # large, because opening the table touches every batch
ROWS_READ_DESPITE_FAULTS = 10_000


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir).expanduser() if cache_dir else Path(datasets.config.HF_DATASETS_CACHE) / "trainloop"


@cache
def code_version() -> str:
    """Of trainloop and of the libraries that tokenise."""
    digest = hashlib.sha256(repr([version(name) for name in ("transformers", "tokenizers", "jinja2")]).encode())
    package = Path(__file__).parent.parent
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def remembered(root: Path, question: Any, answer: Callable[[], Any]) -> Any:
    """`answer()`, a JSON value, unless an earlier run of this code has asked the same."""
    file = root / "models" / f"{_sha256(repr([code_version(), question]))[:32]}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_bytes())
        if stored["sha256"] == _sha256(json.dumps(stored["answer"])):
            return stored["answer"]
    found = answer()
    with suppress(OSError):  # it only saves time
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"answer": found, "sha256": _sha256(json.dumps(found))}))
    return found


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def encode_data_set(
    reader: Reader, encode: Encode, cache_key: dict[str, Any] | None, cache_dir: str | None, skip_bad_rows: bool
) -> tuple[datasets.Dataset, Statistics]:
    """`cache_key` must hold everything, besides the row, that `encode` depends on. Without one, nothing is kept."""
    root = cache_root(cache_dir)
    key = json.dumps([reader.key(), code_version(), cache_key, skip_bad_rows], sort_keys=True)
    folder = root / _sha256(key)[:32]
    try:
        if cache_key is None:
            root.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as scratch:  # a mapped file outlives its name
                return _build(reader, encode, Path(scratch), skip_bad_rows)
        cached = _open_if_current(folder, reader)  # without the lock first, so that all ranks verify it at once
        if not cached:
            root.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                cached = _open_if_current(folder, reader)
                if not cached:
                    return _build(reader, encode, folder, skip_bad_rows)
    except OSError as error:
        raise TrainingError(f"Cannot write the token cache in {root}: {error}. Choose another --cache-dir.") from None
    logger.info("%s: using cached tokens.", reader.spec)
    return cached


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Waits for as long as the process that has the lock goes on writing."""
    lock, written = FileLock(folder.with_suffix(".lock")), 0
    while not lock.is_locked:
        try:
            lock.acquire(timeout=SECONDS_WITHOUT_PROGRESS)
        except Timeout:
            written_before, written = written, sum(path.stat().st_size for path in folder.glob("*"))
            if written == written_before:
                raise TrainingError(
                    f"Another process is tokenising the same rows into {folder}, and has stopped making progress. "
                    "End it, or choose another --cache-dir."
                ) from None
    try:
        yield
    finally:
        lock.release()


def _build(reader: Reader, encode: Encode, folder: Path, skip_bad_rows: bool) -> tuple[datasets.Dataset, Statistics]:
    if (folder / SUMMARY).exists() and not _open(folder):
        logger.warning("%s: the cached tokens in %s are damaged, and are made afresh.", reader.spec, folder)
    logger.info("%s: tokenising.", reader.spec)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        statistics = _write(reader, encode, folder / TABLE, skip_bad_rows)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    # Written last: an entry without it is unfinished.
    summary = {"statistics": vars(statistics), "checksum": _checksum(folder, vars(statistics))}
    (folder / SUMMARY).write_text(json.dumps(summary))
    return datasets.Dataset.from_file(str(folder / TABLE)), statistics


def _open_if_current(folder: Path, reader: Reader) -> tuple[datasets.Dataset, Statistics] | None:
    """Which images the rows name is known only once they are encoded, so those cannot be part of the key."""
    cached = _open(folder)
    if cached is None or not cached[1].files_named:
        return cached
    is_unchanged = all(stamp(path) == earlier for path, earlier in cached[1].files_named.items())
    return cached if is_unchanged and cached[1].folders == _folders(reader) else None


def _folders(reader: Reader) -> list[str]:
    return [str(reader.folder_of(file)) for file in range(len(reader.files))]


def _open(folder: Path) -> tuple[datasets.Dataset, Statistics] | None:
    """It is verified before it is mapped: in a mapped file, damage gives wrong tokens or ends the process."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["checksum"] != _checksum(folder, summary["statistics"]):
            return None
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return datasets.Dataset.from_file(str(folder / TABLE)), Statistics(**summary["statistics"])


def _checksum(folder: Path, statistics: dict[str, Any]) -> str:
    with (folder / TABLE).open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)  # every start pays for it, so a fast one
    digest.update(json.dumps(statistics).encode())
    return digest.hexdigest()


def _write(reader: Reader, encode: Encode, target: Path, skip_bad_rows: bool) -> Statistics:
    statistics, digest = Statistics(), hashlib.sha256()
    waiting: list[pa.RecordBatch] = []
    rest = []
    with pa.ipc.new_stream(str(target), SCHEMA) as writer:
        for batch, counts in encode_in_chunks(reader, encode):
            statistics.add(counts)
            rows_read = statistics.rows + statistics.bad
            if statistics.bad and rows_read >= ROWS_READ_DESPITE_FAULTS and not skip_bad_rows:
                rest = [f"The rows after the first {rows_read:,} have not been read."]
                break
            digest.update(batch.column("hash").to_numpy().astype("<u8").tobytes())
            waiting.append(batch)
            if sum(batch.nbytes for batch in waiting) > BYTES_PER_BATCH:
                writer.write_batch(pa.concat_batches(waiting))
                waiting.clear()
        if waiting:
            writer.write_batch(pa.concat_batches(waiting))
    statistics.dropped.update(reader.where.dropped())
    statistics.not_filtered_by = sorted(reader.where.absent)
    if fault := why_unusable(reader, statistics, skip_bad_rows):
        # What the reader left out may be the cause, as a hidden column is.
        raise UsageError("\n".join([fault, *rest, *reader.describe_remarks()]))
    statistics.remarks = reader.remarks
    if statistics.files_named:
        statistics.folders = _folders(reader)
    statistics.fingerprint = digest.hexdigest()
    return statistics
