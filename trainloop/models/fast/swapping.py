"""Gives a module another forward by swapping its class, and puts the class back."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import nn


def own_class(module: nn.Module) -> Any:
    """The class that the model gave it."""
    return getattr(type(module), "replaces", type(module))


def swap_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` finds the module's own as `self.replaces.forward`."""
    module.__class__ = _with_forward(own_class(module), forward)


@cache
def _with_forward(kind: Any, forward: Callable[..., Any]) -> type[Any]:
    return type(kind.__name__, (kind,), {"forward": forward, "replaces": kind})


def restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        if "replaces" in vars(type(module)):  # else it is the model's own, or FSDP's around one of ours
            module.__class__ = own_class(module)


def hooks_of(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The modules' own dicts, which show later hooks too. A way around a module's call would pass over these."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [getattr(module, kind) for module in modules for kind in kinds]
