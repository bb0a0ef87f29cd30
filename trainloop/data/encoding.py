"""Turns a stream of rows into batches of examples, on all cores, holding only a few chunks at a time."""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainloop.data.example import Example, UnusedKey, images_of, sequences_of
from trainloop.data.findings import Statistics
from trainloop.data.inputs import hash_inputs
from trainloop.data.io.readers import Reader
from trainloop.data.rows import Record, Row, WatchedRow, count_characters
from trainloop.errors import BadRow, DropRow, TrainingError
from trainloop.processes import end_with_parent

logger = logging.getLogger(__name__)

Encode = Callable[[Row], Example | list[Example]]
Chunk = list[tuple[int, int, Path, Record]]  # each row with its number, and the index and the folder of its file

ROWS_PER_CHUNK, CHARACTERS_PER_CHUNK = 500, 2**20
CHUNKS_WORTH_NO_POOL = 4
MAX_WORKERS = 16  # one process reads the file, and cannot feed more
SECONDS_BETWEEN_LINES = 5
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "scored": pa.list_(pa.list_(pa.bool_())),
        "extra": pa.string(),
        "images": pa.string(),  # for each sequence, the files and places of its images, as JSON
        "units": pa.int32(),
        "tokens": pa.int32(),
        "hash": pa.uint64(),  # of the first five, less the files' names; equal for rows that train alike
        "inputs": pa.list_(pa.uint64()),  # hashes of what the model is given before each answer
        "earlier_scored_inputs": pa.list_(pa.uint64()),  # of those, the ones before a scored answer but the last
        "input_with_system_prompt": pa.list_(pa.uint64()),  # the last one, had --system-prompt been its own message
        "subjects": pa.list_(pa.uint64()),  # hashes of its images, or of its document
        "aliases": pa.list_(pa.uint64()),  # hashes of its pair of texts, or of its --group-by
        "file": pa.int32(),
        "line": pa.int64(),
        "row": pa.int64(),  # its number among all that the reader gives; several may share a line
        "piece": pa.int32(),  # from 0, within a row that was split
    }
)


_worker_encode: list[Encode] = []


def stamp(path: str | Path) -> str:
    """It changes whenever the file does, also if that keeps its size and its date."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def encode_in_chunks(reader: Reader, encode: Encode) -> Iterator[tuple[pa.RecordBatch, Statistics]]:
    """In the order of the rows."""
    started = last_line = time.monotonic()
    rows = 0
    try:
        for batch, statistics in _encode_all(_chunks(reader), encode):
            rows += statistics.rows
            if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                rate = rows / (last_line - started)
                logger.info("%s: %s rows so far, %.0f a second.", reader.spec, f"{rows:,}", rate)
            yield batch, statistics
    except BrokenProcessPool:
        raise TrainingError(
            f"A process that was tokenising {reader.spec} was killed, probably for lack of memory. Give the job more, "
            "or fewer cores: there is one such process for each."
        ) from None


def _chunks(reader: Reader) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    folders = list(map(reader.folder_of, range(len(reader.files))))
    for number, (file, record) in enumerate(reader):
        chunk.append((number, file, folders[file], record))
        size += count_characters(record.row)
        if len(chunk) == ROWS_PER_CHUNK or size > CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encode_all(chunks: Iterator[Chunk], encode: Encode) -> Iterator[tuple[pa.RecordBatch, Statistics]]:
    # Forked, so that a task need not be picklable; only Linux does that safely.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(len(os.sched_getaffinity(0)), MAX_WORKERS) if can_fork else 1
    if workers == 1:
        yield from (encode_chunk(chunk, encode) for chunk in chunks)
        return
    for chunk in islice(chunks, CHUNKS_WORTH_NO_POOL):
        yield encode_chunk(chunk, encode)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encode,)) as pool:
        pending: deque[Future[tuple[pa.RecordBatch, Statistics]]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for result in pending:
            yield result.result()


def _start_worker(encode: Encode) -> None:
    _worker_encode.append(encode)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(signal.SIGKILL)  # an orphan would keep the locks that it inherited


def _encode_in_worker(chunk: Chunk) -> tuple[pa.RecordBatch, Statistics]:
    return encode_chunk(chunk, _worker_encode[0])


def encode_chunk(chunk: Chunk, encode: Encode) -> tuple[pa.RecordBatch, Statistics]:
    statistics, records = Statistics(), []
    for number, file, folder, (line, row, empty_columns) in chunk:
        watched = WatchedRow({} if isinstance(row, BadRow) else row, empty_columns, folder)
        try:
            if isinstance(row, BadRow):
                raise row
            encoded = encode(watched)
        except BadRow as fault:
            statistics.bad += 1
            statistics.bad_rows.append([file, line, str(fault)])
            continue
        except DropRow as reason:
            statistics.dropped[str(reason)] += 1
            statistics.lost_labels += reason.lost_labels
            continue
        finally:  # a row that is left out may come back with another image
            statistics.files_named |= {str(path): stamp(path) for path in watched.files_named}
        examples = encoded if isinstance(encoded, list) else [encoded]
        statistics.files_named |= {image.file: stamp(image.file) for image in images_of(sequences_of(examples))}
        statistics.count_unused(watched.unused())
        for note in dict.fromkeys(note for example in examples for note in example.notes):
            counts = statistics.unused_keys if isinstance(note, UnusedKey) else statistics.notes
            counts[str(note)] += 1
        hashes = hash_inputs(examples) if examples else {}
        for piece, example in enumerate(examples):
            statistics.count(example)
            record = _record(example) | {"file": file, "line": line, "row": number, "piece": piece}
            # The pieces of one long text may be held out from each other, so each has an input of its own.
            own, inputs = 0 if example.given else piece, hashes["inputs"]
            record["inputs"] = [*inputs[:-1], inputs[-1] ^ own] if inputs else [record["hash"]]
            records.append(hashes | record)
    return pa.RecordBatch.from_pylist(records, SCHEMA), statistics


def _record(example: Example) -> dict[str, Any]:
    record = {
        "ids": [sequence.ids for sequence in example.sequences],
        "scored": [sequence.scored for sequence in example.sequences],
        "extra": json.dumps(example.extra),
        "units": example.units,
    }
    digests = "".join(image.digest for image in images_of(example.sequences))
    digest = hashlib.blake2b((json.dumps(record) + digests).encode(), digest_size=8).digest()
    images = json.dumps([list(map(astuple, sequence.images)) for sequence in example.sequences]) if digests else ""
    return record | {"images": images, "tokens": example.tokens, "hash": int.from_bytes(digest)}
