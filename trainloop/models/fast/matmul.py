"""The fastest matrix product for this device.

Kernels differ in their last bits, so the choice follows from the hardware and never from a timing.
"""

import os
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# oneDNN and torch each cache a kernel per shape. Every micro-batch brings new shapes, and at the default of 1024
# the long-lived entries pin gigabytes of the heap. Both read these at their first use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

THIN = 16  # columns, as LoRA's factors have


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
