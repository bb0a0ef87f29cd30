"""Finds the files that a data path names, and opens them as text however they were saved."""

import codecs
import glob
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from trainloop.errors import BadRow, UsageError, abridge

Row = dict[str, Any]

MAX_ROW_CHARACTERS = 2**24
MAX_BLANK_LINES = 100_000  # in a row; a small compressed file can hold billions
KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".txt": "text", ".md": "text"}
KINDS |= {".csv": "table", ".tsv": "table", ".tab": "table"}
_UNDECODABLE = re.compile("[\udc80-\udcff\x00]")


class Record(NamedTuple):
    line: int  # where the row starts; in a file without lines, its number
    row: Row | BadRow


def find_files(spec: str) -> list[Path]:
    """A file, a folder's data files or a glob's matches, in the order of their names."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in path.rglob("*") if _is_data(file, path)]
        names = " ".join(file.relative_to(path).as_posix() for file in files)
        words = set(re.split(r"[^a-z]+", names.lower()))
        if "train" in words and words & {"test", "validation", "val", "dev"}:
            raise UsageError(f"{spec} holds training and test files. Name the ones you mean, as in '{path}/train*'.")
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
    if not files:
        raise UsageError(
            f"There is no data file at {spec}. Check the path; known endings: {abridge(KINDS, 20)}, and .gz."
        )
    return sorted(files)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(file: Path, root: Path) -> bool:
    is_hidden = any(part.startswith((".", "__", "~$")) for part in file.relative_to(root).parts)
    is_paperwork = file.name.upper().startswith(("README", "LICENSE", "LICENCE"))
    return file.is_file() and suffix_of(file) in KINDS and not is_hidden and not is_paperwork


def open_text(path: Path) -> IO[str]:
    """Undoes gzip, a byte-order mark, UTF-16 or -32, and any kind of line ending."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    stream: Any = gzip.open(path) if compressed else path.open("rb")  # noqa: SIM115
    head = stream.read(4096)
    stream.seek(0)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        stream.close()
        raise UsageError(f'{path} is a spreadsheet or a zip archive. Save it as "CSV UTF-8", or unpack it.')
    encoding = "utf-8-sig"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif max(head[::2].count(0), head[1::2].count(0)) > len(head) / 8:
        encoding = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def check_decoded(text: str, path: Path, line: int) -> str:
    if found := _UNDECODABLE.search(text):
        line += text.count("\n", 0, found.start())
        if found[0] == "\x00":
            raise UsageError(f"{path}:{line}: the text holds a NUL character. Remove it.")
        raise UsageError(
            f"{path}:{line}: the file is not UTF-8 or UTF-16 text, and its encoding cannot be known for sure. "
            'Save it as UTF-8 (in Excel: "CSV UTF-8").'
        )
    return text


def too_long(path: Path, line: int) -> UsageError:
    return UsageError(
        f"{path}:{line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
    )


def read_lines(path: Path) -> Iterator[str]:
    """Lines with their endings, never holding more than one row's limit."""
    with open_text(path) as file:
        blank_lines = 0
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            blank_lines = 0 if line.strip() else blank_lines + 1
            if blank_lines > MAX_BLANK_LINES:
                raise UsageError(f"{path}:{number}: more than {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")
            # Files that were joined end to end keep their marks, and DOS ends a file with Ctrl-Z.
            yield check_decoded(line, path, number).lstrip("\ufeff").removesuffix("\x1a")


def column_name(name: str) -> str:
    """`Question Text`, ` question-text` and `question_text` are one name."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip()).casefold()
