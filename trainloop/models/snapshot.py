"""Undoes what a run does to a user's model object. Its modules and parameters stay the same objects."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

_ABSENT = object()


class Snapshot:
    """A model's modules, configs and parameters as they are now. Of the weights it keeps only the `copied` ones."""

    def __init__(self, model: nn.Module, copied: Collection[nn.Parameter] = ()) -> None:
        modules = list(model.modules())
        configs = [vars(module)["config"] for module in modules if hasattr(vars(module).get("config"), "__dict__")]
        self.attributes = [(holder, _with_own_dicts(vars(holder))) for holder in (*modules, *configs)]
        self.flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
        self.places = {parameter: (parameter.device, parameter.dtype) for parameter in model.parameters()}
        self.values = {parameter: parameter.detach().to("cpu", copy=True) for parameter in copied}

    def forget_unchanged(self) -> None:
        """From now on `restore` undoes only the changes so far, and leaves those that the user makes later."""
        for holder, before in self.attributes:
            now = vars(holder)
            for name in before.keys() | now.keys():
                if _is_same(before.setdefault(name, _ABSENT), now.get(name, _ABSENT)):
                    del before[name]
        self.flags = {each: trains for each, trains in self.flags.items() if each.requires_grad != trains}
        self.values = {
            each: old for each, old in self.values.items() if not torch.equal(old, each.to("cpu", old.dtype))
        }

    def restore_flags(self) -> None:
        for parameter, trains in self.flags.items():
            parameter.requires_grad_(trains)

    def restore(self) -> None:
        for holder, before in self.attributes:
            for name, value in _with_own_dicts(before).items():
                if value is _ABSENT:
                    vars(holder).pop(name, None)
                else:
                    vars(holder)[name] = value
        self.restore_flags()
        for parameter, (device, dtype) in self.places.items():
            parameter.grad = None
            parameter.data = parameter.data.to(device, dtype)
        for parameter, value in self.values.items():
            if value.shape == parameter.shape:
                parameter.data.copy_(value)  # where it lies, since a CPU's kernels round by a tensor's alignment
            else:  # embeddings that have grown
                parameter.data = value.to(parameter.device, copy=True)


def _with_own_dicts(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module keeps its submodules, parameters and hooks in dicts, which it changes in place."""
    return {name: copy.copy(value) if isinstance(value, dict) else value for name, value in attributes.items()}


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(first[name] is second[name] for name in first)
    return first is second
