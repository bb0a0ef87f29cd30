"""A checkpoint's tensor files. Under every engine a rank holds one slice of each flattened tensor, and saves that.

torch.distributed.checkpoint would take ZeRO's flat fragments only through a planner of our own, and has no checksums.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn

from trainloop.checkpoint.atomic import sync
from trainloop.checkpoint.format import read_manifest
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.models.device_setup import full_shape
from trainloop.models.integrity import file_checksum
from trainloop.models.model import Model
from trainloop.models.parts import tower_pattern

BYTES_PER_FILE = 2**28  # bounds what a rank copies from its device at a time, beyond its largest piece

_STATE_DICT = "state_dict"


def stable_key(name: str) -> str:
    """A parameter's name without what peft's wrapper adds to it."""
    name = re.sub(r"^model\.base_model\.model\.", "model.", name)
    return re.sub(r"(\.(lora_\w+|modules_to_save|trainable_tokens_delta))\.default\b", r"\1", name)


@dataclass
class Piece:
    """Some elements of one parameter."""

    key: str
    span: range  # of the flattened parameter
    tensors: dict[str, Tensor]  # on the CPU, by kind: "weight", or a name of the optimiser's state


def write_pieces(folder: Path, pieces: Iterable[Piece], rank: int) -> dict[str, dict[str, Any]]:
    """Returns the manifest's entries for the files, once they are on disk."""
    files = {}
    for number, group in enumerate(_in_groups(pieces)):
        path = folder / f"tensors-{rank:05d}-{number:05d}.safetensors"
        safetensors.torch.save_file(
            {f"{kind}/{piece.key}": tensor.contiguous() for piece in group for kind, tensor in piece.tensors.items()},
            path,
        )
        sync(path)  # on a shared disk, only the machine that wrote a file can do this
        spans = {piece.key: [piece.span.start, piece.span.stop] for piece in group if piece.span}
        files[path.name] = {"bytes": path.stat().st_size, "sha256": file_checksum(path), "rank": rank, "spans": spans}
        group.clear()
    return files


def _in_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += sum(tensor.nbytes for tensor in piece.tensors.values())
        if size >= BYTES_PER_FILE:
            yield group
            group, size = [], 0
    if group:
        yield group


@dataclass
class _Place:
    path: Path
    name: str  # in the file
    span: range


class TensorReader:
    """Reads any slice of a flattened parameter, and opens only the files that hold some of it."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.shapes: dict[str, list[int]] = manifest.get("shapes", {})
        self._places: dict[tuple[str, str], list[_Place]] = defaultdict(list)
        for name, file in manifest["files"].items():
            if manifest["format_version"] == 1:
                self._index_whole_tensors(folder / name)
                continue
            for key, span in file["spans"].items():
                for kind in ("weight", *manifest["optimizer"]["state"]):
                    self._places[kind, key].append(_Place(folder / name, f"{kind}/{key}", range(*span)))

    def _index_whole_tensors(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                kind, _, parameter = name.partition("/")
                key, shape = stable_key(parameter), file.get_slice(name).get_shape()
                self.shapes[key] = shape
                self._places[kind, key].append(_Place(path, name, range(math.prod(shape))))

    def read(self, kind: str, key: str, span: range) -> Tensor:
        """Flat."""
        parts = [torch.empty(0)]
        for place in sorted(self._places[kind, key], key=lambda place: place.span.start):
            start, stop = max(span.start, place.span.start), min(span.stop, place.span.stop)
            if start < stop:
                with safe_open(place.path, "pt") as file:  # it maps the file, so only what is used gets read
                    stored = file.get_tensor(place.name).flatten()
                parts.append(stored[start - place.span.start : stop - place.span.start])
        return torch.cat(parts)

    def whole(self, kind: str, key: str) -> Tensor:
        shape = self.shapes[key]
        return self.read(kind, key, range(math.prod(shape))).view(shape)


def take_apart(value: Any, tensors: list[Tensor]) -> Any:
    """An optimiser's `state_dict()` without pickling: as JSON that refers to the `tensors`, which it adds to."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, dict):
        return {"dict": [[key, take_apart(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [take_apart(item, tensors) for item in value]}
    if not isinstance(value, int | float | str | None):
        raise TrainingError(f"The optimiser's state holds a {type(value).__name__}, which no checkpoint can store.")
    return {"value": value}


def as_piece(number: int, tensor: Tensor) -> Piece:
    return Piece(str(number), range(0), {_STATE_DICT: tensor.detach().to("cpu", copy=True)})


def put_together(stored: Any, folder: Path, files: list[str]) -> Any:
    tensors: dict[str, Tensor] = {}
    for name in files:
        with safe_open(folder / name, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys() if key.startswith(f"{_STATE_DICT}/")}  # noqa: SIM118

    def build(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind == "tensor":
            return tensors[f"{_STATE_DICT}/{content}"].clone()
        if kind == "dict":
            return {key: build(item) for key, item in content}
        if kind == "value":
            return content
        return (list if kind == "list" else tuple)(map(build, content))

    return build(stored)


def trained_parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    """By their keys in a checkpoint: a pretrained model's are `model.…`, under whatever name the task keeps it."""
    owners = [name for name, child in task.named_children() if isinstance(child, Model)]
    names = {name: parameter for name, parameter in task.named_parameters() if parameter.requires_grad}
    keys: dict[str, nn.Parameter] = {}
    for name, parameter in names.items():
        owner, _, rest = name.partition(".")
        is_taken = rest in names or rest in keys
        keys[rest if owner in owners and not is_taken else name] = parameter
    return {stable_key(key): parameter for key, parameter in keys.items()}


def open_for(task: nn.Module, folder: Path) -> TensorReader:
    """Refuses a checkpoint that holds other parameters than the task trains."""
    saved = TensorReader(folder)
    expected = {key: list(full_shape(parameter)) for key, parameter in trained_parameters(task).items()}
    # Early runs counted a tower among the trained parameters, although it never got a gradient.
    towers = [tower_pattern(child.skeleton) for child in task.children() if isinstance(child, Model)]
    in_towers = {key for key in saved.shapes for tower in towers if tower and re.fullmatch(rf"model\.{tower}", key)}
    differences = [
        f"{key} (saved: {saved.shapes.get(key, 'none')}, needed: {expected.get(key, 'none')})"
        for key in sorted(saved.shapes.keys() - in_towers | expected.keys())
        if saved.shapes.get(key) != expected.get(key)
    ]
    if differences:
        raise UsageError(
            f"{folder} does not hold the parameters that this run trains: "
            f"{abridge(differences, 4)}. Use the model and the LoRA config that it was saved with."
        )
    return saved
