"""Products with a matrix that bitsandbytes has packed into 4 bits."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def unpack(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    """`state` is bitsandbytes' QuantState. On a GPU the result lasts only until the next one of its size."""
    return _unpack(packed, _scales_of(state), list(state.shape), state.blocksize, state.quant_type, dtype)


def product_with_packed(rows: Tensor, packed: Tensor, state: Any, transposed: bool) -> Tensor:
    """rows @ W or, if `transposed`, rows @ W.T. It has no gradient."""
    return _product(rows, packed, _scales_of(state), list(state.shape), state.blocksize, state.quant_type, transposed)


def _scales_of(state: Any) -> list[Tensor]:
    """Each block's scale. If those are quantised too, also their own scales, their code and their mean."""
    return [state.absmax, state.state2.absmax, state.state2.code, state.offset] if state.nested else [state.absmax]


def _unpack(
    packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, dtype: torch.dtype
) -> Tensor:
    operators, absmax = torch.ops.bitsandbytes, scales[0]
    if len(scales) > 1:
        absmax = operators.dequantize_blockwise(*scales[:3], 256, torch.float32).add_(scales[3])
    as_matrix = [torch.Size(shape[:-1]).numel(), shape[-1]]
    if not packed.is_cuda:
        return operators.dequantize_4bit(packed, absmax, block, kind, as_matrix, dtype).view(shape)
    buffer = unpacking_buffer(torch.Size(shape).numel(), dtype, packed.device).view(as_matrix)
    operators.dequantize_4bit.out(packed, absmax, block, kind, as_matrix, dtype, out=buffer)
    return buffer.view(shape)


@cache
def unpacking_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """All layers share it. It never moves, since a CUDA graph holds its address."""
    return torch.empty(size, dtype=dtype, device=device)


# As one operator, or the compiler would keep the forward's unpacked matrix for the backward pass.
@torch.library.custom_op("trainloop::product_with_packed", mutates_args=())
def _product(
    rows: Tensor, packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, transposed: bool
) -> Tensor:
    weight = _unpack(packed, scales, shape, block, kind, rows.dtype)
    return rows @ (weight.T if transposed else weight)


@_product.register_fake
def _(rows: Tensor, packed: Tensor, scales: Any, shape: list[int], block: int, kind: str, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], shape[0] if transposed else shape[1])
