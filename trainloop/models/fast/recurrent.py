"""Packed rows for a hybrid's recurrent layers, such as the gated delta rule and Mamba 2: no state crosses rows.

A recurrent layer cannot share a prefix, so it gets each row whole.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor, nn

from trainloop.errors import UsageError
from trainloop.models.fast.batch import Layout, to_device
from trainloop.models.fast.kernels import own_class, swap_forward
from trainloop.models.miniature import text_layers

Forward = Callable[..., Tensor]
_OF_ATTENTION = ("row_bounds", "keep_keys", "sequence_group")


@dataclass
class WholeRows:
    """A pack's rows, each with its own copy of a prefix that it shares."""

    lengths: list[int]
    device: torch.device
    gather: Tensor | None = None  # their tokens' places in the pack, if some share a prefix
    scatter: Tensor | None = None  # each place's first copy

    @cached_property
    def boundaries(self) -> dict[str, Tensor]:
        """The delta rule's kernel takes the rows' boundaries. The convolution's and Mamba's take each token's row."""
        cu_seqlens = np.cumsum([0, *self.lengths], dtype=np.int32)
        row_numbers = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        return {
            "cu_seq_lens_q": to_device(cu_seqlens, self.device),
            "cu_seqlens_cpu": torch.from_numpy(cu_seqlens),  # or flash-linear-attention would wait to read them
            "seq_idx": to_device(row_numbers[None], self.device),
        }


def recurrent_layers(model: Any) -> list[nn.Module]:
    """They are known by the convolution along the sequence that each begins with."""

    def is_depthwise(module: nn.Module) -> bool:
        module = getattr(module, "base_layer", module)
        return isinstance(module, nn.Conv1d) and module.groups == module.in_channels

    modules = [module for block in text_layers(model) for module in block.modules()]
    return [each for each in modules if not hasattr(each, "base_layer") and any(map(is_depthwise, each.children()))]


def call_output_projections(model: Any) -> None:
    """In training, Mamba's kernel multiplies by `out_proj.weight` itself, past any adapter or 4-bit packing."""
    for layer in recurrent_layers(model):
        if hasattr(layer, "D") and type(getattr(layer, "out_proj", None)) is not nn.Linear:
            layer.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(layer: nn.Module, inputs: Any) -> None:
    layer.training = False  # its children stay as they are


def separate_rows(model: Any) -> None:
    for layer in recurrent_layers(model):
        swap_forward(layer, _packed_forward)


def _packed_forward(
    self: Any,
    hidden_states: Tensor,
    *args: Any,
    layout: Layout | None = None,
    extras: frozenset[str] = frozenset(),
    key_values: Any = None,
    keep_states: Callable[[nn.Module, Forward, Tensor], Tensor] | None = None,
    **kwargs: Any,
) -> Tensor:
    if kwargs.get("sequence_group") or (layout is None and "row_bounds" in kwargs):
        raise NotImplementedError("a recurrent layer needs whole rows, and their lengths on the host")
    options = {name: value for name, value in kwargs.items() if name not in _OF_ATTENTION}
    forward = partial(self.replaces.forward, self, **options)
    if key_values is not None:
        return key_values.recur(self, forward, hidden_states)
    if keep_states:
        return keep_states(self, forward, hidden_states)
    if layout is None:  # the model's own forward
        return self.replaces.forward(self, hidden_states, *args, **options)

    whole = _whole_rows(layout, hidden_states.device)
    rows = hidden_states if whole.gather is None else hidden_states.index_select(1, whole.gather)
    if "recurrent_kernels" in extras and _is_in_16_bits(rows):
        outputs = in_one_kernel(forward, rows, whole)
    else:
        outputs = row_by_row(forward, rows, whole)
    return outputs if whole.scatter is None else outputs.index_select(1, whole.scatter)


def row_by_row(forward: Forward, rows: Tensor, whole: WholeRows) -> Tensor:
    return torch.cat([forward(row) for row in rows.split(whole.lengths, dim=1)], dim=1)


def in_one_kernel(forward: Forward, rows: Tensor, whole: WholeRows) -> Tensor:
    return forward(rows, **whole.boundaries)


def _is_in_16_bits(rows: Tensor) -> bool:
    return rows.dtype != torch.float32 or torch.is_autocast_enabled(rows.device.type)


@lru_cache(maxsize=2)
def _whole_rows(layout: Layout, device: torch.device) -> WholeRows:
    """Once for all layers: flash-linear-attention keeps what it derives from the boundaries by their identity."""
    prefixes = {segment for context in layout.contexts for segment in context[:-1]}
    if not prefixes:
        return WholeRows(layout.lengths, device)
    rows = [places for segment, places in enumerate(layout.key_places()) if segment not in prefixes]
    gather = np.concatenate(rows)
    _, scatter = np.unique(gather, return_index=True)
    return WholeRows(list(map(len, rows)), device, to_device(gather, device), to_device(scatter, device))


# The packages with kernels for these layers. transformers uses any that is installed, on every path.


def missing_kernels(model: Any) -> list[str]:
    return [package for module, package in _packages(model).items() if find_spec(module) is None]


def installed_kernels(model: Any) -> list[str]:
    return [package for module, package in _packages(model).items() if find_spec(module) is not None]


def _packages(model: Any) -> dict[str, str]:
    """Those that its recurrent layers would use on a GPU, by the name that they are imported as."""
    packages = {}
    for layer in recurrent_layers(model):
        packages["causal_conv1d"] = "causal-conv1d"
        if hasattr(layer, "D"):  # Mamba's skip connection
            packages["mamba_ssm"] = "mamba-ssm"
        elif hasattr(layer, "A_log"):
            packages["fla"] = "flash-linear-attention"
    return packages


def refuse_faulty_fla(model: Any, device: torch.device) -> None:
    """See https://github.com/fla-org/flash-linear-attention/issues/640 and its fix, pull request 983."""
    fla = sys.modules.get("fla")  # the model's code has imported it, if it can be imported
    if fla is None or "fla" not in _packages(model):
        return
    if Version(fla.__version__) < Version("0.6"):
        raise UsageError(
            f"This model would use flash-linear-attention {fla.__version__}, and trainloop needs 0.6 or later. "
            "Run: pip install --upgrade flash-linear-attention"
        )
    import triton

    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    if is_hopper and Version(triton.__version__) < Version("3.7.1"):
        raise UsageError(
            f"flash-linear-attention computes wrong gradients on a Hopper GPU with Triton {triton.__version__}. "
            "Install torch 2.13, which brings Triton 3.7.1, or run: pip uninstall flash-linear-attention fla-core"
        )


def allow_kernels(model: Any, is_allowed: bool) -> None:
    """Whether this process's models of that family use the packages, or transformers' plain PyTorch functions."""
    for name in {own_class(layer).__module__ for layer in recurrent_layers(model)}:
        module = sys.modules[name]
        for attribute, (with_kernel, plain) in _functions_with_kernels(module).items():
            setattr(module, attribute, with_kernel if is_allowed else plain)


@cache
def _functions_with_kernels(module: ModuleType) -> dict[str, tuple[Any, Any]]:
    """transformers has no switch for them. It wraps each plain function in one that prefers the package's."""
    functions = {}
    for attribute, value in vars(module).items():
        wrapper = value
        if isinstance(value, nn.Module):  # the `kernels` package has wrapped it once more
            wrapper = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if inspect.isfunction(wrapper) and wrapper.__code__.co_qualname.startswith("use_kernel_func_from_hub"):
            functions[attribute] = value, inspect.unwrap(wrapper)
    return functions
