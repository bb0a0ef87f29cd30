"""The folder or the page that a command writes its result into. Only what trainloop wrote there is ever replaced."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainloop.checkpoint.atomic import ASIDE, explaining_write_errors, move_to_free_name, sync, tidy
from trainloop.checkpoint.owned import LOCK, OwnedFolder, Written, checksum_of, locked
from trainloop.config.parser import Parser
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.models.integrity import EXPORT_RECORD, read_record
from trainloop.processes import handling

_PAGE_TITLE = b"<title>trainloop: "


def add_folder_flags(parser: Parser, *, required: bool) -> None:
    parser.add_argument("--output-dir", required=required, help="A new or empty folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace this command's earlier result.")


class ResultFolder(OwnedFolder):
    """The folder itself stays in place, since it may be a mounted volume or someone's working directory."""

    def written(self) -> Written:
        """A release listed a subfolder as a whole. The export's record has the files in it."""
        written = super().written()
        subfolders = tuple(f"{name}/" for name in written if (self.path / name).is_dir())
        names = read_record(self.path).get("files", []) if subfolders else []
        return {name: None for name in names if name.startswith(subfolders)} | written

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yields an empty folder to fill. Once its files are on disk, they take the place of the earlier result."""
        draft = self.path / f"{ASIDE}result"
        with explaining_write_errors(self.path, then="run again"):
            draft.mkdir()
            yield draft
            names = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
            names.sort(key=lambda name: name != EXPORT_RECORD)  # it shows what is missing if a crash stops the move
            for name in names:
                sync(draft / name)
            folders = {str(folder) for name in names for folder in Path(name).parents}
            in_the_way = [name for name in folders if (self.path / name).is_symlink() or (self.path / name).is_file()]
            if taken := self.taken([*names, *in_the_way]):
                raise TrainingError(
                    f"{self.path} holds {abridge(taken)}, which `trainloop {self.command}` did not write and will "
                    f"not replace. The whole result is in {move_to_free_name(draft, 'result')} instead."
                )
            self.remove(self.written())
            self.claim({name: checksum_of(draft / name) for name in names})
            for name in names:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).rename(self.path / name)
            for name in folders:
                sync(self.path / name)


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
            target = ResultFolder(path, command)
            if target.names_in_use() and not overwrite:
                raise UsageError(
                    f"{path} is not empty. Add --overwrite to replace what `trainloop {command}` wrote there, or "
                    "choose another --output-dir."
                )
            tidy(path)
            cleanup.callback(tidy, path)
            yield target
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
