"""Keeps a frozen base model in memory from one run of a process to the next."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_ALIGNMENT = 64  # of the tensors that torch allocates
_kept: list[dict[str, Any]] = []  # it has an entry while models are being kept


def start_keeping_models() -> None:
    """For the rest of this process."""
    if not _kept:
        _kept.append({})


@contextmanager
def keeping_models() -> Iterator[None]:
    start_keeping_models()
    try:
        yield
    finally:
        _kept.clear()


def kept_or_read(key: str, read: Callable[[], tuple[Any, list[nn.Parameter], Any]]) -> tuple[Any, Any]:
    """`read` gives a model, those of its weights that no run changes, and any facts. Its copies share those weights."""
    if not _kept:
        model, _, facts = read()
        return model, facts
    if key not in _kept[0]:
        _kept[0].clear()  # first, or two would be in memory
        _kept[0][key] = read()
    model, shared, facts = _kept[0][key]
    copies = {id(weight): weight for weight in shared}
    for weight in model.parameters():
        if id(weight) not in copies and weight.data_ptr() % _ALIGNMENT:
            copies[id(weight)] = _copy_as_misaligned(weight)
    return copy.deepcopy(model, copies), facts


def _copy_as_misaligned(weight: nn.Parameter) -> nn.Parameter:
    """A weight that is mapped from its file may start at any address, and a CPU's products round by the address."""
    offset = weight.data_ptr() % _ALIGNMENT // weight.itemsize
    room = weight.new_empty(offset + weight.numel())[offset:]
    return nn.Parameter(room.view_as(weight).copy_(weight.detach()), weight.requires_grad)
