"""The training rows of --streaming, which are encoded as the run goes."""

import logging
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from trainloop.config.config import Config
from trainloop.data.dataset import (
    Data,
    Encoder,
    Examples,
    Part,
    example_of,
    load_part,
    log_findings,
    name_test_sets,
    open_reader,
    with_identity,
)
from trainloop.data.encoding import Encode, encode_chunk
from trainloop.data.example import Example
from trainloop.data.findings import Statistics, collect_findings, why_unusable
from trainloop.data.seen import identities, leave_out_seen_rows
from trainloop.data.streams.shards import fingerprint
from trainloop.data.streams.stream import Stream, StreamRow
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)

ROWS_SAMPLED = 200


@dataclass
class Encoded:
    examples: list[Example] = field(default_factory=list)
    faults: list[tuple[Stream, StreamRow, str]] = field(default_factory=list)
    statistics: Statistics = field(default_factory=Statistics)
    test_rows: int = 0  # left out


@dataclass
class Streams:
    streams: list[Stream]
    encode: Encode
    test_inputs: set[int]

    def encode_rows(self, rows: list[tuple[int, Stream, StreamRow]]) -> Encoded:
        """Each comes with its number in the run."""
        encoded = Encoded()
        for number, stream, row in rows:
            batch, statistics = _encode(stream, [(number, row)], self.encode)
            encoded.statistics.add(statistics)
            encoded.faults += [(stream, row, fault) for *_, fault in statistics.bad_rows]
            records = batch.to_pylist()
            # Only by its first piece, since the last of a split text may be no more than a full stop.
            if records and _is_a_test_row(records[0], self.test_inputs):
                encoded.test_rows += 1
            else:
                encoded.examples += [example_of(record, stream.source(row)) for record in records]
        return encoded


def _is_a_test_row(record: dict[str, Any], test_inputs: set[int]) -> bool:
    trained_on = [record["hash"], record["inputs"][-1], *record["earlier_scored_inputs"], *record["aliases"]]
    return not test_inputs.isdisjoint(trained_on)


def load_streams(config: Config, encoder: Encoder, earlier_inputs: np.ndarray) -> tuple[Data, Streams]:
    """The data has the test sets, and a sample of each stream."""
    settings = config.data
    if len(settings.train_path) > 1 and not settings.train_weights:
        raise UsageError(
            "The streams' sizes are not known before they are read. Give each its share of the rows with "
            "--train-weights, such as its number of rows, or name all files with one folder or glob."
        )
    tests = [load_part(spec, "test", config, encoder) for spec in settings.test_path or []]
    leave_out_seen_rows(tests, earlier_inputs, settings)  # a streamed row that is a test row is not trained on instead

    encode, streams, samples = with_identity(encoder.encode, settings), [], []
    for index, spec in enumerate(settings.train_path):
        name, reader = open_reader(spec, "train", config, encoder.columns)
        seed = [config.optim.seed, index]
        streams.append(Stream(reader, seed, settings.shuffle_buffer, settings.open_shards, settings.row_wise_functions))
        samples.append(_sample(name, streams[-1], encode, config))
    test_inputs = _inputs_to_keep_out(tests, samples) if tests and not settings.keep_seen_test_rows else set()
    train = Examples(samples)
    # The memory plan must allow for a later row that is as long as --ctx-len.
    train.tokens[train.tokens.argmax()] = max(train.tokens.max(), settings.ctx_len or 0)
    return Data(train, name_test_sets(tests)), Streams(streams, encode, test_inputs)


def _inputs_to_keep_out(tests: list[Part], samples: list[Part]) -> set[int]:
    inputs = {known_by for part in tests for known_by in identities(part)[0].tolist()}
    for sample in samples:
        matching = sum(_is_a_test_row(record, inputs) for record in sample.table.data.to_pylist())
        if matching > len(sample.table) / 2:
            raise UsageError(
                f"Most rows of {sample.reader.spec} have the input of a test row, and would be left out of training. "
                "Give other test rows, or add --keep-seen-test-rows."
            )
    return inputs


def _sample(name: str, stream: Stream, encode: Encode, config: Config) -> Part:
    rows, reader = stream.first_rows(ROWS_SAMPLED), stream.reader
    batch, statistics = _encode(stream, list(enumerate(rows)), encode)
    if statistics.bad and not (statistics.rows and config.data.skip_bad_rows):
        file, place, fault = statistics.bad_rows[0]
        row = next(row for row in rows if (row.shard.file, row.record.line) == (file, place))
        raise UsageError(f"{stream.source(row, with_line=True)}: {fault}\nCorrect such rows, or add --skip-bad-rows.")
    if fault := why_unusable(reader, statistics, skip_bad_rows=True):
        raise UsageError(fault)
    statistics.fingerprint, statistics.remarks = fingerprint(reader), reader.remarks
    statistics.dropped.update(reader.where.dropped())
    statistics.longest = max(statistics.longest, config.data.ctx_len or 0)
    table = datasets.Dataset(pa.Table.from_batches([batch]), fingerprint=statistics.fingerprint[:16])
    findings = collect_findings(reader, statistics)
    logger.info(
        "%s is streamed (%s). Notes on it are from %d rows.", reader.spec, statistics.describe_formats(), len(rows)
    )
    log_findings(reader.spec, findings)
    return Part(name, reader, table, statistics, np.arange(len(table)), findings, is_a_sample=True)


def _encode(stream: Stream, rows: list[tuple[int, StreamRow]], encode: Encode) -> tuple[pa.RecordBatch, Statistics]:
    chunk = [(number, row.shard.file, stream.reader.folder_of(row.shard.file), row.record) for number, row in rows]
    return encode_chunk(chunk, encode)
