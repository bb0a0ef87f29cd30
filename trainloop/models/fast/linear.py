"""A linear layer and its LoRA factors as one autograd step, with no full-width temporaries."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn.functional import silu

from trainloop.models.fast.batch import to_device
from trainloop.models.fast.kernels import hooks_of, is_swiglu, swap_forward
from trainloop.models.quantisation import product_with_packed

FEW_ROWS = 64  # for which bitsandbytes has kernels that unpack no whole matrix

# oneDNN and torch each cache a kernel per shape. Every micro-batch brings new shapes, and at the default of 1024
# the long-lived entries pin gigabytes of the heap. Both read these at their first use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

THIN = 16  # columns, as LoRA's factors have


def install_onednn(model: Any) -> None:
    for module in _outside_head(model):
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear


def install_folded_lora(model: Any) -> None:
    for module in _outside_head(model):
        if FoldedLoraLinear.fits(module):
            module.__class__ = FoldedLoraLinear
        elif _is_in_4bit(module) or (_is_in_4bit(getattr(module, "base_layer", module)) and _is_plain_lora(module)):
            swap_forward(module, _four_bit_forward)
    for module in model.modules():
        if type(module) is TokenRowsLayer.replaces:
            module.__class__ = TokenRowsLayer


def install_fused_gate(model: Any) -> None:
    for module in model.modules():
        if is_swiglu(module) and _is_folded(module.down_proj):
            swap_forward(module, _mlp_with_fused_gate)


def _outside_head(model: Any) -> Iterator[Any]:
    head = model.get_output_embeddings()
    in_head = set() if head is None else set(head.modules())
    return (module for module in model.modules() if module not in in_head)


def compute_dtype(inputs: Tensor, weight: Tensor) -> torch.dtype:
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _is_plain_lora(module: Any) -> bool:
    return isinstance(module, lora.LoraLayer) and not module.lora_variant and not module.lora_bias["default"]


class OneDnnLinear(nn.Linear):
    replaces = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if compute_dtype(input, self.weight) != torch.float32:
            return super().forward(input)
        return _Linear.apply(input, None, self.weight, self.bias, None, None, 1.0, 0.0, True, None)


class FoldedLoraLinear(lora.Linear):
    """The same function as peft's layer. Only the dropout masks differ, as they are drawn more cheaply."""

    replaces = lora.Linear

    @staticmethod
    def fits(module: Any) -> bool:
        is_linear = type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, OneDnnLinear)
        return is_linear and _is_plain_lora(module)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or has_hooks_inside(self):
            return super().forward(x, *args, **kwargs)
        return _folded_product(self, x)


def _is_in_4bit(module: nn.Module) -> bool:
    return getattr(module, "quant_state", None) is not None


def _four_bit_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For bitsandbytes' layer, and for peft's around one. It keeps only the packed weight for the backward pass."""
    if has_hooks_inside(self):
        return self.replaces.forward(self, x, *args, **kwargs)
    if not torch.compiler.is_compiling():
        is_decoding = x.is_cuda and not torch.is_grad_enabled() and x.shape[:-1].numel() <= FEW_ROWS
        if is_decoding and hasattr(getattr(self, "base_layer", self).weight, "quant_state"):
            return self.replaces.forward(self, x, *args, **kwargs)
    return _folded_product(self, x)


def has_hooks_inside(layer: Any) -> bool:
    """A folded layer calls none of the modules that peft's layer wraps. A block with hooks is never compiled."""
    if torch.compiler.is_compiling() or not isinstance(layer, lora.LoraLayer):
        return False
    return any(hooks_of([layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]]))


def _is_folded(module: nn.Module) -> bool:
    return isinstance(module, FoldedLoraLinear) or type(module).forward is _four_bit_forward


def _folded_product(layer: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """A folded layer's output for `x` or, with a gate, for silu(gate) * x."""
    base = getattr(layer, "base_layer", layer)
    weight, quant_state = base.weight, getattr(base, "quant_state", None)
    if quant_state is None:
        dtype = compute_dtype(x, weight)
        weight = weight.to(dtype)
    else:
        dtype = compute_dtype(x, x)
        if not torch.compiler.is_compiling():
            weight = weight.as_subclass(Tensor)  # or bitsandbytes' class would intercept each operation
    bias = None if base.bias is None else base.bias.to(dtype)
    gate = None if gate is None else gate.to(dtype)
    onednn = isinstance(base, OneDnnLinear)
    return _Linear.apply(x.to(dtype), gate, weight, bias, *_adapter_of(layer), onednn, quant_state)


def _mlp_with_fused_gate(self: Any, x: Tensor) -> Tensor:
    """It keeps two wide tensors for the backward pass, not four. But it calls neither `act_fn` nor `down_proj`."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return self.replaces.forward(self, x)
    if any(hooks_of([self.act_fn, self.down_proj])) or has_hooks_inside(self.down_proj):
        return self.replaces.forward(self, x)
    gate = self.gate_proj(x)
    return _folded_product(self.down_proj, self.up_proj(x), gate)


def _adapter_of(layer: Any) -> tuple[Tensor | None, Tensor | None, float, float]:
    """A, B, the scale and the rate of dropout."""
    if not isinstance(layer, lora.LoraLayer) or layer.disable_adapters or layer.merged:
        return None, None, 1.0, 0.0
    a, b, dropout = layer.lora_A["default"], layer.lora_B["default"], layer.lora_dropout["default"]
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    return a.weight, b.weight, layer.scaling["default"], rate


class TokenRowsLayer(TrainableTokensLayer):
    """peft's own copies the added tokens' ids to the device in each forward. That waits, and cannot be captured."""

    replaces = TrainableTokensLayer
    _ids: Tensor | None = None

    def get_merged_weights(self, active_adapters: Any) -> Tensor:
        weight = self.base_layer.weight
        if "default" not in active_adapters:
            return weight
        if self._ids is None or self._ids.device != weight.device:
            self._ids = to_device(np.array(self.token_indices["default"]), weight.device)
        return weight.index_copy(0, self._ids, self.trainable_tokens_delta["default"].to(weight))


class _Linear(torch.autograd.Function):
    """y = x W^T + bias + scale (dropout(x) A^T) B^T. The low-rank term is added in place, in both directions.

    With a gate, silu(gate) * x stands for x. The backward pass computes that again, as it is an MLP's widest tensor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scale: float,
        dropout: float,
        onednn: bool,
        quant_state: Any,
    ) -> Tensor:
        rows = _as_rows(x if gate is None else silu(gate).mul_(x))
        if quant_state is None:
            y = product(rows, weight.T, onednn, bias)
        else:
            y = product_with_packed(rows, weight, quant_state, transposed=True)
            y = y if bias is None else y.add_(bias)
        kept = low_rank = None
        if a is not None and b is not None:
            ctx.adapter_dtype = a.dtype
            a, b = _cast_together(a, b, rows.dtype)
            if dropout:
                kept, share_kept = _dropout_mask(rows, dropout)
                scale /= share_kept
            low_rank = scaled_product(rows if kept is None else rows * kept, a.T, scale, onednn)
            y.addmm_(low_rank, b.T)
        needs_x = ctx.needs_input_grad[2] or a is not None or gate is not None
        ctx.save_for_backward(x if needs_x else None, gate, weight, a, b, low_rank, kept)
        ctx.scale, ctx.onednn, ctx.quant_state = scale, onednn, quant_state
        # No view for autograd, so that the model may go on to change it in place.
        return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[1]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, a, b, low_rank, kept = ctx.saved_tensors
        for_x, for_gate, for_weight, for_bias = ctx.needs_input_grad[:4]
        by_y, onednn = _as_rows(upstream).contiguous(), ctx.onednn
        rows = None if x is None else _as_rows(x)
        if gate is not None:
            activated = silu(gate)
            rows = _as_rows(activated * x)

        by_weight = by_a = by_b = None
        if rows is not None and for_weight:
            by_weight = transposed_product(by_y, rows, onednn)
        if rows is not None and a is not None:
            by_low_rank = scaled_product(by_y, b, ctx.scale, onednn)
            by_a = transposed_product(by_low_rank, rows if kept is None else rows * kept, onednn, ctx.adapter_dtype)
            by_b = transposed_product(by_y, low_rank, onednn, ctx.adapter_dtype)
        by_bias = by_y.sum(0) if for_bias else None
        del rows

        by_x = by_gate = None
        if for_x or for_gate:
            if ctx.quant_state is None:
                by_x = product(by_y, weight, onednn)
            else:
                by_x = product_with_packed(by_y, weight, ctx.quant_state, transposed=False)
            if kept is not None:
                by_x.addcmul_(product(by_low_rank, a, onednn), kept)
            elif a is not None:
                by_x.addmm_(by_low_rank, a)
            by_x = by_x.view(*upstream.shape[:-1], by_x.shape[1])
            if gate is not None:
                by_gated = by_x  # so far it is the gradient of silu(gate) * x
                by_x = activated.mul_(by_gated)
                by_gate = torch.ops.aten.silu_backward(by_gated.mul_(x), gate)
        return by_x, by_gate, by_weight, by_bias, by_a, by_b, None, None, None, None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _cast_together(a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In one launch. Copies that were kept from pass to pass could go stale."""
    if a.dtype == dtype or torch.compiler.is_compiling():
        return a.to(dtype), b.to(dtype)
    copies = torch.empty_like(a, dtype=dtype), torch.empty_like(b, dtype=dtype)
    torch._foreach_copy_(copies, (a, b))
    return copies


def _dropout_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Which elements stay, and the chance that one does. torch draws one number per element, on a single CPU core;
    this cuts each 64-bit draw into four, which rounds the rate to a multiple of 2^-16."""
    if torch.compiler.is_compiling():  # it fuses the draws with what uses them
        return torch.rand_like(like, dtype=torch.float32) >= rate, 1 - rate
    draws = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    kept = draws.view(torch.int16)[: like.numel()].view(like.shape) >= dropped - 2**15
    return kept.view(torch.uint8), 1 - dropped / 2**16


# The fastest matrix product for this device.
# Kernels differ in their last bits, so the choice follows from the hardware and never from a timing.


@cache
def onednn_is_faster() -> bool:
    """torch's default, MKL, runs at under half of oneDNN's rate on AMD processors with AVX-512."""
    features = torch.cpu.get_capabilities()
    return "AMD" in str(features.get("cpu_name")) and bool(features.get("avx512_f")) and onednn_works()


def onednn_works() -> bool:
    """The operator is private to torch, and may change or go."""
    left, right = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    try:
        return torch.equal(_onednn(left, right), left @ right)
    except (AttributeError, RuntimeError, TypeError):
        return False


def product(left: Tensor, right: Tensor, onednn: bool, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, for two matrices. It has no gradient."""
    if onednn and left.dtype == torch.float32 and left.is_cpu and left.numel():
        if torch.compiler.is_compiling():
            return _opaque_onednn(left, right, bias)
        return _onednn(left, right, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


def scaled_product(left: Tensor, right: Tensor, scale: float, onednn: bool) -> Tensor:
    """scale * left @ right. BLAS scales as it multiplies, which spares a GPU one launch."""
    if onednn or torch.compiler.is_compiling():
        return product(left, right, onednn).mul_(scale)
    return left.new_empty(left.shape[0], right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def transposed_product(left: Tensor, right: Tensor, onednn: bool, wanted: torch.dtype | None = None) -> Tensor:
    """left.T @ right, the form of a weight's gradient. It has the `wanted` type where that costs no cast.

    The narrower goes first where that is faster: oneDNN copies its first operand, and MKL takes three times as long
    over a result with few columns.
    """
    if wanted == torch.float32 and _can_widen(left):
        return torch.mm(left.T, right, out_dtype=wanted)
    is_thin = left.is_cpu and right.shape[1] <= THIN
    if (onednn or is_thin) and left.shape[1] > right.shape[1]:
        return product(right.T, left, onednn).T
    return product(left.T, right, onednn)


def _can_widen(factor: Tensor) -> bool:
    """Whether cuBLAS can hand over the fp32 sums of a 16-bit product. For bf16, that takes an Ampere GPU."""
    if not factor.is_cuda or torch.compiler.is_compiling() or torch.version.hip:
        return False
    if factor.dtype == torch.bfloat16:
        return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)  # a dry run may have no GPU
    return factor.dtype == torch.float16


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right. For a large total, sparing the temporary gains more than oneDNN would."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def laid_out_for_onednn(weight: Tensor) -> Callable[..., Tensor]:
    """A linear layer. oneDNN otherwise reorders the weight at each call, which outweighs a product with few rows."""
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)
    return lambda inputs, bias: torch.ops.mkldnn._linear_pointwise(inputs, reordered, bias, "none", [], "")


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


# Inductor lowers oneDNN's own operator only for weights that are constants.
_opaque_onednn = torch.library.custom_op("trainloop::onednn_product", _onednn, mutates_args=())
_opaque_onednn.register_fake(lambda left, right, bias=None: left.new_empty(left.shape[0], right.shape[1]))
