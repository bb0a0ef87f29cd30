"""Finds the files that a data path names, and reads their text, however it was saved."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import datasets
from xopen import xopen

from trainloop.config.files import is_written_by_a_run
from trainloop.data.rows import MAX_ROW_CHARACTERS, too_long
from trainloop.errors import UsageError, abridge

KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".txt", ".md"), "text"),
    **{".xlsx": "spreadsheet", ".parquet": "parquet", ".arrow": "arrow"},
}
PACKED = (".gz", ".zst", ".bz2", ".xz")
_SAVED_DATA_SET = ("state.json", "dataset_info.json")
_TRAINING_WORDS = {"train", "training"}
_HELD_OUT_WORDS = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"}

MAX_BLANK_LINES = 100_000  # in a row; a small compressed file can hold billions
_UNDECODABLE = re.compile("[\udc80-\udcff\x00]")


# Finding files


@dataclass
class Listing:
    files: list[Path]
    passed_over: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def suffix_of(path: Path) -> str:
    return _unpacked_name(path).suffix


def _unpacked_name(path: Path) -> Path:
    path = path.parent / path.name.lower()
    return path.with_suffix("") if path.suffix in PACKED else path


def find_files(spec: str, split: str, test_files: Collection[Path] = ()) -> Listing:
    """A file, a folder's data files or a glob's matches, in the order of their names. `split` is train or test."""
    path = Path(spec).expanduser()
    if path.is_file():
        return Listing([path])
    if (path / "dataset_dict.json").is_file() or all((path / name).is_file() for name in _SAVED_DATA_SET):
        return _list_saved_data_set(path, split)

    if path.is_dir():
        listing = _list_folder(path)
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        listing = Listing(sorted(match for match in matches if match.is_file()))
    if not listing.files:
        endings = abridge([*KINDS, *PACKED], 20)
        raise UsageError(f"There is no data file at {spec}. Check the path; known endings: {endings}.")
    if split == "train":
        _keep_training_files(spec, listing, test_files)
    if path.is_dir():
        _refuse_mixed_splits(path, listing.files, split)

    held_out = [file.name for file in listing.files if _is_held_out(Path(file.name))]
    if split == "train" and 0 < len(held_out) < len(listing.files):
        listing.warnings.append(f"it also trains on {abridge(held_out)}. Move such files away if they are for testing")
    stems = Counter(_unpacked_name(file).with_suffix("") for file in listing.files)
    if twins := [stem.name for stem, count in stems.items() if count > 1]:
        listing.warnings.append(f"several files are called {abridge(twins)}. If they hold the same rows, keep one")
    return listing


def _keep_training_files(spec: str, listing: Listing, test_files: Collection[Path]) -> None:
    tests = {_identity(file) for file in test_files if file.is_file()}
    kept, others = [], []
    for file in listing.files:
        if _identity(file) in tests:
            others.append(f"{file.name} (a --test-path)")
        elif is_written_by_a_run(file):
            others.append(f"{file.name} (a run's output)")
        else:
            kept.append(file)
    if not kept:
        raise UsageError(
            f"No file of {spec} is left to train on, as it finds only {abridge(others)}. "
            "Give other training rows or, to train on such a file all the same, name it in --train-path."
        )
    listing.files = kept
    listing.passed_over = others + listing.passed_over


def _identity(file: Path) -> tuple[int, int]:
    """The same for every link to a file, and for every spelling of its path."""
    status = file.stat()
    return status.st_dev, status.st_ino


def _list_saved_data_set(folder: Path, split: str) -> Listing:
    """What `save_to_disk` wrote."""
    try:
        saved = datasets.load_from_disk(str(folder.absolute()))
    except Exception as error:  # the library lets through whatever a damaged file causes
        raise UsageError(f"Cannot read the data set in {folder}: {error}. It may be damaged or incomplete.") from None
    other_splits = []
    if isinstance(saved, datasets.DatasetDict):
        if split not in saved:
            raise UsageError(f"{folder} has no split called {split}. Name one of its folders: {abridge(saved)}.")
        other_splits = [f"the split {name}" for name in saved if name != split]
        saved = saved[split]
    return Listing([Path(file["filename"]) for file in saved.cache_files], other_splits)


def _list_folder(folder: Path) -> Listing:
    listing = Listing([])
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if any(part.startswith((".", "__", "~$")) for part in name.parts):
            continue  # hidden, or a program's own
        kind = KINDS.get(suffix_of(path))
        is_paperwork = kind == "text" and path.name.upper().startswith(("README", "LICENSE", "LICENCE"))
        if path.is_file() and kind and not is_paperwork:
            listing.files.append(path)
        elif path.is_symlink() or not path.is_dir():  # links to folders are not followed
            listing.passed_over.append(name.as_posix())
    return listing


def _refuse_mixed_splits(folder: Path, files: list[Path], split: str) -> None:
    names = [file.relative_to(folder) for file in files]
    held_out = [name for name in names if _is_held_out(name)]
    has_training_file = any(_words(name) & _TRAINING_WORDS for name in names)
    # Among documents, a name such as dev.md says little.
    has_held_out_rows = any(KINDS[suffix_of(name)] != "text" for name in held_out)
    if 0 < len(held_out) < len(names) and (has_training_file or (split == "train" and has_held_out_rows)):
        raise UsageError(
            f"{folder} holds training and test files, such as {held_out[0]}. "
            f"Name the ones you mean, as in '{folder}/train*'."
        )


def _is_held_out(name: Path) -> bool:
    return bool(_words(name) & _HELD_OUT_WORDS) and not _words(name) & _TRAINING_WORDS


def _words(name: Path) -> set[str]:
    """`trainset` counts as train, and `held_out` as one word."""
    words = re.findall("[a-z]+", re.sub(r"(?<=hold|held)[_ -]", "", name.as_posix().lower()))
    return {word.removesuffix("set").removesuffix("data") for word in words}


# Reading text


@contextmanager
def _unpacked(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Opened by its descriptor, so that xopen goes by the content. Browsers unpack a .gz and keep its name."""
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as packed:
        try:
            with xopen(packed, mode, threads=0, **options) as file:  # type: ignore[call-overload]
                yield file
        except UsageError:
            raise
        except Exception as error:  # each decompressor has a class of its own
            raise damaged(path, error) from None


def read_pieces(path: Path, size: int, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, in pieces of up to `size` characters. Any line ending becomes \\n."""
    with _unpacked(path, "rb") as file:
        opening = file.read(4)
    if opening in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f'{path} is a spreadsheet or a zip archive. Save it as .xlsx or "CSV UTF-8", or unpack it.')
    line, blank_lines = 1, 0
    with _unpacked(path, "rt", encoding=encoding or json.detect_encoding(opening), errors="surrogateescape") as file:
        while piece := file.readline(size):
            if found := _UNDECODABLE.search(piece):
                raise UsageError(f"{path}:{line}: {_why_undecodable(found[0], encoding)}")
            blank_lines = blank_lines + 1 if piece.isspace() else 0
            if blank_lines > MAX_BLANK_LINES:
                raise UsageError(f"{path}:{line}: more than {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")
            yield line, piece
            line += piece.endswith("\n")


def _why_undecodable(character: str, encoding: str | None) -> str:
    if encoding:
        return f"the file is not text in {encoding}. Correct --encoding, or drop it for a Unicode file."
    if character == "\x00":
        return "the text holds a NUL character. Remove it or, if the file is UTF-16, save it as UTF-8."
    return (
        "the file is not UTF-8 or UTF-16 text, and its encoding cannot be known for sure. Save it as UTF-8 "
        '(in Excel: "CSV UTF-8"). For rows in CSV, TSV or plain text, you may give --encoding, such as cp1252.'
    )


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines with their endings, never holding more than one row's limit."""
    for number, line in read_pieces(path, MAX_ROW_CHARACTERS + 1, encoding):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        # Files that were joined end to end keep their marks, and DOS ends a file with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


def read_whole(path: Path, max_bytes: int) -> str | None:
    """A Unicode file's text. None if it unpacks to more than `max_bytes`."""
    with _unpacked(path, "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        return None
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = 1 + content.count(b"\n", 0, error.start)
        raise UsageError(f"{path}:{line}: {_why_undecodable('', None)}") from None


def damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"Cannot read {path}: {error}. The file may be damaged or cut short.")
