"""Fake tensors, which have shapes but no values, and a meter for the memory that real ones would take on a device.

torch's `FakeTensorMode` counts as well, but takes several times as long. benchmarks/README.md has the figures.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from trainloop.models.device_setup import DeviceSetup

aten = torch.ops.aten
# CUDA's autocast computes these in fp32, and the CPU's does not.
_IN_FP32 = {"layer_norm", "softmax", "log_softmax", "pow", "__pow__", "exp", "log", "rsqrt", "softplus"}


class FakeTensor(Tensor):
    """It wraps a meta tensor and claims to be on the CPU, because autocast does not know the meta device."""

    meta: Tensor

    @staticmethod
    def __new__(cls, meta: Tensor) -> "FakeTensor":
        fake: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        fake.meta = meta
        return fake

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only reached outside a dry run."""
        if not all(isinstance(tensor, FakeTensor) for tensor in _tensors_in(args)):
            raise RuntimeError("The model has kept a tensor from its dry run, which has no values.")
        return _fake_result(operator, args, kwargs or {})

    def tolist(self) -> Any:
        with no_dispatch():
            return torch.ones(self.shape, dtype=self.dtype).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({self.meta})"


def make_fake(model: nn.Module) -> None:
    """Replaces the parameters and buffers of a model that is on the meta device. Tied weights stay tied."""
    fakes = {old: nn.Parameter(FakeTensor(_as_meta(old)), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fakes[parameter])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, FakeTensor(_as_meta(buffer)))


# Counting bytes


@contextmanager
def fake_mode(setup: DeviceSetup) -> Iterator["Meter"]:
    """Inside, code takes the path that it would take on that device."""
    as_on_device = _AsOnCuda() if setup.device.type == "cuda" else nullcontext()
    with torch.random.fork_rng(devices=[]), as_on_device, Meter() as meter:
        yield meter


def fake_autocast(setup: DeviceSetup) -> AbstractContextManager[Any]:
    """The device's own would not apply to fake tensors."""
    return replace(setup, device=torch.device("cpu")).autocast()


class Meter(TorchDispatchMode):
    """Inside, every new tensor is fake, and counts for as long as its storage lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def add(self, size: int) -> None:
        self.live_bytes += size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(_tensors_in([args, *kwargs.values()]))
        if inputs and all(map(_is_real_index, inputs)):  # models branch on these, as on whether a batch has padding
            return operator(*args, **kwargs)
        result = _fake_result(operator, args, kwargs)
        if _returns_a_view(operator):
            return result

        for storage in _storages_of(result) - _storages_of(inputs):
            self.storages.add(storage)
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + _workspace_bytes(operator, args))
        return result


def _is_real_index(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not tensor.is_floating_point()


def _storages_of(value: Any) -> set[UntypedStorage]:
    return {tensor.meta.untyped_storage() for tensor in _tensors_in(value) if isinstance(tensor, FakeTensor)}


def _workspace_bytes(operator: Any, args: Any) -> int:
    """Flash attention sums the queries' gradient in fp32, and that of shared keys and values for each head apart."""
    if operator.overloadpacket.__name__ != "_varlen_attn_backward":
        return 0
    query, key = args[1:3]
    sharing_heads = query.shape[1] // key.shape[1]
    return 4 * query.numel() + (2 * sharing_heads * key.nbytes if sharing_heads > 1 else 0)


class _AsOnCuda(TorchFunctionMode):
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
        if is_widened and isinstance(args[0], FakeTensor) and args[0].is_floating_point():
            args = args[0].float(), *args[1:]
        return function(*args, **kwargs)


# What an operator returns


def _fake_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.data_dependent_output in operator.tags:
        return _made_up_value(operator, args, kwargs)
    if _returns_a_view(operator):
        return _mapped(FakeTensor, _on_meta(operator, args, kwargs))
    if operator is aten.scatter_add.default:  # gather's backward pass, which for real tensors is in place
        return args[0]
    if not operator._schema.returns:
        return None
    if operator._schema.returns[0].alias_info is None:  # it returns new tensors
        shaped_kwargs = {name: _mapped(_Shape.of, value) for name, value in kwargs.items()}
        shapes = _result_shapes(operator, *_mapped(_Shape.of, args), **shaped_kwargs)
        return _mapped(lambda shape: FakeTensor(_as_meta(shape)), shapes)

    changed = kwargs.get("out", args[0])
    if torch.Tag.inplace_view in operator.tags or "out" in kwargs:  # these may change its shape
        meta = _on_meta(operator, args, kwargs)
        with no_dispatch():
            changed.as_strided_(meta.shape, meta.stride(), meta.storage_offset())
    return changed


def _made_up_value(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For `item`, `equal` and the like. Every number is 0, and every condition holds."""
    if not any(isinstance(tensor, FakeTensor) for tensor in _tensors_in(args)):
        return operator(*args, **kwargs)
    if operator is not aten._local_scalar_dense.default or args[0].dtype == torch.bool:
        return True
    return 0.0 if args[0].is_floating_point() else 0


class _Shape(NamedTuple):
    size: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Shape":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)


@lru_cache(maxsize=50_000, typed=True)
def _result_shapes(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Most meta kernels are slow Python, and each layer asks them what the one before did."""
    return _mapped(_Shape.of, _on_meta(operator, args, kwargs))


def _on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where a result's size depends on values, it is the largest that it can be."""
    args = _mapped(_as_meta, args)
    kwargs = {name: _mapped(_as_meta, value) for name, value in kwargs.items()}
    if _takes_a_device(operator):
        kwargs["device"] = torch.device("meta")
    if operator is aten.nonzero.default:
        return args[0].new_empty(args[0].numel(), args[0].dim(), dtype=torch.long)
    if operator is aten.index.Tensor:
        indices: list[Tensor | None] = []
        for index in args[1]:
            is_mask = index is not None and index.dtype == torch.bool
            indices += [index.new_empty(index.numel(), dtype=torch.long)] * index.dim() if is_mask else [index]
        return operator(args[0], indices)
    if operator is aten._grouped_mm.default:  # torch's own meta kernel takes only bf16
        left, right = args[:2]
        offsets = args[2] if len(args) > 2 else kwargs["offs"]
        groups = [len(offsets)] if right.dim() == 2 and left.dim() == 2 else []
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
    if operator is aten.histc.default:  # and this one only floats
        return args[0].new_empty(args[1] if len(args) > 1 else 100)
    return operator(*args, **kwargs)


def _as_meta(value: Tensor | _Shape) -> Tensor:
    if isinstance(value, _Shape):
        return torch.empty_strided(value.size, value.strides, dtype=value.dtype, device="meta")
    return value.meta if isinstance(value, FakeTensor) else value.detach().to("meta")


def _returns_a_view(operator: Any) -> bool:
    return operator.is_view or operator is aten._unsafe_view.default


@cache
def _takes_a_device(operator: Any) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Operators nest tensors only in lists and tuples, and torch's general walk would double a dry run's time."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (Tensor, _Shape)):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(_mapped(function, item) for item in value)
    return value
