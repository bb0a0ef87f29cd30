"""bitsandbytes' AdamW, which keeps each moment in a byte, with a scale for every 256 of them."""

import torch
from torch import nn

from trainloop.models.quantisation import import_bitsandbytes
from trainloop.optim.base import OptimizerSpec, parameter_groups


class AdamW8bit(OptimizerSpec):
    name = "adamw_8bit"
    state_bytes = state_bytes_elsewhere = 2 + 8 / 256
    saves_state_dict = True

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        settings, groups = self.settings, parameter_groups(model, self.settings.weight_decay)
        bitsandbytes = import_bitsandbytes("--optimizer adamw_8bit")
        return bitsandbytes.optim.AdamW8bit(groups, lr=settings.lr, betas=settings.betas, eps=settings.adam_eps)
