"""Counts the memory that computing with fake tensors would take on a device."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast import head
from trainloop.models.memory.phantom import Phantom, run_on_phantoms, tensors_in

# CUDA's autocast computes these in fp32, and the CPU's does not.
_IN_FP32 = {"layer_norm", "softmax", "log_softmax", "pow", "__pow__", "exp", "log", "rsqrt", "softplus"}


class Meter(TorchDispatchMode):
    """Inside, every new tensor is fake, and counts for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def add(self, size: int) -> None:
        self.live_bytes += size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([args, *kwargs.values()]))
        if inputs and all(map(_is_real_index, inputs)):  # models branch on these, as on whether a batch has padding
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.scatter_add.default:  # gather's backward pass, which for real tensors is in place
            return args[0]
        result = run_on_phantoms(operator, args, kwargs)
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return result

        known = {tensor.meta.untyped_storage() for tensor in inputs if isinstance(tensor, Phantom)}
        for tensor in tensors_in(result):
            if isinstance(tensor, Phantom) and (storage := tensor.meta.untyped_storage()) not in known:
                known.add(storage)
                self.storages.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + _workspace_bytes(operator, args))
        return result


def _workspace_bytes(operator: Any, args: Any) -> int:
    """Flash attention sums the queries' gradient in fp32, and that of shared keys and values for each head apart."""
    if operator.overloadpacket.__name__ != "_varlen_attn_backward":
        return 0
    query, key = args[1:3]
    sharing_heads = query.shape[1] // key.shape[1]
    return 4 * query.numel() + (2 * sharing_heads * key.nbytes if sharing_heads > 1 else 0)


def _is_real_index(tensor: Tensor) -> bool:
    return not isinstance(tensor, Phantom) and not tensor.is_floating_point()


@contextmanager
def dry_run(setup: DeviceSetup) -> Iterator[Meter]:
    """Inside, code takes the path that it would take on that device."""
    as_on_device = _as_on_cuda() if setup.device.type == "cuda" else nullcontext()
    with torch.random.fork_rng(devices=[]), as_on_device, Meter() as meter:
        yield meter


@contextmanager
def _as_on_cuda() -> Iterator[None]:
    score_chunk = head._score_chunk

    def without_triton(logits: Tensor, targets: Tensor, options: Any, with_slope: bool, row_weights: Any) -> Any:
        if not options.fused_softmax:
            return score_chunk(logits, targets, options, with_slope, row_weights)
        return logits.new_empty(len(logits), dtype=torch.float32), logits if with_slope else None

    head._score_chunk = without_triton
    try:
        with _CudaOperators():
            yield
    finally:
        head._score_chunk = score_chunk


def fake_autocast(setup: DeviceSetup) -> Any:
    """The device's own would not apply to fake tensors."""
    return replace(setup, device=torch.device("cpu")).autocast()


class _CudaOperators(TorchFunctionMode):
    """Without a GPU, autograd refuses tensors that claim to be on one. So these operators keep what CUDA's would."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if function is functional.rms_norm:  # fused on CUDA, as only layer_norm is on a CPU
            return functional.layer_norm(args[0], args[1], kwargs["weight"])
        if function is functional.dropout and kwargs["training"] and kwargs["p"]:  # its mask is of bytes
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if function is functional.scaled_dot_product_attention:
            kwargs.pop("dropout_p", None)  # with it, a CPU would keep all scores
            if kwargs.get("attn_mask") is not None and args[0].shape[1] != args[1].shape[1]:
                with sdpa_kernel(SDPBackend.MATH):  # CUDA's fused kernels take a mask or shared keys, but not both
                    return function(*args, **kwargs)
        is_widened = getattr(function, "__name__", "") in _IN_FP32 and torch.is_autocast_enabled("cpu")
        if is_widened and isinstance(args[0], Phantom) and args[0].is_floating_point():
            args = args[0].float(), *args[1:]
        return function(*args, **kwargs)
