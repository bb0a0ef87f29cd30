"""Reads Parquet and Arrow files, and any other rows that come from a column store."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet

from trainloop.data.rows import MAX_ROW_CHARACTERS, Record, column_in_file, column_name, count_characters, too_long

ROWS_AT_A_TIME = 64


def read_parquet(path: Path, only_group: int | None = None, rows: range = range(2**62)) -> Iterator[Record]:
    """`rows` are counted within their row group."""
    # Page by page, because a stream may have one large row group open in many places.
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        first_row = 1
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # before anything is unpacked
                raise too_long(path, first_row)
            if only_group in (None, index):
                batches = _within(rows, file.iter_batches(ROWS_AT_A_TIME, [index]))
                yield from read_columnar(path, _rows_of(batches), first_row + rows.start)
            first_row += group.num_rows


def _within(rows: range, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    start = 0
    for batch in batches:
        if start >= rows.stop:
            return
        if start + len(batch) > rows.start:
            yield batch[max(0, rows.start - start) : rows.stop - start]
        start += len(batch)


def read_arrow(path: Path) -> Iterator[Record]:
    """`datasets` writes Arrow's stream format, and pandas and Polars write its file format."""
    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        yield from read_columnar(path, _rows_of(batches))


def stored_features(path: Path, kind: str) -> datasets.Features:
    """What `datasets` has noted in a Parquet or Arrow file about its columns."""
    if kind == "parquet":
        schema = pyarrow.parquet.read_schema(path)
    else:
        with pa.memory_map(str(path)) as file:
            open_batches = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
            schema = open_batches(file).schema
    try:
        return datasets.Features.from_arrow_schema(schema)
    except Exception:  # another program's types or notes; the rows can be read without them
        return datasets.Features()


def rows_as_stored(rows: datasets.Dataset) -> Iterable[dict[str, Any]]:
    """`datasets` would decode each image, without any limit, and fail as a whole on a damaged one."""
    if not {"image", "images"} & set(map(column_name, rows.column_names)):
        return rows
    return (row for table in rows.with_format("arrow").iter(ROWS_AT_A_TIME) for row in table.to_pylist())


def _rows_of(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        batch.validate(full=True)  # or damaged offsets would point outside the file
        for start in range(0, len(batch), ROWS_AT_A_TIME):
            yield from batch.slice(start, ROWS_AT_A_TIME).to_pylist()


def read_columnar(path: Path, rows: Iterable[dict[str, Any]], first_row: int = 1) -> Iterator[Record]:
    for number, row in enumerate(rows, first_row):
        if count_characters(row) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        if filled := _without_nulls(row):
            yield Record(number, filled, tuple(column_in_file(name) for name in row if name not in filled))


def _without_nulls(value: Any) -> Any:
    """A column store fills in a null for each key that only other rows have, and cannot tell those from real ones."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
