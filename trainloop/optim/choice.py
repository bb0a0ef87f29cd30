"""Picks the optimiser that the settings ask for."""

from trainloop.config.groups import OptimizerSettings
from trainloop.optim.adamw import AdamW
from trainloop.optim.base import OptimizerSpec


def choose_optimizer(settings: OptimizerSettings) -> OptimizerSpec:
    return AdamW(settings)
