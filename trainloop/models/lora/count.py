"""Counts what a LoRA config should train, by arithmetic on the untouched model's shapes. It never asks peft."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainloop.config.files import find_preset, read_json_object
from trainloop.errors import UsageError, suggest
from trainloop.models.device_setup import full_shape
from trainloop.models.loading import name_of
from trainloop.models.lora.targets import Targets, find_targets, has_suffix, matches, no_match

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
    listed = matches("embed_tokens", rule) or matches("lm_head", rule)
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
            raise no_match(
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
            raise no_match("trainable_token_indices", pattern, names)
        rows |= dict.fromkeys(named, token_ids)
    if (tied := tied_embeddings(model)) and tied[0] in rows and rows[tied[0]] == rows.get(tied[1]):
        del rows[tied[1]]
    for name, token_ids in rows.items():
        vocabulary, width = full_shape(model.get_submodule(name).weight)
        if not all(0 <= token_id < vocabulary for token_id in token_ids):
            raise UsageError(f"trainable_token_indices must lie between 0 and {vocabulary - 1}.")
        plan.counts[name] += len(token_ids) * width
