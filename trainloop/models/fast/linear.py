"""A linear layer and its LoRA factors as one autograd step, with no full-width temporaries."""

from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from trainloop.models.fast.batch import to_device
from trainloop.models.fast.matmul import product, transposed_product
from trainloop.models.four_bit import product_with_packed

FEW_ROWS = 64  # for which bitsandbytes has kernels that unpack no whole matrix


def compute_dtype(inputs: Tensor, weight: Tensor) -> torch.dtype:
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def is_plain_lora(module: Any) -> bool:
    return isinstance(module, lora.LoraLayer) and not module.lora_variant and not module.lora_bias["default"]


class OneDnnLinear(nn.Linear):
    replaces = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if compute_dtype(input, self.weight) != torch.float32:
            return super().forward(input)
        return _Linear.apply(input, self.weight, self.bias, None, None, 1.0, 0.0, True, None)


class FoldedLoraLinear(lora.Linear):
    """The same function as peft's layer. Only the dropout masks differ, as they are drawn more cheaply."""

    replaces = lora.Linear

    @staticmethod
    def fits(module: Any) -> bool:
        is_linear = type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, OneDnnLinear)
        return is_linear and is_plain_lora(module)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        base = self.base_layer
        dtype = compute_dtype(x, base.weight)
        bias = None if base.bias is None else base.bias.to(dtype)
        onednn = isinstance(base, OneDnnLinear)
        return _Linear.apply(x.to(dtype), base.weight.to(dtype), bias, *_adapter_of(self, dtype), onednn, None)


def _adapter_of(layer: Any, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None, float, float]:
    """A, B, the scale and the rate of dropout."""
    if not isinstance(layer, lora.LoraLayer) or layer.disable_adapters or layer.merged:
        return None, None, 1.0, 0.0
    a, b, dropout = layer.lora_A["default"], layer.lora_B["default"], layer.lora_dropout["default"]
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    return a.weight.to(dtype), b.weight.to(dtype), layer.scaling["default"], rate


def is_in_4bit(module: nn.Module) -> bool:
    return getattr(module, "quant_state", None) is not None


def four_bit_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For bitsandbytes' layer, and for peft's around one. It keeps only the packed weight for the backward pass."""
    base = getattr(self, "base_layer", self)
    packed = base.weight
    if not torch.compiler.is_compiling():
        is_decoding = x.is_cuda and not torch.is_grad_enabled() and x.shape[:-1].numel() <= FEW_ROWS
        if is_decoding and hasattr(packed, "quant_state"):
            return self.replaces.forward(self, x, *args, **kwargs)
        packed = packed.as_subclass(Tensor)  # or bitsandbytes' class would intercept each operation
    dtype = compute_dtype(x, x)
    bias = None if base.bias is None else base.bias.to(dtype)
    return _Linear.apply(x.to(dtype), packed, bias, *_adapter_of(self, dtype), False, base.quant_state)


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
    """y = x W^T + bias + scale (dropout(x) A^T) B^T. The low-rank term is added in place, in both directions."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        scale: float,
        dropout: float,
        onednn: bool,
        quant_state: Any,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if quant_state is None:
            y = product(rows, weight.T, onednn, bias)
        else:
            y = product_with_packed(rows, weight, quant_state, transposed=True)
            y = y if bias is None else y.add_(bias)
        kept = low_rank = None
        if a is not None and b is not None:
            if dropout:
                kept, share_kept = _dropout_mask(rows, dropout)
                scale /= share_kept
            low_rank = product(rows if kept is None else rows * kept, a.T, onednn).mul_(scale)
            y.addmm_(low_rank, b.T)
        needs_rows = ctx.needs_input_grad[1] or a is not None
        ctx.save_for_backward(rows if needs_rows else None, weight, a, b, low_rank, kept)
        ctx.scale, ctx.onednn, ctx.quant_state = scale, onednn, quant_state
        # Not a view in autograd's eyes, so that the model may go on to change it in place.
        return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[1]))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low_rank, kept = ctx.saved_tensors
        by_y, onednn = upstream.reshape(-1, upstream.shape[-1]).contiguous(), ctx.onednn
        by_x = None
        if ctx.needs_input_grad[0] and ctx.quant_state is None:
            by_x = product(by_y, weight, onednn)
        elif ctx.needs_input_grad[0]:
            by_x = product_with_packed(by_y, weight, ctx.quant_state, transposed=False)
        by_weight = transposed_product(by_y, rows, onednn) if ctx.needs_input_grad[1] else None
        by_bias = by_y.sum(0) if ctx.needs_input_grad[2] else None
        by_a = by_b = None
        if a is not None:
            by_low_rank = product(by_y, b, onednn).mul_(ctx.scale)
            by_a = transposed_product(by_low_rank, rows if kept is None else rows * kept, onednn)
            by_b = transposed_product(by_y, low_rank, onednn)
            if by_x is not None and kept is None:
                by_x.addmm_(by_low_rank, a)
            elif by_x is not None:
                by_x.addcmul_(product(by_low_rank, a, onednn), kept)
        by_x = None if by_x is None else by_x.view(*upstream.shape[:-1], by_x.shape[1])
        return by_x, by_weight, by_bias, by_a, by_b, None, None, None, None


def _dropout_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Which elements stay, and the chance that one does. torch draws one number per element, on a single CPU core;
    this cuts each 64-bit draw into four, which rounds the rate to a multiple of 2^-16."""
    if torch.compiler.is_compiling():  # it fuses the draws with what uses them
        return torch.rand_like(like, dtype=torch.float32) >= rate, 1 - rate
    draws = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device).random_(-(2**63), None)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    kept = draws.view(torch.int16)[: like.numel()].view(like.shape) >= dropped - 2**15
    return kept.view(torch.uint8), 1 - dropped / 2**16
