"""A folder that trainloop shares with the user. It replaces and removes only what it has recorded as its own there."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainloop.checkpoint.atomic import ASIDE, write_file
from trainloop.errors import UsageError, abridge
from trainloop.models.integrity import file_checksum

RECORD = ".trainloop_files"
MADE_BY_THE_DISK = ("lost+found", ".DS_Store")

# By relative path. A file with a checksum becomes the user's once it is edited, and one with None stays ours.
Written = dict[str, str | None]

LOCK = ".lock"


class OwnedFolder:
    """That of a run, a sweep, a command's result, an export or a checkpoint.

    A name is claimed before its file is written, so that no crash leaves a file of ours unrecorded.
    """

    record_name = RECORD  # a JSON object, which has what is `Written` under each command's name

    def __init__(self, path: Path, command: str = "finetune") -> None:
        self.path = path
        self.command = command

    def written(self) -> Written:
        """Subclasses add the other places that list our files: a manifest, an export's record, an earlier release's."""
        written = self.record().get(self.command)
        return written if isinstance(written, dict) else {}

    def ours(self, names: Collection[str]) -> list[str]:
        """Those of the names that lead to what we wrote."""
        written = self.written()
        return [name for name in names if name in written and self._holds(name, written[name])]

    def _holds(self, name: str, checksum: str | None) -> bool:
        path = Path(f"{self.path.resolve()}/{name}")
        if path.parent.resolve() != path.parent:  # behind a link or a "..", it may lie anywhere
            return False
        if checksum is None:
            return path.exists() and not path.is_symlink()
        return checksum_of(path) == checksum

    def users_files(self) -> list[str]:
        """At any depth. Links and empty folders count too."""
        paths = self.path.rglob("*")
        leaves = [path for path in paths if path.is_symlink() or not path.is_dir() or not any(path.iterdir())]
        names = {path.relative_to(self.path).as_posix() for path in leaves if not path.name.startswith(ASIDE)}
        return sorted(names.difference(self.ours(names)))

    def names_in_use(self) -> set[str]:
        """Without any, the folder counts as empty."""
        names = {path.name for path in self.path.iterdir() if not path.name.startswith(ASIDE)}
        return names - {LOCK, RECORD, *MADE_BY_THE_DISK}

    def taken(self, names: Collection[str]) -> list[str]:
        """Those of the names that lead to something of the user's."""
        present = {name for name in names if os.path.lexists(self.path / name)}
        return sorted(present.difference(self.ours(present)))

    def refuse_to_replace(self, names: Collection[str]) -> None:
        if taken := self.taken(names):
            raise UsageError(
                f"{self.path} holds {abridge(taken)}, which trainloop did not write for this command, or which were "
                "edited since. Move them, or choose another --output-dir."
            )

    def refuse_links(self, names: Collection[str]) -> None:
        if links := [name for name in names if (self.path / name).is_symlink()]:
            raise UsageError(
                f"{self.path / links[0]} is a symbolic link, and trainloop neither writes nor deletes through one. "
                "Remove the link. To keep a run on another disk, make the whole --output-dir a link."
            )

    def refuse_as_input(self, what: str, model: str | Path, *subfolders: str) -> None:
        """A model that the command reads may neither be this folder nor lie in one of these subfolders."""
        source, folder = Path(model).expanduser().resolve(), self.path.resolve()
        if source == folder or any(source.is_relative_to(folder / name) for name in subfolders):
            raise UsageError(f"The result would replace {what} {model}. Choose another --output-dir.")

    def claim(self, files: Mapping[str, str | None]) -> None:
        self.update_record({self.command: self.written() | dict(files)})

    def reserve(self, names: Collection[str]) -> None:
        """Claim the names, unless the user has taken one."""
        self.refuse_to_replace(names)
        self.claim(dict.fromkeys(names))

    def remove(self, names: Collection[str]) -> None:
        """Only those that are ours, and a folder only if it is empty. The names are then free for the user."""
        for name in sorted(self.ours(names), reverse=True):  # a folder comes after its files
            path = self.path / name
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
        if self.command in self.record():
            remaining = {name: checksum for name, checksum in self.written().items() if name not in names}
            self.update_record({self.command: remaining})

    def record(self) -> dict[str, Any]:
        return read_or_empty(self.path / self.record_name)

    def update_record(self, entries: dict[str, Any]) -> None:
        write_file(self.path / self.record_name, json.dumps(self.record() | entries), then="run again")


def checksum_of(path: Path) -> str | None:
    """For a link, its target stands in."""
    if path.is_symlink():
        return str(path.readlink())
    return file_checksum(path) if path.is_file() else None


def read_or_empty(path: Path) -> dict[str, Any]:
    """A JSON object whose loss must not stop a command."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The system releases the lock when its process dies, however it dies."""
    if (folder / LOCK).is_symlink():
        raise UsageError(f"{folder / LOCK} is a symbolic link, and trainloop writes through none. Remove the link.")
    lock = FileLock(folder / LOCK, timeout=1)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another --output-dir.") from None
    except OSError as error:
        raise UsageError(f"Cannot use --output-dir {folder}: {error.strerror}. Choose another.") from None
    try:
        yield
    finally:
        lock.release()
