"""Reads rows from whatever a data path names: files of any known kind, a data set on the hub, or a Python object."""

import hashlib
import pickle
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa

from trainloop.config.objects import is_an_iterable_dataset
from trainloop.data.io.columnar import read_arrow, read_columnar, read_parquet, rows_as_stored, stored_features
from trainloop.data.io.files import KINDS, Listing, damaged, find_files, read_lines, read_pieces, suffix_of
from trainloop.data.io.json_rows import is_json_array, read_json_array, read_json_lines
from trainloop.data.io.label_columns import ClassColumn, declared_classes, with_class_names
from trainloop.data.io.tables import read_csv
from trainloop.data.rows import MAX_ROW_CHARACTERS, Record, column_name, count_characters, plain_names, too_long
from trainloop.data.where import RowFilter
from trainloop.errors import BadRow, UsageError, abridge, refuse_lfs_pointers

HUB_PREFIX = "hf:"
MAX_REMARKS = 20


@dataclass
class Reader:
    """`known_columns` tell a table's header from a title above it."""

    spec: str
    known_columns: Collection[str]
    text_rows: str = "line"
    split: str = "train"  # of a data set that has several, unless `spec` names one
    sheet: str | None = None
    encoding: str | None = None  # of tables and plain text; JSON is Unicode by its standard
    remarks: list[tuple[int, str]] = field(default_factory=list)  # for the user, by file; filled in while reading
    where: RowFilter = field(default_factory=RowFilter)
    test_files: Collection[Path] = ()  # which a glob or a folder passes over
    _is_array: dict[int, bool] = field(default_factory=dict, init=False)  # by file, once `source` has looked

    @cached_property
    def on_hub(self) -> bool:
        path = Path(self.spec)
        if self.spec.startswith(HUB_PREFIX):
            return True
        looks_like_a_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(@.+)?", self.spec) is not None
        return looks_like_a_name and suffix_of(path) not in KINDS and not path.parent.exists()

    @cached_property
    def listing(self) -> Listing:
        return Listing([Path(self.spec)]) if self.on_hub else find_files(self.spec, self.split, self.test_files)

    @property
    def files(self) -> list[Path]:
        return self.listing.files

    def folder_of(self, file: int) -> Path:
        return Path.cwd() if self.on_hub else self.files[file].absolute().parent

    def source(self, file: int, line: int) -> str:
        """How messages name a row."""
        path = self.files[file]
        if file not in self._is_array:
            self._is_array[file] = path.is_file() and self.kind(path) == "json array"
        return f"{path}, item {line}" if self._is_array[file] else f"{path}:{line}"

    def key(self) -> list[Any]:
        """All that the rows depend on."""
        if self.on_hub:
            return [self.spec, self._hub_rows._fingerprint]
        contents = []
        for path in self.files:
            try:
                with path.open("rb") as file:
                    contents.append([suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()])
            except OSError as error:
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        return [contents, sorted(self.known_columns), self.text_rows, self.sheet, self.encoding]

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Each row that --where keeps, with the index of its file."""
        rows = self._all_rows()
        first = list(islice(rows, 1))
        self.where.start(record for _, record in first)
        if self.where.absent:  # later rows may have the column, and only then are the files read twice
            self.where.start(record for _, record in chain(first, rows))
            first, rows = [], self._all_rows()
        for index, record in chain(first, rows):
            if kept := self.where.apply(record):
                yield index, kept

    def _all_rows(self) -> Iterator[tuple[int, Record]]:
        for index, path in enumerate(self.files):
            refuse_lfs_pointers(path)
            try:
                declared = self.declared_classes(path)
                for record in self.read(path):
                    yield index, with_class_names(self.with_plain_names(record), declared)
            except (OSError, UnicodeError, pa.ArrowException) as error:
                raise damaged(path, error) from None

    def declared_classes(self, path: Path) -> dict[str, list[str]]:
        """The classes that one of its files names for each column of labels, in their order."""
        if not any(isinstance(column, ClassColumn) for column in self.known_columns):
            return {}
        return declared_classes(self._features(path), self.known_columns)

    def _features(self, path: Path) -> datasets.Features:
        if self.on_hub:
            return self._hub_rows.features
        kind = KINDS.get(suffix_of(path))
        return stored_features(path, kind) if kind in ("parquet", "arrow") else datasets.Features()

    def read(self, path: Path) -> Iterator[Record]:
        if self.on_hub:
            return read_columnar(path, rows_as_stored(self._hub_rows))
        kind, remark = self.kind(path), partial(self._remark, path)
        if kind == "parquet":
            return read_parquet(path)
        if kind == "arrow":
            return read_arrow(path)
        if kind == "spreadsheet":
            from trainloop.data.io.spreadsheets import read_spreadsheet  # late, since few runs need openpyxl

            return read_spreadsheet(path, self.known_columns, self.sheet, remark)
        if kind == "json array":
            return read_json_array(path)
        if kind == "json":
            return read_json_lines(path)
        if kind == "table":
            return read_csv(path, self.known_columns, self.encoding, remark)
        if kind == "text":
            return _read_text(path, self.text_rows, self.encoding)
        raise UsageError(f"Cannot tell what kind of file {path} is. End its name in one of {abridge(KINDS, 20)}.")

    def kind(self, path: Path) -> str | None:
        """One of `KINDS`, or "json array". Plain text may turn out to be JSON or a table."""
        kind = KINDS.get(suffix_of(path))
        if kind in ("text", None):
            opening = "".join(text for _, text in islice(read_pieces(path, 4096, self.encoding), 10)).lstrip()
            # Excel's "Unicode Text" is a table with tabs, in a .txt file.
            first_cells = list(map(column_name, opening.partition("\n")[0].split("\t")))
            if re.match(r'(\[\s*)?\{\s*"', opening):
                kind = "json"
            elif kind == "text" and len(first_cells) > 1 and set(first_cells) & set(self.known_columns):
                kind = "table"
        return "json array" if kind == "json" and is_json_array(path) else kind

    def _remark(self, path: Path, text: str) -> None:
        if len(self.remarks) < MAX_REMARKS and (self.files.index(path), text) not in self.remarks:
            is_last = len(self.remarks) == MAX_REMARKS - 1
            self.remarks.append((self.files.index(path), f"{text}. No more such remarks follow" if is_last else text))

    def describe_remarks(self) -> list[str]:
        return [f"In {self.files[file].name}, {remark}." for file, remark in self.remarks]

    def with_plain_names(self, record: Record) -> Record:
        if isinstance(record.row, BadRow) or all(name in self.known_columns for name in record.row):
            return record
        names = list(map(column_name, record.row))
        if repeated := [name for name in self.known_columns if names.count(name) > 1]:
            fault = BadRow(f"two columns are named {repeated[0]!r}, but for case or spaces. Keep one.")
            return Record(record.line, fault)
        return record._replace(row=dict(zip(plain_names(record.row), record.row.values(), strict=True)))

    @cached_property
    def _hub_rows(self) -> datasets.Dataset:
        return self.load_from_hub(streaming=False)

    def load_from_hub(self, streaming: bool) -> Any:
        location, _, split = self.spec.removeprefix(HUB_PREFIX).partition("@")
        name, _, subset = location.partition(":")
        try:
            return datasets.load_dataset(name, subset or None, split=split or self.split, streaming=streaming)
        except Exception as error:
            raise UsageError(
                f"{self.spec} is neither a file here nor a data set that can be loaded from the hub: {error}\n"
                "Write a hub data set as owner/name, or owner/name:subset@split."
            ) from None


def _read_text(path: Path, unit: str, encoding: str | None) -> Iterator[Record]:
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        is_blank = not line.strip()
        if not lines:
            if is_blank:
                continue
            start, size = number, 0
        lines.append(line)
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise too_long(path, start)
        if unit == "line" or (unit == "paragraph" and is_blank):
            yield Record(start, {"text": "".join(lines).rstrip()})
            lines = []
    if lines:
        yield Record(start, {"text": "".join(lines).rstrip()})


class InMemoryReader(Reader):
    """Messages name a row as NAME:NUMBER, counted from 1."""

    def __init__(self, name: str, rows: Any, known_columns: Collection[str]) -> None:
        if isinstance(rows, datasets.DatasetDict):
            raise UsageError(f"{name}= holds the splits {', '.join(map(str, rows))}. Choose one, as in data['train'].")
        self.is_iterable = is_an_iterable_dataset(rows)
        if not (self.is_iterable or isinstance(rows, Sequence | datasets.Dataset | pd.DataFrame)):
            raise UsageError(
                f"{name}= is a {type(rows).__name__}. Give a list of dicts, a datasets.Dataset or a pandas DataFrame."
            )
        super().__init__(name, known_columns)
        self.rows: Any = rows
        self.listing = Listing([Path(name)])

    def source(self, file: int, line: int) -> str:
        return f"{self.spec}:{line}"

    def key(self) -> list[Any]:
        """By content, since the object may have changed since the last run."""
        digest = hashlib.sha256()
        for _, (number, *content) in self:
            try:
                digest.update(pickle.dumps(content))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise UsageError(f"{self.spec}:{number}: a value is not data ({error}). Drop its column.") from None
        return ["in memory", digest.hexdigest()]

    def _features(self, path: Path) -> datasets.Features:
        return self.rows.features if isinstance(self.rows, datasets.Dataset) else datasets.Features()

    def read(self, path: Path) -> Iterator[Record]:
        if isinstance(self.rows, datasets.Dataset):
            return read_columnar(path, map(plain, rows_as_stored(self.rows)))
        if isinstance(self.rows, pd.DataFrame):
            return read_columnar(path, self._frame_rows())
        return self._list_rows(path)

    def _frame_rows(self) -> Iterator[dict[str, Any]]:
        columns = [str(column) for column in self.rows.columns]
        if repeated := [column for column in columns if columns.count(column) > 1]:
            raise UsageError(f"{self.spec}= has two columns named {repeated[0]!r}. Rename one.")
        for cells in self.rows.itertuples(index=False, name=None):
            # pandas writes an empty cell as NaN, NA or NaT.
            values = [None if pd.isna(cell) is True else plain(cell) for cell in cells]
            yield dict(zip(columns, values, strict=True))

    def _list_rows(self, path: Path) -> Iterator[Record]:
        for number, item in enumerate(self.rows, 1):
            if not isinstance(item, Mapping):
                yield Record(number, BadRow(f"it is a {type(item).__name__}. Write each row as a dict."))
                continue
            row = plain(item)
            if count_characters(row) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            yield Record(number, row)


def plain(value: Any) -> Any:
    """A copy in the types that a JSON file would give."""
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return plain(value.tolist())
    return value
