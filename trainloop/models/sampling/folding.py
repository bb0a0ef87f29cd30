"""Prepares a model's matrices for many small products: the adapter is added in, and oneDNN lays them out its way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.models.fast.kernels import own_class
from trainloop.models.fast.linear import FoldedLoraLinear, has_hooks_inside, laid_out_for_onednn


@contextmanager
def folded(model: nn.Module, onednn: bool) -> Iterator[None]:
    """For fp32 only, as 16 bits would round a young adapter away. It works on copies, so no weight changes."""
    adapters = [module for module in model.modules() if isinstance(module, FoldedLoraLinear)]
    inside_adapters = {inner for module in adapters for child in module.children() for inner in child.modules()}
    layers: list[Any] = [module for module in adapters if not has_hooks_inside(module)]
    if onednn:
        layers += [each for each in model.modules() if own_class(each) is nn.Linear and each not in inside_adapters]
    try:
        with torch.no_grad():
            for layer in layers:
                weight, bias = _whole_weight(layer), layer.bias
                product = laid_out_for_onednn(weight) if onednn else partial(nn.functional.linear, weight=weight)
                layer.forward = partial(product, bias=bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _whole_weight(layer: Any) -> Tensor:
    if not isinstance(layer, FoldedLoraLinear):
        return layer.weight
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return torch.addmm(layer.weight, b, a, alpha=layer.scaling["default"])
