"""One checkpoint on disk: whole tensors in safetensors files, and a manifest with their checksums.

docs/checkpoints.md describes the format. It is a promise: every later version must read it.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import safe_open
from torch import Tensor

from trainloop.checkpoint.atomic import let_others_read, publishing, write_file
from trainloop.checkpoint.state import TrainState
from trainloop.errors import UsageError
from trainloop.models.integrity import file_checksum
from trainloop.models.memory.budget import Budget

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BYTES_PER_FILE = 2**26  # bounds what the writing rank holds, beyond the largest single tensor

Manifest = dict[str, Any]
_KINDS: dict[str, Any] = dict.fromkeys(("files", "settings", "data", "identity", "layout"), dict)
_KINDS |= {"total_steps": int, "timed": bool, "loss_scale": dict | None}


class Damaged(Exception):
    """A checkpoint that does not match its checksums."""


def write_checkpoint(folder: Path, tensors: Iterable[tuple[str, Tensor]], manifest: Manifest) -> None:
    with publishing(folder) as draft:
        files = {}
        for number, group in enumerate(_in_groups(tensors)):
            name = f"tensors-{number:05d}.safetensors"
            safetensors.torch.save_file(group, draft / name)
            files[name] = {"bytes": (draft / name).stat().st_size, "sha256": file_checksum(draft / name)}
            group.clear()
        let_others_read(draft)
        write_manifest(draft, manifest | {"files": files})


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION} | manifest
    write_file(folder / MANIFEST, json.dumps(content | {"sha256": _manifest_checksum(content)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has checkpoint format {version}, and this trainloop reads formats up to {FORMAT_VERSION}. "
            "Upgrade trainloop to resume it."
        )
    if manifest.pop("sha256", None) != _manifest_checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if not _is_well_formed(manifest):
        raise Damaged(f"{MANIFEST} lacks entries, or has some of the wrong kind")
    return manifest


def _is_well_formed(manifest: Manifest) -> bool:
    try:
        state = TrainState(**manifest["state"])
        budgets = [Budget(**budget) for budget in manifest["budgets"]]
        return (
            all(isinstance(manifest[name], kind) for name, kind in _KINDS.items())
            and isinstance(manifest.get("task", {}), dict)
            and state.is_well_formed()
            and len(budgets) == manifest["layout"]["world_size"]
            and all(
                Path(name).name == name and {"bytes", "sha256"} <= file.keys()
                for name, file in manifest["files"].items()
            )
        )
    except (KeyError, TypeError, AttributeError):
        return False


def verify_checkpoint(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        path = folder / name
        try:
            if not path.is_file() or path.stat().st_size != expected["bytes"]:
                raise Damaged(f"{name} is missing or has the wrong size")
            if file_checksum(path) != expected["sha256"]:
                raise Damaged(f"{name} does not match its checksum")
        except PermissionError:  # it may well be whole, so no earlier one is to take its place
            raise UsageError(f"Cannot read {path}: permission denied. Have its owner run chmod a+r on it.") from None
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from None
    return manifest


class TensorReader:
    """Reads one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._paths: dict[str, Path] = {}
        for name in read_manifest(folder)["files"]:
            with safe_open(folder / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    self.shapes[key], self._paths[key] = file.get_slice(key).get_shape(), folder / name

    def __getitem__(self, key: str) -> Tensor:
        with safe_open(self._paths[key], "pt") as file:
            return file.get_tensor(key)


def _in_groups(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        group[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= BYTES_PER_FILE:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _manifest_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
