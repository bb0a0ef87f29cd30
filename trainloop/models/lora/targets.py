"""Works out which modules and parameters a LoRA config names, from the model alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import conversion_mapping
from transformers.pytorch_utils import Conv1D

from trainloop.errors import UsageError, abridge, suggest
from trainloop.models.loading import name_of

ALL_LINEAR = "all-linear"

# These families once had a Linear per expert and now fuse them. peft still takes the old names, and adapts
# the fused parameter instead; a parameter that fuses two layers gets twice the rank.
_FUSED_EXPERTS = {
    "mixtral": {"gate.weight": ["gate"], "gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]},
    "qwen2_moe": {"gate.weight": ["gate"], "gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]},
}


@dataclass
class Targets:
    modules: list[str] = field(default_factory=list)
    parameters: dict[str, int] = field(default_factory=dict)  # name -> how many layers it fuses
    matches: dict[str, int] = field(default_factory=dict)  # each name in the config -> how much it matched


def has_suffix(name: str, suffixes: Iterable[str]) -> bool:
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in suffixes)


def matches(name: str, pattern: str | Iterable[str] | None) -> bool:
    """A string is a regular expression for the whole name; a list holds endings of names."""
    if isinstance(pattern, str):
        try:
            return re.fullmatch(pattern, name) is not None
        except re.error as error:
            raise UsageError(f"{pattern!r} in the LoRA config is not a valid regular expression: {error}.") from None
    return has_suffix(name, pattern or [])


def no_match(option: str, target: str, names: Iterable[str]) -> UsageError:
    leaves = sorted({name.rpartition(".")[2] for name in names})
    hint = suggest(target.rpartition(".")[2], leaves)
    if target in leaves and option == "target_modules":
        hint = f' A string is a regular expression for the whole name; for a plain name write ["{target}"].'
    return UsageError(
        f"{option} in the LoRA config: {target!r} matches nothing.{hint} This model has: {abridge(leaves, 30)}."
    )


def find_targets(model: nn.Module, options: dict[str, Any]) -> Targets:
    wanted = options.get("target_modules")
    if not wanted and not options.get("target_parameters"):
        raise UsageError(f'The LoRA config names no targets. Set target_modules, for instance to "{ALL_LINEAR}".')
    modules = {name: module for name, module in model.named_modules() if name}
    parameter_names = [name for name, _ in model.named_parameters()]
    fused = _fused_experts(model, modules)
    targets = Targets()

    patterns = [wanted] if isinstance(wanted, str) else sorted(wanted or [])
    for pattern in patterns:
        if isinstance(wanted, str) and pattern.lower() == ALL_LINEAR:
            head = name_of(model, getattr(model, "get_output_embeddings", lambda: None)())
            named = [
                name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and name != head
            ]
            named_fused = list(fused)
        else:
            rule = pattern if isinstance(wanted, str) else [pattern]
            named_fused = [name for name, aliases in fused.items() if any(matches(alias, rule) for alias in aliases)]
            named = [name for name in modules if matches(name, rule) and f"{name}.weight" not in fused]
        if not named and not named_fused:
            if any(has_suffix(name, [pattern]) for name in parameter_names):
                raise UsageError(f"{pattern!r} is a fused parameter, and no module. Name it in target_parameters.")
            weighted = [name for name, module in modules.items() if getattr(module, "weight", None) is not None]
            raise no_match("target_modules", pattern, [name for name in weighted if "norm" not in name.lower()])
        # peft takes a module's full name as meant, whatever its layer.
        named = [name for name in named if name == pattern or _in_chosen_layers(name, options)]
        named = [name for name in named if not _is_excluded(name, options)]
        targets.matches[pattern] = len(named) + len(named_fused)
        targets.modules += [name for name in named if name not in targets.modules]
        targets.parameters |= {name: len(fused[name]) for name in named_fused}

    for pattern in sorted(options.get("target_parameters") or []):
        if not (named := [name for name in parameter_names if has_suffix(name, [pattern])]):
            raise no_match("target_parameters", pattern, parameter_names)
        targets.matches[pattern] = len(named)
        targets.parameters = dict.fromkeys(named, 1) | targets.parameters
    if not targets.modules and not targets.parameters:
        raise UsageError(
            "The LoRA config adapts nothing: exclude_modules, modules_to_save or layers_to_transform rule out every "
            "target. Loosen them."
        )
    return targets


def passed_over_by_peft(model: nn.Module, options: dict[str, Any], targets: Targets) -> str | None:
    """What the config asks for and would not get, with the cure."""
    fused = _fused_experts(model, dict(model.named_modules()))
    for name in targets.parameters:
        names = [name, name.rpartition(".")[0], *fused.get(name, [])]
        if not _in_chosen_layers(name, options) or any(_is_excluded(each, options) for each in names):
            return (
                f"peft would adapt {name}, since exclude_modules and layers_to_transform do not apply to fused experts "
                "and routers. List only the other layers in target_modules, and give the full names of the experts "
                "to adapt in target_parameters."
            )
    adapted = [*targets.modules, *targets.parameters]
    for option in ("rank_pattern", "alpha_pattern"):
        for pattern in options.get(option) or {}:
            if not any(matches(name, rf"(.*\.)?({pattern})") for name in adapted):
                leaves = sorted({name.rpartition(".")[2] for name in adapted})
                return f"{option} in the LoRA config: {pattern!r} matches no target. They are: {abridge(leaves, 30)}."
    return None


def _fused_experts(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, list[str]]:
    """Each fused parameter, with the names of the layers that it replaced."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    family = (
        model_type if model_type in _FUSED_EXPERTS else conversion_mapping._MODEL_TO_CONVERSION_PATTERN.get(model_type)
    )
    fused = {}
    for name, _ in model.named_parameters():
        for ending, old_names in _FUSED_EXPERTS.get(family, {}).items():
            if has_suffix(name, [ending]) and not isinstance(modules[name.rpartition(".")[0]], nn.Linear):
                fused[name] = [name.removesuffix(ending) + old for old in old_names]
    return fused


def _is_excluded(name: str, options: dict[str, Any]) -> bool:
    inside_saved = any(f".{saved}." in f".{name}." for saved in options.get("modules_to_save") or [])
    return inside_saved or matches(name, options.get("exclude_modules") or None)


def _in_chosen_layers(name: str, options: dict[str, Any]) -> bool:
    chosen = options.get("layers_to_transform")
    if chosen is None or chosen == []:
        return True
    stacks = options.get("layers_pattern") or r"[^.]+"
    if isinstance(stacks, str):
        stacks = [stacks]
    if isinstance(chosen, int):
        chosen = [chosen]
    for stack in stacks:
        if found := re.search(rf"(?:^|\.){stack}\.(?P<layer>\d+)\.", name):
            return int(found["layer"]) in chosen
    return False
