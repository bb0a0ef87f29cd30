"""Picks the optimiser that the settings ask for."""

from trainloop.config.config import Config
from trainloop.optim.base import AdamW, AdamW8bit, GivenOptimizer, Muon, OptimizerSpec

OPTIMIZERS: dict[str, type[OptimizerSpec]] = {"adamw": AdamW, "adamw_8bit": AdamW8bit, "muon": Muon}


def choose_optimizer(config: Config) -> OptimizerSpec:
    if function := config.objects.behind(config.optim.optimizer):
        return GivenOptimizer(config.optim, function)
    return OPTIMIZERS[config.optim.optimizer](config.optim)
