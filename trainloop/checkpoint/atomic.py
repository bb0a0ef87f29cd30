"""Writes that a crash cannot leave half done: written aside, synced, then renamed into place."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from trainloop.errors import TrainingError

ASIDE = ".unfinished-"  # whatever has this prefix can be deleted


def aside(path: Path) -> Path:
    return path.with_name(ASIDE + path.name)


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        cause = "the disk is full" if full else str(error)
        fix = "Free some space" if full else "Put that right"
        raise TrainingError(
            f"Cannot write {path}: {cause}. Earlier checkpoints are whole. {fix} and run again with --resume."
        ) from None


def write_file(path: Path, content: str) -> None:
    with explaining_write_errors(path):
        aside(path).write_text(content, encoding="utf-8", errors="replace")
        _sync(aside(path))
        aside(path).replace(path)
        _sync(path.parent)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. Once it is on disk, it takes the place of `folder`."""
    draft = aside(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with explaining_write_errors(folder):
            draft.mkdir(parents=True)
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            old = _set_aside(folder)
            draft.rename(folder)
            _sync(folder.parent)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renamed first, so that a crash cannot leave part of it under its own name."""
    shutil.rmtree(_set_aside(folder), ignore_errors=True)


def _set_aside(folder: Path) -> Path:
    old = folder.with_name(f"{ASIDE}old-{folder.name}")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    return old


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
