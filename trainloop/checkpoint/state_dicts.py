"""Stores an optimiser's whole `state_dict()` without pickling: its tensors in files, and the rest as JSON."""

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from trainloop.checkpoint.tensors import Piece
from trainloop.errors import TrainingError

_KIND = "state_dict"


def take_apart(value: Any, tensors: list[Tensor]) -> Any:
    """As JSON that refers to the `tensors`, which it adds to."""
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
    return Piece(str(number), range(0), {_KIND: tensor.detach().to("cpu", copy=True)})


def put_together(stored: Any, folder: Path, files: list[str]) -> Any:
    tensors: dict[str, Tensor] = {}
    for name in files:
        with safetensors.safe_open(folder / name, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys() if key.startswith(f"{_KIND}/")}  # noqa: SIM118

    def build(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind == "tensor":
            return tensors[f"{_KIND}/{content}"].clone()
        if kind == "dict":
            return {key: build(item) for key, item in content}
        if kind == "value":
            return content
        return (list if kind == "list" else tuple)(map(build, content))

    return build(stored)
