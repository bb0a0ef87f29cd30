"""Language models that ship with a tower for images or sound. By default it stays frozen, and is exported too."""

import re
from typing import Any

import transformers
from torch import nn

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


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
