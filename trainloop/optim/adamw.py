"""The optimiser."""

from typing import Any

import torch
from torch import nn

from trainloop.config.groups import OptimizerSettings
from trainloop.models.device_setup import full_shape

MOMENTS = ("exp_avg", "exp_avg_sq")


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms are not decayed, nor are the parameters that a module names in `undecayed`."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    exempt = {parameter for parameter in trained if len(full_shape(parameter)) <= 1}
    for module in model.modules():
        exempt.update(getattr(module, name) for name in getattr(module, "undecayed", ()))
    groups = [
        {"params": [parameter for parameter in trained if parameter not in exempt], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def adamw(model: nn.Module, settings: OptimizerSettings) -> torch.optim.AdamW:
    groups = parameter_groups(model, settings.weight_decay)
    return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.adam_eps, fused=True)


def step_unless(optimizer: Any, skip: torch.Tensor) -> None:
    """The fused kernel reads the flag on the device, as it does for a GradScaler. So the host need not wait for it."""
    optimizer.found_inf = skip.float()
    optimizer.step()
