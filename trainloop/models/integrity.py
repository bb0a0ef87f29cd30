"""Checks an export against its record, so that damaged weights are never loaded as if they were whole."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import safe_open

from trainloop.config.files import read_json_object
from trainloop.errors import UsageError, reading

EXPORT_RECORD = "trainloop.json"
RECORD_VERSION = 1
RESTORE = "Copy it again. In a run's own folder, --resume exports afresh from the last checkpoint."
_KINDS = {"files": list, "checksums": dict, "chat": bool, "prompt_suffix": str, "base_model": str}
_KINDS |= {"format_version": int, "results": dict, "stages": list, "as_written": dict}


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and not any(folder.glob("*config.json"))


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a model that trainloop did not export."""
    path = folder / EXPORT_RECORD
    if not path.is_file():
        return {}
    record = read_json_object(path)
    wrong = [name for name, kind in _KINDS.items() if not isinstance(record.get(name, kind()), kind)]
    if not wrong and not all(isinstance(name, str) for name in record.get("files", [])):
        wrong = ["files"]
    if not isinstance(record.get("settings"), dict) or wrong:
        raise UsageError(f"{path} is damaged, in its {(wrong or ['settings'])[0]}. {RESTORE}")
    if record.get("format_version", 1) > RECORD_VERSION:
        raise UsageError(f"{path} has a format that this version does not know. Upgrade trainloop.")
    return record


def export_holding(folder: Path) -> Path:
    """The folder itself, unless it is a part of an export, as a classifier's adapter is."""
    if (folder / EXPORT_RECORD).is_file():
        return folder
    is_a_part = any(name.startswith(f"{folder.name}/") for name in read_record(folder.parent).get("files", []))
    return folder.parent if is_a_part else folder


def verify_export(folder: Path) -> None:
    """Only the weights must match their checksums, since people edit the other files on purpose."""
    record = read_record(folder)
    for name in record.get("files", []):
        path = folder / name
        if name == "README.md":
            continue
        if not path.is_file():
            raise UsageError(
                f"The export {folder} is damaged: {name} is missing. {RESTORE} "
                f'If you removed it on purpose, take it out of "files" in {EXPORT_RECORD}.'
            )
        with reading(path, f"The export is damaged. {RESTORE}"):
            status = path.stat()
            _verify_file(path, record.get("checksums", {}).get(name), (status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=1024)  # a run loads its model more than once
def _verify_file(path: Path, checksum: str | None, _version: tuple[int, int]) -> None:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt"):
            pass
    elif path.name.endswith("config.json"):
        read_json_object(path)
    elif path.stat().st_size == 0:
        raise UsageError(f"The export is damaged: {path} is empty. {RESTORE}")
    if checksum and file_checksum(path) != checksum:
        raise UsageError(
            f"The export is damaged: {path} does not match its checksum. {RESTORE} "
            f'If you changed the weights on purpose, delete "checksums" in {EXPORT_RECORD}.'
        )
