"""The LoRA guard: works out what a config should train from the model's shapes alone, and holds peft to that."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import conversion_mapping
from transformers.pytorch_utils import Conv1D

from trainloop.config.files import find_preset, read_json_object
from trainloop.errors import TrainingError, UsageError, abridge, suggest
from trainloop.models.device_setup import full_shape
from trainloop.models.loading import name_of

ALL_LINEAR = "all-linear"

# These families once had a Linear per expert and now fuse them. peft still takes the old names, and adapts
# the fused parameter instead; a parameter that fuses two layers gets twice the rank.
_FUSED_EXPERTS = {
    "mixtral": {"gate.weight": ["gate"], "gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]},
    "qwen2_moe": {"gate.weight": ["gate"], "gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]},
}

COUNTED_OPTIONS = {
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
    "init_lora_weights",
}
NEUTRAL_OPTIONS = {  # no effect on the count
    "lora_alpha",
    "alpha_pattern",
    "lora_dropout",
    "use_rslora",
    "fan_in_fan_out",
    "task_type",
    "peft_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "inference_mode",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
}
# The other initialisations rewrite the base weights or freeze a factor.
COUNTED_INITIALISATIONS = (True, False, "gaussian", "orthogonal")

# For each option that holds several values: its types, its items' types, and how to say so.
_NAMES = (list | tuple | set, str, "a list of names")
_NAMES_OR_PATTERN = (str | list | tuple | set, str, "a list of names, or one pattern")
_SHAPES: dict[str, tuple[Any, Any, str]] = {
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), _NAMES_OR_PATTERN),
    **dict.fromkeys(("modules_to_save", "target_parameters"), _NAMES),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), (dict, int | float, "an object with a number for each pattern")),
    "layers_to_transform": (int | list | tuple, int, "a layer's number, or a list of them"),
    "trainable_token_indices": (list | tuple | dict, int | list | tuple, "a list of token ids, or one for each layer"),
}

_ADDED_BY_PEFT = re.compile(r"\.(lora_[A-Za-z_]+|modules_to_save|token_adapter)\..*")


# Which modules and parameters a config names


@dataclass
class Targets:
    modules: list[str] = field(default_factory=list)
    parameters: dict[str, int] = field(default_factory=dict)  # name -> how many layers it fuses
    matches: dict[str, int] = field(default_factory=dict)  # each name in the config -> how much it matched


def has_suffix(name: str, suffixes: Iterable[str]) -> bool:
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in suffixes)


def _matches(name: str, pattern: str | Iterable[str] | None) -> bool:
    """A string is a regular expression for the whole name; a list holds endings of names."""
    if isinstance(pattern, str):
        try:
            return re.fullmatch(pattern, name) is not None
        except re.error as error:
            raise UsageError(f"{pattern!r} in the LoRA config is not a valid regular expression: {error}.") from None
    return has_suffix(name, pattern or [])


def _no_match(option: str, target: str, names: Iterable[str]) -> UsageError:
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
            named_fused = [name for name, aliases in fused.items() if any(_matches(alias, rule) for alias in aliases)]
            named = [name for name in modules if _matches(name, rule) and f"{name}.weight" not in fused]
        if not named and not named_fused:
            if any(has_suffix(name, [pattern]) for name in parameter_names):
                raise UsageError(f"{pattern!r} is a fused parameter, and no module. Name it in target_parameters.")
            weighted = [name for name, module in modules.items() if getattr(module, "weight", None) is not None]
            raise _no_match("target_modules", pattern, [name for name in weighted if "norm" not in name.lower()])
        # peft takes a module's full name as meant, whatever its layer.
        named = [name for name in named if name == pattern or _in_chosen_layers(name, options)]
        named = [name for name in named if not _is_excluded(name, options)]
        targets.matches[pattern] = len(named) + len(named_fused)
        targets.modules += [name for name in named if name not in targets.modules]
        targets.parameters |= {name: len(fused[name]) for name in named_fused}

    for pattern in sorted(options.get("target_parameters") or []):
        if not (named := [name for name in parameter_names if has_suffix(name, [pattern])]):
            raise _no_match("target_parameters", pattern, parameter_names)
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
            if not any(_matches(name, rf"(.*\.)?({pattern})") for name in adapted):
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
    return inside_saved or _matches(name, options.get("exclude_modules") or None)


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


# How many parameters each should train


@dataclass
class LoraPlan:
    targets: Targets
    counts: Counter[str] = field(default_factory=Counter)  # trained parameters, by module

    @property
    def total(self) -> int:
        return sum(self.counts.values())


def get_expected_lora_num_parameters(model: nn.Module, lora_config: Any) -> int:
    """How many parameters `lora_config` should leave trainable in `model`, which has no adapter yet.

    `lora_config` is a `peft.LoraConfig`, a dict of its options, or the path of a JSON file of them.
    Raises UsageError for a target that matches nothing and for an option that cannot be counted.
    """
    if isinstance(lora_config, str | os.PathLike):
        lora_config = read_json_object(find_preset("lora_configs", os.fspath(lora_config)))
    options = lora_config if isinstance(lora_config, Mapping) else vars(lora_config)
    return plan_lora(model, {name: value for name, value in options.items() if not name.startswith("_")}).total


def plan_lora(model: Any, options: dict[str, Any]) -> LoraPlan:
    check_options(options)
    if any(".lora_" in name for name, _ in model.named_parameters()):
        raise UsageError("This model already has an adapter. Count on the untouched model, before injecting one.")
    plan = LoraPlan(find_targets(model, options))
    saved = _saved_modules(model, options)
    _count_adapters(model, options, plan)
    for name in saved:
        plan.counts[name] += sum(full_shape(p).numel() for p in model.get_submodule(name).parameters())
    _count_biases(model, options.get("bias", "none"), saved, plan)
    _count_token_rows(model, options.get("trainable_token_indices"), plan)
    return plan


def tied_embeddings(model: Any) -> tuple[str, str] | None:
    """The names of the input embedding and the output head, if they share their weight."""
    if not hasattr(model, "get_output_embeddings") or (head := model.get_output_embeddings()) is None:
        return None
    embedding = model.get_input_embeddings()
    return (str(name_of(model, embedding)), str(name_of(model, head))) if head.weight is embedding.weight else None


def _kept_tied(model: Any, options: dict[str, Any], option: str) -> tuple[str, str] | None:
    """ensure_weight_tying acts only if `option` lists one of the two layers under the name that Llama gives it."""
    given = options.get(option) or []
    rule = given if isinstance(given, str) else [name.rpartition(".")[2] for name in given]
    listed = _matches("embed_tokens", rule) or _matches("lm_head", rule)
    return tied_embeddings(model) if listed and options.get("ensure_weight_tying") else None


def _has_shape(value: Any, kinds: Any, item_kinds: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, kinds) and (
        isinstance(value, str | int) or all(isinstance(item, item_kinds) for item in items)
    )


def check_options(options: dict[str, Any]) -> None:
    known = COUNTED_OPTIONS | NEUTRAL_OPTIONS
    for name, value in options.items():
        if name not in known and value:
            raise UsageError(f"The LoRA guard cannot count the option {name!r}.{suggest(name, known)} Remove it.")
        if value and name in _SHAPES and not _has_shape(value, *_SHAPES[name][:2]):
            raise UsageError(f"{name} in the LoRA config is {value!r}. Give {_SHAPES[name][2]}.")
    if (initialisation := options.get("init_lora_weights", True)) not in COUNTED_INITIALISATIONS:
        raise UsageError(
            f"The LoRA guard cannot count init_lora_weights={initialisation!r}. Use one of {COUNTED_INITIALISATIONS}."
        )
    if options.get("peft_type") not in (None, "LORA"):
        raise UsageError(f"peft_type is {options['peft_type']}, but only LORA is supported.")
    for rank in [options.get("r", 8), *(options.get("rank_pattern") or {}).values()]:
        if type(rank) is not int or rank < 1:
            raise UsageError(f"The LoRA config has the rank {rank!r}. A rank is a whole number of at least 1.")
    if options.get("bias", "none") not in ("none", "all", "lora_only"):
        raise UsageError(f"bias in the LoRA config is {options['bias']!r}. Use none, all or lora_only.")
    for name in ("modules_to_save", "target_parameters"):
        if isinstance(options.get(name), str):
            raise UsageError(f'{name} in the LoRA config must be a list: write ["{options[name]}"].')


def _count_adapters(model: Any, options: dict[str, Any], plan: LoraPlan) -> None:
    def rank(name: str, fused_layers: int = 1) -> int:
        patterns = options.get("rank_pattern") or {}
        chosen = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(chosen, options.get("r", 8) * fused_layers)

    names = list(plan.targets.modules)
    if tied := _kept_tied(model, options, "target_modules"):
        names += [name for name in tied if name not in names]  # both get factors, which share their storage
    for name in names:
        module = model.get_submodule(name)
        inputs, outputs = _features(name, module)
        plan.counts[name] += rank(name) * (inputs + outputs)
        if options.get("use_dora") or (options.get("lora_bias") and not isinstance(module, nn.Embedding)):
            plan.counts[name] += outputs  # DoRA's magnitudes, or the bias of B
    for name, fused_layers in plan.targets.parameters.items():
        shape = full_shape(model.get_parameter(name))
        if len(shape) not in (2, 3):
            raise UsageError(f"{name} has {len(shape)} dimensions, but LoRA adapts 2 or 3. Drop it from the targets.")
        experts = shape[0] if len(shape) == 3 else 1
        plan.counts[name] += experts * rank(name, fused_layers) * (shape[-1] + shape[-2])


def _features(name: str, module: nn.Module) -> tuple[int, int]:
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    raise UsageError(
        f"The LoRA target {name} is a {type(module).__name__}, which the guard cannot count. Target Linear, Conv1D or "
        "Embedding modules; for fused experts, use target_parameters."
    )


def _saved_modules(model: Any, options: dict[str, Any]) -> list[str]:
    """The modules that get a trained copy. Tied ones get one copy each, unless ensure_weight_tying is set."""
    names = [name for name, _ in model.named_modules()]
    saved = []
    for pattern in options.get("modules_to_save") or []:
        if not (named := [name for name in names if has_suffix(name, [pattern])]):
            raise _no_match(
                "modules_to_save", pattern, [name.rpartition(".")[0] for name, _ in model.named_parameters()]
            )
        saved += named
    if tied := _kept_tied(model, options, "modules_to_save"):
        saved = [tied[0], *(name for name in saved if name not in tied)]
    return list(dict.fromkeys(saved))


def _count_biases(model: nn.Module, mode: str, saved: list[str], plan: LoraPlan) -> None:
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if leaf != "bias" or any(name.startswith(f"{module}.") for module in saved):
            continue
        if mode == "all" or (mode == "lora_only" and owner in plan.targets.modules):
            plan.counts[owner] += full_shape(parameter).numel()


def _count_token_rows(model: Any, indices: list[int] | dict[str, list[int]] | None, plan: LoraPlan) -> None:
    if not indices:
        return
    names = [name for name, _ in model.named_modules()]
    by_pattern = indices if isinstance(indices, dict) else {str(name_of(model, model.get_input_embeddings())): indices}
    rows: dict[str, list[int]] = {}
    for pattern, token_ids in by_pattern.items():
        if not (named := [name for name in names if has_suffix(name, [pattern])]):
            raise _no_match("trainable_token_indices", pattern, names)
        rows |= dict.fromkeys(named, token_ids)
    if (tied := tied_embeddings(model)) and tied[0] in rows and rows[tied[0]] == rows.get(tied[1]):
        del rows[tied[1]]
    for name, token_ids in rows.items():
        vocabulary, width = full_shape(model.get_submodule(name).weight)
        if not all(0 <= token_id < vocabulary for token_id in token_ids):
            raise UsageError(f"trainable_token_indices must lie between 0 and {vocabulary - 1}.")
        plan.counts[name] += len(token_ids) * width


# What peft made trainable


def get_number_of_params(model: nn.Module) -> int:
    """The number of trainable parameters. Shared ones count once, and sharded ones in full."""
    return sum(full_shape(parameter).numel() for parameter in model.parameters() if parameter.requires_grad)


def trainable_by_module(model: nn.Module) -> Counter[str]:
    """Trainable parameters under the names that their modules had before peft wrapped them."""
    counts: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner = _ADDED_BY_PEFT.sub("", name) if _ADDED_BY_PEFT.search(name) else name.rpartition(".")[0]
            if adapted := getattr(model.get_submodule(owner), "parameter_name", None):
                owner = f"{owner}.{adapted}"
            counts[owner.replace(".base_layer", "")] += full_shape(parameter).numel()
    return counts


def check_injection(model: nn.Module, plan: LoraPlan) -> None:
    """`model` is the transformers model, with the adapter in place."""
    found = trainable_by_module(model)
    differences = [
        f"{name}: expected {plan.counts[name]:,}, found {found[name]:,}"
        for name in sorted(plan.counts.keys() | found.keys())
        if plan.counts[name] != found[name]
    ]
    if differences:
        listing = abridge(differences, 20, "\n  ")
        raise TrainingError(
            f"LoRA guard: the config should train {plan.total:,} parameters, "
            f"but peft made {found.total():,} trainable. "
            f"These modules differ:\n  {listing}\nName the targets in a plain list, and check the version of peft."
        )
