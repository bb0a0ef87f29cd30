"""The folder or the page that a command writes its result into. Only what trainloop wrote there is ever replaced."""

import json
import os
import signal
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainloop.checkpoint.atomic import ASIDE, delete, explaining_write_errors, free_name, sync, tidy, write_file
from trainloop.checkpoint.lock import LOCK, MADE_BY_THE_DISK, locked
from trainloop.config.files import read_json_object
from trainloop.config.parser import Parser
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.models.integrity import EXPORT_RECORD, file_checksum
from trainloop.parallel.signals import handling

WRITTEN = ".trainloop_files"  # by command, the names that it has put into the folder, with checksums
_LARGEST_EDITED = 2**22  # bytes; nobody edits weights by hand
_PAGE_TITLE = b"<title>trainloop: "


def add_folder_flags(parser: Parser, *, required: bool) -> None:
    parser.add_argument("--output-dir", required=required, help="A new or empty folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace this command's earlier result.")


class ResultFolder:
    """The folder itself stays in place, since it may be a mounted volume or someone's working directory."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        self.command = command

    def refuse_to_replace(self, names: Collection[str]) -> None:
        if taken := self._taken(names):
            raise UsageError(
                f"{self.path} holds {abridge(taken)}, which `trainloop {self.command}` did not write as they are, and "
                "will not replace. Move them, or choose another --output-dir."
            )

    def refuse_as_input(self, *models: str | Path) -> None:
        if any(Path(model).expanduser().resolve() == self.path for model in models):
            raise UsageError(f"The result would replace its own input, {self.path}. Choose another --output-dir.")

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yields an empty folder to fill. Once its files are on disk, they move into this one."""
        draft = self.path / f"{ASIDE}result"
        with explaining_write_errors(self.path, then="run again"):
            draft.mkdir()
            yield draft
            # The record first, since it shows what is missing if a crash stops the move.
            files = sorted(draft.iterdir(), key=lambda file: file.name != EXPORT_RECORD)
            for file in files:
                sync(file)
            if taken := self._taken([file.name for file in files]):
                kept = draft.rename(free_name(self.path / "result"))
                raise TrainingError(
                    f"{self.path} holds {abridge(taken)}, which `trainloop {self.command}` did not write and will "
                    f"not replace. The whole result is in {kept} instead."
                )
            self._remove_earlier_result()
            written = self._written() | {self.command: {file.name: _checksum(file) for file in files}}
            write_file(self.path / WRITTEN, json.dumps(written), then="run again")
            for file in files:
                file.rename(self.path / file.name)
            sync(self.path)

    def _written(self) -> dict[str, dict[str, str | None]]:
        return read_json_object(self.path / WRITTEN) if (self.path / WRITTEN).is_file() else {}

    def _earlier_result(self) -> list[Path]:
        """A file that has been edited since is the user's."""
        checksums = self._written().get(self.command, {})
        files = [path for path in self.path.iterdir() if path.name in checksums and not path.is_symlink()]
        return [path for path in files if _checksum(path) == checksums[path.name]]

    def _remove_earlier_result(self) -> None:
        for path in self._earlier_result():
            delete(path)

    def _taken(self, names: Collection[str]) -> list[str]:
        ours = {path.name for path in self._earlier_result()}
        return [name for name in names if os.path.lexists(self.path / name) and name not in ours]


def _checksum(path: Path) -> str | None:
    return file_checksum(path) if path.is_file() and path.stat().st_size < _LARGEST_EDITED else None


@contextmanager
def result_folder(name: str, command: str, overwrite: bool) -> Iterator[ResultFolder]:
    """Locks it for as long as the command works. A failure or a signal leaves it as it was."""
    path = Path(name).expanduser().resolve()
    new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
    had_lock = (path / LOCK).exists()
    try:
        with handling(signal.default_int_handler), locked(path), ExitStack() as cleanup:
            if not had_lock:
                cleanup.callback((path / LOCK).unlink, missing_ok=True)
            names = {file.name for file in path.iterdir() if not file.name.startswith(ASIDE)}
            if names - {LOCK, WRITTEN, *MADE_BY_THE_DISK} and not overwrite:
                raise UsageError(
                    f"{path} is not empty. Add --overwrite to replace what `trainloop {command}` wrote there, or "
                    "choose another --output-dir."
                )
            tidy(path)
            cleanup.callback(tidy, path)
            yield ResultFolder(path, command)
    finally:
        for folder in new_folders:
            with suppress(OSError):  # it holds the result
                folder.rmdir()


def check_page(target: Path) -> Path:
    if target.is_char_device() or target.is_fifo():
        return target
    if target.is_symlink():
        raise UsageError(f"{target} is a symbolic link, and trainloop writes through none. Choose another --output.")
    if not target.parent.is_dir():
        raise UsageError(f"Cannot write {target}: there is no folder {target.parent}. Choose another --output.")
    if target.exists() and not _is_page_or_empty(target):
        raise UsageError(f"{target} is no page that trainloop wrote, so it is not replaced. Choose another --output.")
    return target


def _is_page_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(1024)
    return not opening or (opening.startswith(b"<!doctype html>") and _PAGE_TITLE in opening)


def write_page(target: Path, page: str) -> None:
    check_page(target)  # again, since scoring may have taken hours
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
