"""Swaps a model's layers for faster ones that compute the same. The start-up check holds them to that."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.model.linear import FoldedLoraLinear, OneDnnLinear


def install_kernels(model: Any, techniques: Collection[str]) -> None:
    """Only classes change, so parameters, their names and the export stay as they are."""
    module: Any
    head = set(model.get_output_embeddings().modules()) if model.get_output_embeddings() is not None else set()
    for module in model.modules():
        if module in head:
            continue
        if "onednn" in techniques and type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
        elif "folded_lora" in techniques and FoldedLoraLinear.fits(module):
            module.__class__ = FoldedLoraLinear
        elif "fused_norm" in techniques and _is_plain_rms_norm(module):
            module.__class__ = _with_fused_forward(module.__class__)


@contextmanager
def trying_kernels(model: nn.Module) -> Iterator[None]:
    """Puts the model's own layers back afterwards."""
    classes = {module: type(module) for module in model.modules()}
    try:
        yield
    finally:
        for module, own_class in classes.items():
            module.__class__ = own_class


def _is_plain_rms_norm(module: Any) -> bool:
    return type(module).__name__.endswith("RMSNorm") and _computes_as_llamas(module.__class__)


@cache
def _computes_as_llamas(kind: Any) -> bool:
    """Most families repeat Llama's norm under their own name, instruction for instruction."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    ours, llamas = kind.forward.__code__, LlamaRMSNorm.forward.__code__
    return (ours.co_code, ours.co_names, ours.co_consts) == (llamas.co_code, llamas.co_names, llamas.co_consts)


@cache
def _with_fused_forward(kind: Any) -> type[Any]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if hidden_states.is_cuda:  # torch has a fused kernel there
            return self.weight * nn.functional.rms_norm(hidden_states, self.weight.shape, eps=self.variance_epsilon)
        return _RmsNorm.apply(hidden_states, self.weight, self.variance_epsilon)

    return type(f"{kind.__name__}Fused", (kind,), {"forward": forward})


class _RmsNorm(torch.autograd.Function):
    """Half the passes over memory that autograd makes, and one saved tensor instead of two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight).to(torch.result_type(x, weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x * inverse_rms
        by_gain = upstream * normed
        along = (by_gain @ weight.float()).unsqueeze_(-1).div_(-x.shape[-1])
        by_x = normed.mul_(along).addcmul_(upstream, weight).mul_(inverse_rms)
        return by_x, by_gain.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None
