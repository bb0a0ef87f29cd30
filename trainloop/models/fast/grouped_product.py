"""How torch's `grouped_mm` runs on a GPU: as one kernel, or as a loop with one product for each group."""

import torch
from torch import Tensor

_overrides: list[torch.library.Library] = []  # torch undoes an override when its library is dropped


def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """torch's own condition, in aten/src/ATen/native/cuda/GroupedBlas.cpp: bf16, on Hopper or a B200's kind."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return False
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def set_looping(is_looping: bool) -> None:
    """Whether all of this process's `grouped_mm` on a GPU, transformers' too, take torch's loop."""
    _overrides.clear()
    if is_looping:
        _loop_on_cuda()


def _loop_on_cuda() -> None:
    loop = torch.library.get_kernel("aten::_grouped_mm", "CPU")  # it only calls `mm`, so it runs on any device
    library = torch.library.Library("aten", "IMPL")
    library.impl("_grouped_mm", loop.call_boxed, "CUDA", with_keyset=True)
    _overrides.append(library)


def as_offsets(ends: Tensor) -> Tensor:
    """The loop reads the groups' ends on the host. One copy spares each product, forward and backward, that wait."""
    if _overrides and not torch.compiler.is_compiling():
        return ends.cpu()
    return ends
