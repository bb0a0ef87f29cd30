"""Holds what peft made trainable against what the arithmetic expected."""

import re
from collections import Counter

from torch import nn

from trainloop.errors import TrainingError, abridge
from trainloop.models.device_setup import full_shape
from trainloop.models.lora.count import LoraPlan

_ADDED_BY_PEFT = re.compile(r"\.(lora_[A-Za-z_]+|modules_to_save|token_adapter)\..*")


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
