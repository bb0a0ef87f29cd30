"""Switches dropout off. Its masks depend on how rows are divided among ranks and micro-batches."""

from torch import nn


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
