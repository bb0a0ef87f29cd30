"""torch's Muon for the matrices in a model's blocks, with AdamW for the rest."""

from typing import Any

import torch
from torch import nn

from trainloop.models.loading import transformer_blocks
from trainloop.optim.adamw import AdamW
from trainloop.optim.base import OptimizerSpec, parameter_groups


class Muon(OptimizerSpec):
    name = "muon"
    state_names = ("momentum_buffer", *AdamW.state_names)
    state_bytes, state_bytes_elsewhere = 4, AdamW.state_bytes

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        settings = self.settings
        in_blocks = (parameter for block in transformer_blocks(model) for parameter in block.parameters())
        self._matrices = {parameter for parameter in in_blocks if parameter.dim() == 2}
        of_muon, of_adamw = [], []
        for group in parameter_groups(model, settings.weight_decay):
            of_muon.append(group | {"params": [each for each in group["params"] if each in self._matrices]})
            of_adamw.append(group | {"params": [each for each in group["params"] if each not in self._matrices]})
        optimizers: list[torch.optim.Optimizer] = []
        if of_muon := [group for group in of_muon if group["params"]]:
            # Its updates then have the size of AdamW's, so that one rate serves both.
            optimizers.append(torch.optim.Muon(of_muon, lr=settings.lr, adjust_lr_fn="match_rms_adamw"))
        if of_adamw := [group for group in of_adamw if group["params"]]:
            optimizers.append(torch.optim.AdamW(of_adamw, lr=settings.lr, betas=settings.betas, eps=settings.adam_eps))
        return _Together(optimizers)

    def state_names_of(self, parameter: nn.Parameter) -> tuple[str, ...]:
        return ("momentum_buffer",) if parameter in self._matrices else AdamW.state_names


class _Together(torch.optim.Optimizer):
    """Several optimisers as one, which owns their groups and their state."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})
        self._optimizers = optimizers

    def step(self, closure: Any = None) -> Any:
        groups = iter(self.param_groups)  # loading a state dict replaces them
        for optimizer in self._optimizers:
            optimizer.param_groups, optimizer.state = [next(groups) for _ in optimizer.param_groups], self.state
            optimizer.step()
