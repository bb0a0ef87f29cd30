"""An optimiser that the user's function builds from our parameter groups."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainloop.config.groups import OptimizerSettings
from trainloop.errors import UsageError
from trainloop.optim.base import OptimizerSpec, parameter_groups


class GivenOptimizer(OptimizerSpec):
    name = "given"
    state_bytes = state_bytes_elsewhere = 8  # a guess
    saves_state_dict = True

    def __init__(self, settings: OptimizerSettings, make: Callable[[list[dict[str, Any]]], Any]) -> None:
        super().__init__(settings)
        self.make = make

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        settings = self.settings
        groups = parameter_groups(model, settings.weight_decay)
        trained = {parameter for group in groups for parameter in group["params"]}
        optimizer = self.make([group | {"lr": settings.lr} for group in groups])
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"optimizer= returns a {type(optimizer).__name__}. Return a torch.optim.Optimizer.")
        if {parameter for group in optimizer.param_groups for parameter in group["params"]} != trained:
            raise UsageError("optimizer= holds other parameters than it was given. Hand it all of the groups.")
        if not any(group["lr"] == settings.lr for group in optimizer.param_groups):
            raise UsageError(f"No group of optimizer= has the run's rate, {settings.lr}. Keep the groups' `lr`.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UsageError("LBFGS would run each update several times, which the loop does not. Choose another.")
        declared = inspect.signature(type(optimizer)).parameters
        for name in declared.keys() & optimizer.defaults.keys() & {"lr", "weight_decay"}:
            value = optimizer.defaults[name]
            is_used = any(group[name] == value for group in optimizer.param_groups)
            if not is_used and value != declared[name].default:  # torch lets a group's value win in silence
                raise UsageError(
                    f"optimizer= sets {name}={value}, which each group overrules. Give it to train() instead."
                )
        for group in optimizer.param_groups:
            group["share_of_lr"] = float(group["lr"]) / settings.lr
        self.name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        return optimizer
