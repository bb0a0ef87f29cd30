"""A classifier's head: which modules it is, and how those start that the checkpoint does not hold."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from trainloop.models.device_setup import DeviceSetup
from trainloop.models.loading import is_inside, name_of


def head_modules(model: Any) -> list[str]:
    """All that lies behind the layers. It includes BERT's pooler, which many checkpoints lack."""
    modules = [child for child in model.children() if child is not model.base_model]
    if isinstance(pooler := getattr(model.base_model, "pooler", None), nn.Module):
        modules.insert(0, pooler)
    return [str(name_of(model, module)) for module in modules if list(module.parameters())]


def output_layer(model: Any) -> str:
    head = head_modules(model)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return [name for name in layers if name in head or is_inside(name, head)][-1]


def stored_labels(config: Any) -> list[str] | None:
    """Those of a checkpoint that is a classifier already."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return None
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def means_the_same(stored: list[str] | None, labels: list[str]) -> bool:
    """Whether a stored output layer serves for these labels. A single output, or one without a name, fits any."""
    if stored is None or len(stored) != len(labels):
        return False
    return len(labels) == 1 or stored in (labels, [f"LABEL_{index}" for index in range(len(labels))])


def relabel(model: Any, config: Any) -> None:
    """Give it the labels of `config`, and an output layer of that size."""
    name = output_layer(model)
    layer = model.get_submodule(name)
    if layer.out_features != config.num_labels:
        like = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        model.set_submodule(name, nn.Linear(layer.in_features, config.num_labels, layer.bias is not None, **like))
    model.num_labels = config.num_labels
    for setting in ("id2label", "label2id", "problem_type"):
        setattr(model.config, setting, getattr(config, setting))


@torch.no_grad()
def start_afresh(model: Any, names: Collection[str], seed: int, setup: DeviceSetup) -> None:
    """From a generator of their own, because engines draw differently while they load."""
    generator = torch.Generator().manual_seed(seed)
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    for name in sorted(names):
        parameter = model.get_parameter(name)
        with setup.gathered([parameter]):
            if parameter.dim() > 1:
                parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))
            else:  # a bias, or a norm's gain
                parameter.fill_(0.0 if name.endswith("bias") else 1.0)
