"""torch's fused AdamW."""

from typing import Any

import torch
from torch import Tensor, nn

from trainloop.optim.base import OptimizerSpec, parameter_groups


class AdamW(OptimizerSpec):
    name = "adamw"
    state_names = ("exp_avg", "exp_avg_sq")
    state_bytes = state_bytes_elsewhere = 8

    def build(self, model: nn.Module) -> torch.optim.AdamW:
        settings = self.settings
        groups = parameter_groups(model, settings.weight_decay)
        return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.adam_eps, fused=True)

    def step_unless(self, optimizer: Any, skip: Tensor) -> None:
        """The fused kernel reads the flag on the device, as it does for a GradScaler. So the host need not wait."""
        if skip.is_mps:  # Apple's kernel is not known to take one
            super().step_unless(optimizer, skip)
            return
        optimizer.found_inf = skip.float()
        optimizer.step()
