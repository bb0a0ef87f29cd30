"""Writes an export's record, and replaces or removes an export without touching what the user keeps beside it."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import ASIDE, let_others_read, move_to_free_name, publishing, remove_folder, write_file
from trainloop.checkpoint.owned import OwnedFolder, Written
from trainloop.errors import UsageError
from trainloop.models.integrity import EXPORT_RECORD, RECORD_VERSION, file_checksum, read_record, verify_export
from trainloop.monitor.events import to_json

logger = logging.getLogger(__name__)


def write_record(draft: Path, record: dict[str, Any]) -> None:
    """Last of all, since it lists the files in `draft`."""
    names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
    weights = [name for name in names if name.endswith(".safetensors")]
    let_others_read(draft)
    contents = {"files": names, "checksums": {name: file_checksum(draft / name) for name in weights}}
    # An edit does not damage these, but makes them the user's.
    contents["as_written"] = {name: file_checksum(draft / name) for name in names if name not in weights}
    write_file(draft / EXPORT_RECORD, to_json({"format_version": RECORD_VERSION} | record | contents, indent=2))


class ExportFolder(OwnedFolder):
    """It is replaced as a whole, in one rename, so that it never holds half of a model."""

    def written(self) -> Written:
        record = read_record(self.path)
        return dict.fromkeys([EXPORT_RECORD, *record.get("files", [])]) | record.get("as_written", {})

    def fault(self) -> str | None:
        try:
            verify_export(self.path)
        except UsageError as fault:
            return str(fault)
        return None

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yields the folder to fill. Wherever it is unsure what is whose, the old one stays under another name."""
        with publishing(self.path) as draft:
            yield draft
            users_files = []
            if not self.path.is_symlink():
                with suppress(UsageError):  # the record is damaged
                    users_files = self.users_files()
            has_clash = any(os.path.lexists(draft / name) for name in users_files)
            if not has_clash:
                for name in users_files:
                    _carry_over(self.path / name, draft / name)
            if has_clash or self.path.is_symlink() or self.fault():
                _keep_as_earlier(self.path)

    def clear(self) -> None:
        """Remove the model, and the folder too unless it holds something of the user's."""
        if not (self.path / EXPORT_RECORD).exists():
            return
        if self.path.is_symlink() or self.fault() or self.users_files():
            with self.replacing():
                pass
        else:
            remove_folder(self.path)


@contextmanager
def exporting_into(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """For a folder that is the user's, and so stays in place."""
    staged = folder / f"{ASIDE}export"
    with publishing(staged, then="export again") as draft:
        yield draft
        write_record(draft, record)
    names = [path.name for path in staged.iterdir()]
    for name in ExportFolder(folder).taken(names):
        _keep_as_earlier(folder / name)
    for name in names:
        (staged / name).replace(folder / name)
    staged.rmdir()


def _keep_as_earlier(path: Path) -> None:
    kept = move_to_free_name(path, f"earlier-{path.name}")
    logger.warning("%s is not as trainloop left it, so it is kept as %s.", path, kept)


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
