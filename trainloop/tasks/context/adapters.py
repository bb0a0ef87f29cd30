"""Where generated adapters go in the base model, and applying a different one to each row."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainloop.config.files import find_preset, read_json_object
from trainloop.config.groups import ModelSettings
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.models.lora.guard import has_suffix, plan_lora
from trainloop.tasks.context.hypernetwork import Factors, lora_scale

_MLP_OUTPUTS = ("down_proj", "mlp.c_proj", "fc2", "dense_4h_to_h")


def read_options(given: str | dict[str, Any] | None, overrides: dict[str, Any], skeleton: Any) -> dict[str, Any]:
    """The part of a LoRA config that applies here. The default target is the last matrix of each MLP."""
    options = read_json_object(find_preset("lora_configs", given)) if isinstance(given, str) else given or {}
    options = options | overrides
    names = [name for name, _ in skeleton.named_modules()]
    target = next((end for end in _MLP_OUTPUTS if any(has_suffix(name, [end]) for name in names)), _MLP_OUTPUTS[0])
    defaults = {"r": 8, "target_modules": [target], "lora_dropout": 0.0}
    if unknown := options.keys() - defaults.keys():
        raise UsageError(
            f"This task sets {abridge(sorted(unknown))} itself. Keep only {abridge(defaults)} in --lora-config."
        )
    if type(rate := options.get("lora_dropout", 0)) not in (int, float) or not 0 <= rate < 1:
        raise UsageError(f"lora_dropout in the LoRA config is {rate!r}. Give a number from 0 to below 1.")
    return defaults | options


def baseline_lora_options(settings: ModelSettings, skeleton: Any) -> str | dict[str, Any] | None:
    """The baseline's scale is 2 sqrt(r), unless its config gives an alpha."""
    given = settings.lora_config
    if settings.init_adapter or (isinstance(given, dict) and "lora_alpha" in given):
        return given
    options = read_options(given, settings.lora_overrides, skeleton)
    has_valid_rank = type(options["r"]) is int  # if not, the guard explains
    return options | {"lora_alpha": 2 * options["r"] ** 1.5 if has_valid_rank else 1}


class Targets:
    """The adapted modules: for each kind, its name in every layer."""

    def __init__(self, skeleton: Any, options: dict[str, Any]) -> None:
        self.options = options
        self.rank = options["r"]
        self.plan = plan_lora(skeleton, options)
        kinds = defaultdict(list)
        for name, module in skeleton.named_modules():
            if name in self.plan.targets.modules:
                if not isinstance(module, nn.Linear | Conv1D):
                    raise UsageError(f"A hypernetwork adapts only linear layers, and {name} is none. Drop that target.")
                self.transposed = isinstance(module, Conv1D)
                inputs, outputs = module.weight.shape if self.transposed else module.weight.shape[::-1]
                kinds[re.sub(r"\.\d+\.", ".N.", name), inputs, outputs].append(name)
        self.names = list(kinds.values())
        self.shapes = [(inputs, outputs) for _, inputs, outputs in kinds]
        if self.plan.targets.parameters or len(set(map(len, self.names))) != 1:
            raise UsageError(
                "A hypernetwork needs the same linear layers, of the same shapes, in each layer that it adapts. "
                "Choose other target_modules in --lora-config, such as o_proj."
            )
        self.layers = len(self.names[0])

    def check(self, generated: list[Factors]) -> None:
        """The LoRA guard: one context's factors, module by module, against the count made from the config."""
        found = {
            name: a[0, layer].numel() + b[0, layer].numel()
            for names, (a, b) in zip(self.names, generated, strict=True)
            for layer, name in enumerate(names)
        }
        expected = self.plan.counts
        wrong = [name for name in found.keys() | expected.keys() if found.get(name) != expected[name]]
        if wrong:
            raise TrainingError(
                f"LoRA guard: an adapter should have {self.plan.total:,} parameters, but the hypernetwork generates "
                f"{sum(found.values()):,}. These modules differ: {abridge(sorted(wrong))}."
            )

    def by_module(self, stacked: list[Factors]) -> dict[str, Factors]:
        return {
            name: (a, b)
            for names, factors in zip(self.names, stacked, strict=True)
            for name, a, b in zip(names, *(factor.unbind() for factor in factors), strict=True)
        }


class RowAdapters:
    """Hooks that are attached once, and do nothing until `use` and after `clear`."""

    def __init__(self, model: nn.Module, targets: Targets) -> None:
        self.targets = targets
        self.clear()
        for name, module in model.named_modules():
            if name in targets.plan.targets.modules:
                module.register_forward_hook(partial(self._add, name))

    def use(self, stacked: list[Factors], owners: Tensor) -> None:
        """`stacked` is from `Hypernetwork.with_shared`. `owners` is the context of each position in the batch."""
        rank, dtype = self.targets.rank, stacked[0][0].dtype
        active = nn.functional.one_hot(owners, stacked[0][0].shape[1] // rank)
        active[:, -1] = 1
        # One product over all contexts' ranks, with the others' masked, is cheaper than one product per context.
        self._scales = lora_scale(rank) * active.repeat_interleave(rank, dim=1).to(dtype)
        self._factors: dict[str, Factors] = self.targets.by_module(stacked)

    def clear(self) -> None:
        self._factors = {}

    def _add(self, name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self._factors:
            return output
        a, b = self._factors[name]
        rows = nn.functional.dropout(inputs[0].flatten(0, -2), self.targets.options["lora_dropout"], module.training)
        return output + (((rows @ a.T) * self._scales) @ b).view(output.shape).to(output.dtype)
