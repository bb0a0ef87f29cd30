"""The public nodes of a private run. Their texts stay on disk, and memory holds only where each one starts."""

import hashlib
import os
import tempfile
import unicodedata
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trainloop.data.io.files import read_lines
from trainloop.errors import TrainingError, UsageError, is_disk_full


def plain_text(text: str) -> bytes:
    """Equal for texts that only differ in how their spaces and accents were saved."""
    return " ".join(unicodedata.normalize("NFC", text).split()).encode()


class Corpus:
    def __init__(self, name: str, scratch: Path) -> None:
        """The texts are copied into a nameless file in `scratch`, since the corpus may be compressed."""
        self._starts = array("q", [0])
        id_hashes = array("q")
        digest = hashlib.blake2b(digest_size=8)
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (it lives as long as the corpus)
            weakref.finalize(self, self._file.close)
            for _, node, text in _nodes(name):
                digest.update(b" " + plain_text(text) if id_hashes else plain_text(text))
                id_hashes.append(hash(node))
                self._starts.append(self._starts[-1] + self._file.write(text.encode()))
            self._file.flush()
        except OSError as error:
            if is_disk_full(error):
                raise TrainingError(
                    f"Cannot copy the corpus into {scratch}: {error}. Choose another --cache-dir."
                ) from None
            raise UsageError(f"Cannot read --corpus-path {name}: {error}") from None
        if not id_hashes:
            raise UsageError(f"--corpus-path {name} is empty. List every node as id<TAB>text.")
        _refuse_repeated_ids(name, id_hashes)
        self.fingerprint = int.from_bytes(digest.digest(), signed=True)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, node: int) -> str:
        start, end = self._starts[node], self._starts[node + 1]
        return os.pread(self._file.fileno(), end - start, start).decode()


def _nodes(name: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, id and text."""
    for number, line in enumerate(read_lines(Path(name).expanduser()), 1):
        node, _, text = (part.strip() for part in line.partition("\t"))
        is_header = number == 1 and (node.lower(), text.lower()) == ("id", "text")
        if is_header or not line.strip():
            continue
        if not text:
            raise UsageError(f"{name}:{number}: a line must be id<TAB>text. Correct it.")
        yield number, node, text


def _refuse_repeated_ids(name: str, id_hashes: array) -> None:
    ordered = np.sort(id_hashes)
    suspects = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    if not suspects:
        return
    seen = set()
    for number, node, _ in _nodes(name):
        if node in seen:
            raise UsageError(f"{name}:{number}: the id {node} occurs twice. Keep one.")
        if hash(node) in suspects:
            seen.add(node)
