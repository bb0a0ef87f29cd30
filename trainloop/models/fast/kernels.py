"""Gives a module another forward by swapping its class, and has faster ones for norms, MLPs and rotary embeddings."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.models.memory.long_rows import in_tiles

ROTARY_FUNCTION = "apply_rotary_pos_emb"  # transformers' attention layers find it among their module's globals


def own_class(module: nn.Module) -> Any:
    """The class that the model gave it."""
    return getattr(type(module), "replaces", type(module))


def swap_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` finds the module's own as `self.replaces.forward`."""
    module.__class__ = _with_forward(own_class(module), forward)


@cache
def _with_forward(kind: Any, forward: Callable[..., Any]) -> type[Any]:
    return type(kind.__name__, (kind,), {"forward": forward, "replaces": kind})


def restore_classes(model: nn.Module) -> None:
    for module in model.modules():
        if "replaces" in vars(type(module)):  # else it is the model's own, or FSDP's around one of ours
            module.__class__ = own_class(module)


def hooks_of(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The modules' own dicts, which show later hooks too. A way around a module's call would pass over these."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [getattr(module, kind) for module in modules for kind in kinds]


# Norms and MLPs


def install_fused_norm(model: Any) -> None:
    for module in model.modules():
        if _repeats_llama(module, "RMSNorm"):
            swap_forward(module, _fused_norm)


def install_liger(model: Any) -> None:
    for module in model.modules():
        if _repeats_llama(module, "RMSNorm"):
            swap_forward(module, _liger_norm)
        elif is_swiglu(module):
            swap_forward(module, _liger_mlp)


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


def is_swiglu(module: Any) -> bool:
    return _repeats_llama(module, "MLP") and "SiLU" in type(module.act_fn).__name__


# The compiler fuses a plain layer with its neighbours, which it cannot do with these.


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


# Rotary embeddings in three kernels each way, where transformers' function and its gradient take fifteen.


def install_fused_rotary(model: Any) -> None:
    for module in model.modules():
        if _forward_with_our_function(own_class(module)):
            swap_forward(module, _attention_with_fused_rotary)


def _attention_with_fused_rotary(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Only packed rows come with `extras`, and the start-up check has tried no others."""
    if torch.compiler.is_compiling() or "extras" not in kwargs:
        return self.replaces.forward(self, *args, **kwargs)
    return _forward_with_our_function(self.replaces)(self, *args, **kwargs)


@cache
def _forward_with_our_function(kind: Any) -> Any:
    """The layer's own code, with other globals. None unless it rotates as Llama does."""
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or ROTARY_FUNCTION not in forward.__code__.co_names:
        return None
    own_function: Any = forward.__globals__.get(ROTARY_FUNCTION)
    if not _rotates_halves(own_function):
        return None
    names = forward.__globals__ | {ROTARY_FUNCTION: partial(_rotate_both, own_function)}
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
