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

from trainloop.checkpoint.atomic import publishing, write_file
from trainloop.errors import UsageError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BYTES_PER_FILE = 2**26  # bounds what the writing rank holds, beyond the largest single tensor

Manifest = dict[str, Any]


class Damaged(Exception):
    """A checkpoint that does not match its checksums."""


def write_checkpoint(folder: Path, tensors: Iterable[tuple[str, Tensor]], manifest: Manifest) -> None:
    with publishing(folder) as draft:
        files = {}
        for number, group in enumerate(_in_groups(tensors)):
            name = f"tensors-{number:05d}.safetensors"
            safetensors.torch.save_file(group, draft / name)
            files[name] = {"bytes": (draft / name).stat().st_size, "sha256": _file_checksum(draft / name)}
            group.clear()
        write_manifest(draft, manifest | {"files": files})


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION} | manifest
    write_file(folder / MANIFEST, json.dumps(content | {"sha256": _manifest_checksum(content)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has checkpoint format {version}, and this trainloop reads formats up to {FORMAT_VERSION}. "
            "Upgrade trainloop to resume it."
        )
    if manifest.pop("sha256", None) != _manifest_checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    return manifest


def verify_checkpoint(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.is_file() or path.stat().st_size != expected["bytes"]:
            raise Damaged(f"{name} is missing or has the wrong size")
        if _file_checksum(path) != expected["sha256"]:
            raise Damaged(f"{name} does not match its checksum")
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


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
