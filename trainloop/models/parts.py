"""The parts of a model that are treated apart: weights that a glob pattern names, dropout, and a vision tower."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import transformers
from torch import nn

from trainloop.errors import UsageError, abridge
from trainloop.models.device_setup import full_shape

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def unfreeze(model: nn.Module, patterns: list[str]) -> None:
    """A pattern fits the full name of a parameter, or of any module around it."""
    model.requires_grad_(False)
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        chosen = [
            parameter for name, parameter in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not chosen:
            kinds = abridge(dict.fromkeys(_without_layer_numbers(name, "*") for name, _ in named), 30)
            raise UsageError(
                f"--unfreeze {pattern} matches nothing. A pattern must fit a whole name, such as: {kinds}."
            )
        for parameter in chosen:
            parameter.requires_grad_(True)


def parameter_table(model: nn.Module) -> str:
    totals: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        for kind in (_without_layer_numbers(name), "all"):
            totals[kind] += full_shape(parameter).numel()
            if parameter.requires_grad:
                trained[kind] += full_shape(parameter).numel()
    kinds = sorted(totals, key=lambda kind: (kind == "all", -trained[kind] / totals[kind]))
    rows = [f"{trained[kind]:>15,} {totals[kind]:>15,} {trained[kind] / totals[kind]:>7.1%}  {kind}" for kind in kinds]
    return "\n".join([f"{'trained':>15} {'of':>15} {'share':>7}  parameter", *rows])


def lora_table(counts: Counter[str]) -> str:
    modules, parameters = Counter(map(_without_layer_numbers, counts)), Counter[str]()
    for name, count in counts.items():
        parameters[_without_layer_numbers(name)] += count
    rows = [f"{modules[kind]:>8} {count:>15,}  {kind}" for kind, count in parameters.items()]
    return "\n".join([f"{'modules':>8} {'trained':>15}  name", *rows])


def _without_layer_numbers(name: str, instead: str = "X") -> str:
    return re.sub(r"\.\d+\.", f".{instead}.", name)


def disable_dropout(model: nn.Module, in_adapter_too: bool = True) -> None:
    """Attention layers keep their rate as a plain number."""
    for path, module in model.named_modules():
        if "lora_dropout" in path and not in_adapter_too:
            continue
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def has_tower(config: Any) -> bool:
    if config.is_encoder_decoder or config.get_text_config() is config:
        return False
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_model_class(config: Any) -> Any:
    """For some families AutoModelForCausalLM gives the whole model, for some the text part, and for some nothing."""
    if has_tower(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def tower_names(model: Any) -> list[str]:
    """The outermost modules and parameters that text never passes through."""
    if not has_tower(model.config) or model.get_output_embeddings() is None:
        return []
    text_parts = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}

    def outside_text(module: nn.Module, prefix: str) -> list[str]:
        if module in text_parts:
            return []
        if text_parts.isdisjoint(module.modules()):
            return [prefix.removesuffix(".")]
        names = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        for name, child in module.named_children():
            names += outside_text(child, f"{prefix}{name}.")
        return names

    return outside_text(model, "")


def tower_pattern(model: Any) -> str | None:
    """A regular expression for the whole name of anything in a tower."""
    names = tower_names(model)
    return rf"({'|'.join(map(re.escape, names))})(\..*)?" if names else None


def freeze_towers(model: Any) -> None:
    """They would get no gradient, but an optimiser's state, and weight decay would wear them down."""
    if pattern := tower_pattern(model):
        for name, parameter in model.named_parameters():
            if re.fullmatch(pattern, name):
                parameter.requires_grad_(False)
