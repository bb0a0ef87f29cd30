"""Writes an export's record, and replaces or removes an export without touching what the user keeps beside it."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import ASIDE, free_name, let_others_read, publishing, remove_folder, write_file
from trainloop.errors import UsageError
from trainloop.models.integrity import EXPORT_RECORD, RECORD_VERSION, file_checksum, read_record, verify_export
from trainloop.monitor.metrics import to_json

logger = logging.getLogger(__name__)


def write_record(draft: Path, record: dict[str, Any]) -> None:
    """Last of all, since it lists the files in `draft`."""
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
    weights = [name for name in names if name.endswith(".safetensors")]
    let_others_read(draft)
    contents = {"files": names, "checksums": {name: file_checksum(draft / name) for name in weights}}
    write_file(draft / EXPORT_RECORD, to_json({"format_version": RECORD_VERSION} | record | contents, indent=2))


def fault_in_export(folder: Path) -> str | None:
    try:
        verify_export(folder)
    except UsageError as fault:
        return str(fault)
    return None


@contextmanager
def replacing_export(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Yields the folder to write the model into."""
    with _keeping_users_files(folder) as draft:
        yield draft
        write_record(draft, record)


@contextmanager
def exporting_into(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """For a folder that is the user's: it stays in place, and only files of the same names are replaced."""
    staged = folder / f"{ASIDE}export"
    with publishing(staged, then="export again") as draft:
        yield draft
        write_record(draft, record)
    for path in list(staged.iterdir()):
        path.replace(folder / path.name)
    staged.rmdir()


def remove_export(folder: Path) -> None:
    if not (folder / EXPORT_RECORD).exists():
        return
    if _is_as_recorded(folder) and not _users_files(folder):
        remove_folder(folder)
        return
    with _keeping_users_files(folder):
        pass


@contextmanager
def _keeping_users_files(folder: Path) -> Iterator[Path]:
    """Wherever it is unsure what is whose, the old folder stays whole under another name."""
    with publishing(folder) as draft:
        yield draft
        users_files = _users_files(folder)
        has_clash = any(os.path.lexists(draft / name) for name in users_files)
        is_unsure = has_clash or not _is_as_recorded(folder)
        if not has_clash:
            for name in users_files:
                _carry_over(folder / name, draft / name)
        if is_unsure:
            kept = folder.rename(free_name(folder.with_name(f"earlier-{folder.name}")))
            logger.warning("%s is not as trainloop left it, so it is kept as %s.", folder, kept)


def _is_as_recorded(folder: Path) -> bool:
    return not folder.is_symlink() and fault_in_export(folder) is None


def _users_files(folder: Path) -> list[Path]:
    """Links and empty folders count too. Empty if the record cannot say."""
    if folder.is_symlink():
        return []
    try:
        ours = {Path(name) for name in [*read_record(folder).get("files", []), EXPORT_RECORD]}
    except UsageError:
        return []
    leaves = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir() or not any(path.iterdir())]
    return [path.relative_to(folder) for path in leaves if path.relative_to(folder) not in ours]


def _carry_over(source: Path, target: Path) -> None:
    """The source stays until the new folder is in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
    else:
        try:
            os.link(source, target)  # it may be a large converted model
        except OSError:
            shutil.copy2(source, target)
