"""Counts what computing with phantoms would cost on a device."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from trainloop.models.memory.phantom import Phantom, picks_by_mask, run_on_phantoms, tensors_in

aten = torch.ops.aten
_ONLY_ALLOCATE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Reading:
    live_bytes: int = 0
    peak_bytes: int = 0
    flops: int = 0
    launches: int = 0  # operators that would start a kernel
    host_syncs: int = 0  # those that would make the host wait for the device


class Meter(TorchDispatchMode):
    """Inside, every new tensor is a phantom, and counts for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self.reading = Reading()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, reading = kwargs or {}, self.reading
        result = run_on_phantoms(operator, args, kwargs)
        if operator.is_view or operator is aten._unsafe_view.default:
            return result

        inputs = [tensor for tensor in tensors_in([args, *kwargs.values()]) if isinstance(tensor, Phantom)]
        reading.host_syncs += bool(inputs) and _waits_for_values(operator, args)
        reading.launches += operator.overloadpacket not in _ONLY_ALLOCATE
        reading.flops += _flops(operator.overloadpacket, args, kwargs, result)
        known = {tensor.meta.untyped_storage() for tensor in inputs}
        for tensor in tensors_in(result):
            if isinstance(tensor, Phantom) and (storage := tensor.meta.untyped_storage()) not in known:
                known.add(storage)
                reading.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        reading.peak_bytes = max(reading.peak_bytes, reading.live_bytes)
        return result

    def _free(self, size: int) -> None:
        self.reading.live_bytes -= size


def _waits_for_values(operator: Any, args: Any) -> bool:
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return picks_by_mask(args[1])
    return not _NEED_VALUES.isdisjoint(operator.tags)


def _flops(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Attention counts as if every query met all keys of the longest row."""
    if operator is aten._grouped_mm:  # each row meets one expert's matrix
        return 2 * args[0].numel() * args[1].shape[-1]
    if operator is aten._scaled_dot_product_flash_attention_for_cpu:
        return 4 * args[0].numel() * args[1].shape[2]
    if operator is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 10 * args[1].numel() * args[2].shape[2]
    if operator.__name__ == "_varlen_attn":
        return 4 * args[0].numel() * args[6]
    if operator.__name__ == "_varlen_attn_backward":
        return 10 * args[1].numel() * args[9]
    return flop_registry[operator](*args, **kwargs, out_val=result) if operator in flop_registry else 0
