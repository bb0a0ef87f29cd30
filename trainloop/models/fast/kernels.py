"""Swaps a model's layers for faster ones that compute the same. The start-up check holds them to that."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.models.fast.linear import (
    FoldedLoraLinear,
    OneDnnLinear,
    TokenRowsLayer,
    folded_product,
    four_bit_forward,
    has_hooks_inside,
    is_folded,
    is_in_4bit,
    is_plain_lora,
)
from trainloop.models.fast.swapping import hooks_of, own_class, swap_forward
from trainloop.models.memory.long_rows import in_tiles


def install_onednn(model: Any) -> None:
    for module in _outside_head(model):
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


def install_folded_lora(model: Any) -> None:
    for module in _outside_head(model):
        if FoldedLoraLinear.fits(module):
            module.__class__ = FoldedLoraLinear
        elif is_in_4bit(module) or (is_in_4bit(getattr(module, "base_layer", module)) and is_plain_lora(module)):
            swap_forward(module, four_bit_forward)
    for module in model.modules():
        if type(module) is TokenRowsLayer.replaces:
            module.__class__ = TokenRowsLayer


def install_fused_gate(model: Any) -> None:
    for module in model.modules():
        if _is_swiglu(module) and is_folded(module.down_proj):
            swap_forward(module, _mlp_with_fused_gate)


def install_fused_norm(model: Any) -> None:
    for module in model.modules():
        if _repeats_llama(module, "RMSNorm"):
            swap_forward(module, _fused_norm)


def install_liger(model: Any) -> None:
    for module in model.modules():
        if _repeats_llama(module, "RMSNorm"):
            swap_forward(module, _liger_norm)
        elif _is_swiglu(module):
            swap_forward(module, _liger_mlp)


def _outside_head(model: Any) -> Iterator[Any]:
    head = model.get_output_embeddings()
    in_head = set() if head is None else set(head.modules())
    return (module for module in model.modules() if module not in in_head)


def tile_mlps(model: nn.Module, above: float) -> None:
    """From now on, a dense MLP runs in tiles where it gets more than so many tokens."""
    module: Any
    for module in model.modules():
        if own_class(module).__name__.endswith("MLP") and _is_dense(module):
            module.__class__ = _tiled(module.__class__)
            module.tiled_above = above


def _is_dense(mlp: nn.Module) -> bool:
    takes_one_tensor = len(inspect.signature(mlp.forward).parameters) == 1
    return takes_one_tensor and not any("expert" in name for name, _ in mlp.named_children())


@cache
def _tiled(kind: Any) -> type[Any]:
    if hasattr(kind, "tiled_above"):
        return kind

    def forward(self: Any, hidden: Tensor) -> Tensor:
        if hidden.dim() == 3 and hidden.shape[:2].numel() > self.tiled_above:
            return in_tiles(partial(kind.forward, self), hidden)
        return kind.forward(self, hidden)

    members = {"forward": forward, "replaces": getattr(kind, "replaces", kind), "tiled_above": 0}
    return type(f"{kind.__name__}Tiled", (kind,), members)


def _repeats_llama(module: Any, part: str) -> bool:
    """Most families repeat Llama's layers under their own name, instruction for instruction."""
    if not type(module).__name__.endswith(part):
        return False
    from transformers.models.llama import modeling_llama

    ours, llamas = type(module).forward.__code__, getattr(modeling_llama, f"Llama{part}").forward.__code__
    return (ours.co_code, ours.co_names, ours.co_consts) == (llamas.co_code, llamas.co_names, llamas.co_consts)


def _is_swiglu(module: Any) -> bool:
    return _repeats_llama(module, "MLP") and "SiLU" in type(module.act_fn).__name__


# The compiler fuses a plain layer with its neighbours, which it cannot do with these.


def _mlp_with_fused_gate(self: Any, x: Tensor) -> Tensor:
    """It keeps two wide tensors for the backward pass, not four. But it calls neither `act_fn` nor `down_proj`."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return self.replaces.forward(self, x)
    if any(hooks_of([self.act_fn, self.down_proj])) or has_hooks_inside(self.down_proj):
        return self.replaces.forward(self, x)
    gate = self.gate_proj(x)
    return folded_product(self.down_proj, self.up_proj(x), gate)


def _liger_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return self.replaces.forward(self, hidden_states)
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(hidden_states, self.weight, self.variance_epsilon, in_place=False)


def _liger_mlp(self: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return self.replaces.forward(self, x)
    from liger_kernel.transformers.functional import liger_swiglu

    return self.down_proj(liger_swiglu(self.gate_proj(x), self.up_proj(x)))


def torchs_fused_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """One kernel on CUDA. It sums in fp32 by itself; autocast would also widen its input and its result."""
    with torch.autocast(x.device.type, enabled=False):
        if x.dtype == weight.dtype:
            return nn.functional.rms_norm(x, weight.shape, weight, eps)
        return weight * nn.functional.rms_norm(x, weight.shape, eps=eps)


def _fused_norm(self: Any, hidden_states: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return self.replaces.forward(self, hidden_states)
    if hidden_states.is_cuda:
        return torchs_fused_norm(hidden_states, self.weight, self.variance_epsilon)
    return _RmsNorm.apply(hidden_states, self.weight, self.variance_epsilon)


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
