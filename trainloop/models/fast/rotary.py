"""Rotary embeddings in three kernels each way, where transformers' function and its gradient take fifteen."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from trainloop.models.fast.swapping import own_class, swap_forward

FUNCTION = "apply_rotary_pos_emb"  # transformers' attention layers find it among their module's globals


def install_fused_rotary(model: Any) -> None:
    for module in model.modules():
        if _forward_with_our_function(own_class(module)):
            swap_forward(module, _forward)


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Only packed rows come with `extras`, and the start-up check has tried no others."""
    if torch.compiler.is_compiling() or "extras" not in kwargs:
        return self.replaces.forward(self, *args, **kwargs)
    return _forward_with_our_function(self.replaces)(self, *args, **kwargs)


@cache
def _forward_with_our_function(kind: Any) -> Any:
    """The layer's own code, with other globals. None unless it rotates as Llama does."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or FUNCTION not in forward.__code__.co_names:
        return None
    own_function: Any = forward.__globals__.get(FUNCTION)
    if not _rotates_halves(own_function):
        return None
    names = forward.__globals__ | {FUNCTION: partial(_rotate_both, own_function)}
    changed = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    changed.__kwdefaults__ = forward.__kwdefaults__
    return changed


def _rotates_halves(function: Any) -> bool:
    """Other families pair neighbouring features, or take other arguments."""
    x, cos, sin = torch.randn(3, 1, 1, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        return torch.allclose(function(x, x, cos[0], sin[0])[0], _Rotation.apply(x, cos, sin), atol=1e-5)
    except Exception:
        return False


def _rotate_both(own_function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if options or len(arguments) != 4:
        return own_function(*arguments, **options)
    query, key, cos, sin = arguments
    if cos.shape[-1] != query.shape[-1]:  # only a part of each head turns
        return own_function(*arguments)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _Rotation.apply(query, cos, sin), _Rotation.apply(key, cos, sin)


class _Rotation(torch.autograd.Function):
    """x cos + [-second half, first half] sin."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _mix_halves(x, cos, first_sin, second_sin, sign=-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, dim=-1)
        return _mix_halves(upstream, cos, second_sin, first_sin, sign=1), None, None


def _mix_halves(x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
    mixed = x * cos
    first, second = x.chunk(2, dim=-1)
    mixed_first, mixed_second = mixed.chunk(2, dim=-1)
    mixed_first.addcmul_(second, into_first, value=sign)
    mixed_second.addcmul_(first, into_second, value=-sign)
    return mixed
