"""The optimiser and the learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from trainloop.config import Config
from trainloop.model.placement import full_shape

BETAS = (0.9, 0.999)
EPS = 1e-8
MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(config: Config, step: int, total_steps: int) -> float:
    """The rate of update `step`, from 1. It would reach --min-lr at step 0 and one step after the last."""
    warmup = max(config.warmup(total_steps), 1)
    if step <= warmup:
        share = step / warmup
    else:
        progress = (step - warmup) / (total_steps + 1 - warmup)
        shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        share = shares[config.lr_scheduler]
    return config.min_lr + (config.peak_lr - config.min_lr) * share


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms are not decayed, nor are the parameters that a module names in `undecayed`."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    exempt = {parameter for parameter in trained if len(full_shape(parameter)) <= 1}
    exempt |= {getattr(module, name) for module in model.modules() for name in getattr(module, "undecayed", ())}
    groups = [
        {"params": [p for p in trained if p not in exempt], "weight_decay": weight_decay},
        {"params": [p for p in trained if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def adamw(model: nn.Module, config: Config) -> torch.optim.AdamW:
    groups = parameter_groups(model, config.weight_decay)
    return torch.optim.AdamW(groups, lr=config.peak_lr, betas=BETAS, eps=EPS, fused=True)
