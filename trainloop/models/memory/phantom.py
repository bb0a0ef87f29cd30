"""Tensors that have shapes but no values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

aten = torch.ops.aten
META = torch.device("meta")
MOST_RESULTS_KEPT = 50_000


class Phantom(Tensor):
    """It computes on the meta device but claims to be on the CPU, because autocast does not know the meta device.

    torch's FakeTensor does that too, but transformers recognises one, and then skips the code that waits for values.
    """

    meta: Tensor

    @staticmethod
    def __new__(cls, meta: Tensor) -> "Phantom":
        phantom: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        phantom.meta = meta
        return phantom

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only reached outside a rehearsal."""
        if not all(isinstance(tensor, Phantom) for tensor in tensors_in(args)):
            raise RuntimeError("The model has kept a tensor from its rehearsal, which has no values.")
        return run_on_phantoms(operator, args, kwargs or {})

    def tolist(self) -> Any:
        with no_dispatch():
            return torch.ones(self.shape, dtype=self.dtype).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Phantom({self.meta})"


def make_phantom(model: nn.Module) -> None:
    """Replaces the parameters and buffers of a model that is on the meta device."""
    phantoms: dict[Tensor, Any] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in phantoms:
                phantoms[parameter] = nn.Parameter(Phantom(_as_meta(parameter.detach())), parameter.requires_grad)
            setattr(module, name, phantoms[parameter])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, Phantom(_as_meta(buffer)))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Operators nest tensors only in lists and tuples, and torch's general walk would double a rehearsal's time."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _mapped(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple(_mapped(function, item, kind) for item in value)
    return value


def picks_by_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _as_meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, Phantom) else tensor.detach().to(META)


def run_on_phantoms(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.data_dependent_output in operator.tags:
        return _made_up_value(operator, args, kwargs)
    metas = _mapped(_as_meta, args)
    options = {name: _mapped(_as_meta, value) for name, value in kwargs.items()}
    if _takes_a_device(operator):
        options["device"] = META
    if operator.is_view or operator is aten._unsafe_view.default:
        return _mapped(Phantom, operator(*metas, **options))
    if not operator._schema.is_mutable:
        return _mapped(Phantom, _new_results(operator, metas, options))

    changed = list(tensors_in(kwargs.get("out", args[0])))
    if operator._schema.returns and operator._schema.returns[0].alias_info is None:
        return _mapped(Phantom, operator(*metas, **options))
    if torch.Tag.inplace_view in operator.tags or "out" in kwargs:  # these may change its shape
        meta = operator(*metas, **options)
        with no_dispatch():
            changed[0].as_strided_(meta.shape, meta.stride(), meta.storage_offset())
    return changed[0] if operator._schema.returns else None


@cache
def _takes_a_device(operator: Any) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments)


@dataclass(frozen=True)
class _Shape:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Shape":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.size, self.strides, dtype=self.dtype, device=META)


_results: dict[Any, Any] = {}


def _new_results(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most meta kernels are slow Python, and each layer asks them what the one before did."""
    values = (*args, *kwargs.values())
    key = (operator, _mapped(_Shape.of, values), tuple(map(type, values)), tuple(kwargs))
    if key not in _results:
        if len(_results) > MOST_RESULTS_KEPT:
            _results.clear()
        _results[key] = _mapped(_Shape.of, _run_on_meta(operator, args, kwargs))
    return _mapped(_Shape.empty, _results[key], _Shape)


def _run_on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where a result's size depends on values, it is the largest that it can be."""
    if operator is aten.nonzero.default:
        return torch.empty(args[0].numel(), args[0].dim(), dtype=torch.long, device=META)
    if operator.overloadpacket is aten.index and picks_by_mask(args[1]):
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


def _made_up_value(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(tensor, Phantom) for tensor in tensors_in(args)):
        return operator(*args, **kwargs)
    if operator is not aten._local_scalar_dense.default or args[0].dtype == torch.bool:
        return True
    return 0.0 if args[0].is_floating_point() else 0
