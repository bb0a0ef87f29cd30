"""A checkpoint's manifest, and the checksums that it holds of the tensor files beside it.

docs/checkpoints.md describes the format. It is a promise: every later version must read it.
"""

import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import write_file
from trainloop.config.migrations import upgraded_manifest
from trainloop.errors import UsageError
from trainloop.models.integrity import file_checksum

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

Manifest = dict[str, Any]


class Damaged(Exception):
    """A checkpoint that does not match its checksums."""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION} | manifest
    write_file(folder / MANIFEST, json.dumps(content | {"sha256": _manifest_checksum(content)}))


def read_manifest(folder: Path) -> Manifest:
    """Its entries have today's names, whichever format the checkpoint has."""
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
    if any(Path(name).name != name for name in manifest["files"]):
        raise Damaged(f"{MANIFEST} names a file outside its folder")
    if version > 1 and not _holds_each_element_once(manifest):
        raise Damaged(f"the spans in {MANIFEST} do not cover each parameter once")
    return upgraded_manifest(manifest)


def _holds_each_element_once(manifest: Manifest) -> bool:
    spans = defaultdict(list)
    for file in manifest["files"].values():
        for key, (start, stop) in file["spans"].items():
            spans[key].append((start, stop))
    for key, shape in manifest["shapes"].items():
        ordered = sorted(spans.pop(key, []))
        starts, stops = [start for start, _ in ordered], [stop for _, stop in ordered]
        if [*starts, math.prod(shape)] != [0, *stops]:
            return False
    return not spans


def verify_checkpoint(folder: Path, rank: int = 0, world_size: int = 1) -> Manifest:
    """Each rank verifies its part of the files. On the layout that saved them, those are the ones it will read."""
    manifest = read_manifest(folder)
    has_same_ranks = manifest["layout"]["world_size"] == world_size
    for number, (name, expected) in enumerate(manifest["files"].items()):
        verifier = expected["rank"] if has_same_ranks and "rank" in expected else number % world_size
        if world_size == 1 or verifier == rank:
            _verify_file(folder / name, expected)
    return manifest


def _verify_file(path: Path, expected: dict[str, Any]) -> None:
    try:
        if not path.is_file() or path.stat().st_size != expected["bytes"]:
            raise Damaged(f"{path.name} is missing or has the wrong size")
        if file_checksum(path) != expected["sha256"]:
            raise Damaged(f"{path.name} does not match its checksum")
    except PermissionError:  # it may well be whole, so no earlier one is to take its place
        raise UsageError(f"Cannot read {path}: permission denied. Have its owner run chmod a+r on it.") from None
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read: {error.strerror}") from None


def _manifest_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
