"""The optimisers, and the schedule of the learning rate."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.groups import OptimizerSettings
from trainloop.errors import UsageError
from trainloop.models.device_setup import full_shape
from trainloop.models.loading import transformer_blocks
from trainloop.models.quantisation import import_bitsandbytes


class OptimizerSpec(ABC):
    """What the engines, the checkpoint and the memory plan need to know of an optimiser."""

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


class AdamW(OptimizerSpec):
    """torch's fused AdamW."""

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


class AdamW8bit(OptimizerSpec):
    """bitsandbytes' AdamW, which keeps each moment in a byte, with a scale for every 256 of them."""

    name = "adamw_8bit"
    state_bytes = state_bytes_elsewhere = 2 + 8 / 256
    saves_state_dict = True

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        settings, groups = self.settings, parameter_groups(model, self.settings.weight_decay)
        bitsandbytes = import_bitsandbytes("--optimizer adamw_8bit")
        return bitsandbytes.optim.AdamW8bit(groups, lr=settings.lr, betas=settings.betas, eps=settings.adam_eps)


class Muon(OptimizerSpec):
    """torch's Muon for the matrices in a model's blocks, with AdamW for the rest."""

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


class GivenOptimizer(OptimizerSpec):
    """One that the user's function builds from our parameter groups."""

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


OPTIMIZERS: dict[str, type[OptimizerSpec]] = {"adamw": AdamW, "adamw_8bit": AdamW8bit, "muon": Muon}


def choose_optimizer(config: Config) -> OptimizerSpec:
    if function := config.objects.behind(config.optim.optimizer):
        return GivenOptimizer(config.optim, function)
    return OPTIMIZERS[config.optim.optimizer](config.optim)


def learning_rate(
    step: int,
    total_steps: int,
    lr: float,
    *,
    warmup_steps: int = 10,
    lr_scheduler: str = "linear",
    min_lr: float = 0.0,
    decay_ratio: float = 0.2,
) -> float:
    """The rate of update `step`, counted from 1. It would be `min_lr` at step 0 and one step after the last."""
    if lr_scheduler not in ("linear", "cosine", "constant", "wsd"):
        raise UsageError(f"lr_scheduler is {lr_scheduler!r}. Use linear, cosine, constant or wsd.")
    warmup_steps = max(warmup_steps, 1)
    if step <= warmup_steps:
        share = step / warmup_steps
    elif lr_scheduler == "constant":
        share = 1.0
    elif lr_scheduler == "wsd":
        decay_steps = min(round(decay_ratio * total_steps), total_steps - warmup_steps)
        share = min(1.0, (total_steps + 1 - step) / (decay_steps + 1))
    else:
        progress = (step - warmup_steps) / (total_steps + 1 - warmup_steps)
        share = 1 - progress if lr_scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return min_lr + (lr - min_lr) * share
