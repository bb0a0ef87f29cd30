"""Writes that a crash cannot leave half done: written aside, synced, then renamed into place. None follows a link."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from trainloop.errors import TrainingError, is_disk_full

ASIDE = ".unfinished-"  # whatever has this prefix is `tidy`'s to deal with
_REPLACED = ASIDE + "old-"  # a whole folder, while another takes its place
_REMOVED = ASIDE + "removed-"
RESUME = "run again with --resume; earlier checkpoints are whole"


def aside(path: Path) -> Path:
    return path.with_name(ASIDE + path.name)


@contextmanager
def explaining_write_errors(path: Path, then: str = RESUME) -> Iterator[None]:
    try:
        yield
    except (TrainingError, BrokenPipeError):
        raise
    except Exception as error:
        if is_disk_full(error):
            raise TrainingError(f"Cannot write {path}: the disk is full. Free some space and {then}.") from None
        if isinstance(error, OSError | SafetensorError) or "(os error" in str(error):
            raise TrainingError(f"Cannot write {path}: {error}. Put that right and {then}.") from None
        raise


def write_file(path: Path, content: bytes | str | Iterable[str], then: str = RESUME) -> None:
    with explaining_write_errors(path, then):
        delete(aside(path))
        with aside(path).open("x", encoding="utf-8", errors="replace") as file:
            if isinstance(content, bytes):
                file.buffer.write(content)
            else:
                file.writelines([content] if isinstance(content, str) else content)
        sync(aside(path))
        aside(path).replace(path)
        sync(path.parent)


@contextmanager
def publishing(folder: Path, then: str = RESUME) -> Iterator[Path]:
    """Yields an empty folder to fill. Once it is on disk, it takes the place of `folder`."""
    draft, old = aside(folder), folder.with_name(_REPLACED + folder.name)
    try:
        with explaining_write_errors(folder, then):
            _finish_replacing(old)
            delete(draft)
            draft.mkdir(parents=True)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                if not path.is_symlink() and (path.is_file() or path.is_dir()):
                    sync(path)
            if os.path.lexists(folder):
                folder.rename(old)
            draft.rename(folder)
            sync(folder.parent)
    finally:
        with suppress(OSError):  # the next start tries again
            _finish_replacing(old)
            delete(draft)


def _finish_replacing(old: Path) -> None:
    """Between its two renames, the old folder is the only whole one."""
    folder = old.with_name(old.name.removeprefix(_REPLACED))
    if os.path.lexists(old) and os.path.lexists(folder):
        remove_folder(old)
    elif os.path.lexists(old):
        old.rename(folder)


def tidy(folder: Path) -> None:
    """Undo whatever a crash has interrupted in it."""
    for old in list(folder.glob(f"{_REPLACED}*")):
        _finish_replacing(old)
    for path in list(folder.glob(f"{ASIDE}*")):
        delete(path)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a crash cannot leave part of it under its own name."""
    removed = folder.with_name(_REMOVED + folder.name)
    delete(removed)
    folder.rename(removed)
    delete(removed)


def delete(path: Path) -> None:
    """Of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def move_to_free_name(path: Path, name: str) -> Path:
    """To `name` in the same folder or, if that is taken, to it with the first number behind it that is not."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return path.rename(next(free for free in map(path.with_name, names) if not os.path.lexists(free)))


def let_others_read(draft: Path) -> None:
    """safetensors lets only the owner read its files. The folder, which was just made, shows what the umask allows."""
    for file in draft.rglob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            file.chmod(draft.stat().st_mode & 0o666)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
