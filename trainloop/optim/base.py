"""What the engines, the checkpoint and the memory plan need to know of an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config.groups import OptimizerSettings
from trainloop.models.device_setup import full_shape


class OptimizerSpec(ABC):
    name: str
    state_names: tuple[str, ...] = ()  # the tensors that it keeps in a parameter's shape, so that ranks can share them
    saves_state_dict = False  # for state of any other kind, which every rank then holds whole
    state_bytes: float  # for one trained number in a matrix of the model's layers
    state_bytes_elsewhere: float  # for any other

    def __init__(self, settings: OptimizerSettings) -> None:
        self.settings = settings

    @abstractmethod
    def build(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def state_names_of(self, parameter: nn.Parameter) -> tuple[str, ...]:
        return self.state_names

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged."""
        return {"adam_constants": [*self.settings.betas, self.settings.adam_eps]}

    def step_unless(self, optimizer: Any, skip: Tensor) -> None:
        if not skip:
            optimizer.step()

    def set_step_count(self, states: Iterable[dict[str, Any]], applied_updates: int) -> None:
        """On a resume, for an optimiser that counts its steps."""
        for state in states:
            if isinstance(state.get("step"), Tensor):
                state["step"].fill_(applied_updates)
            elif "step" in state:
                state["step"] = applied_updates


def load_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """This run's settings stay, although torch stores them with the state."""
    settings: list[dict[str, Any]] = [
        {name: group[name] for name in ("weight_decay", "betas", "eps", "momentum", "share_of_lr") if name in group}
        for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(state_dict)
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)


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
