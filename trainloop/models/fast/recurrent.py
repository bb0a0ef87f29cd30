"""Packed rows for a hybrid's recurrent layers, such as the gated delta rule and Mamba 2: no state crosses rows.

A recurrent layer cannot share a prefix, so it gets each row whole.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.models.fast.batch import Layout, to_device
from trainloop.models.fast.swapping import swap_forward
from trainloop.models.miniature import text_layers

Forward = Callable[..., Tensor]
_OF_ATTENTION = ("row_bounds", "keep_keys", "sequence_group")


def recurrent_layers(model: Any) -> list[nn.Module]:
    """They are known by the convolution along the sequence that each begins with."""

    def is_depthwise(module: nn.Module) -> bool:
        module = getattr(module, "base_layer", module)
        return isinstance(module, nn.Conv1d) and module.groups == module.in_channels

    modules = [module for block in text_layers(model) for module in block.modules()]
    return [each for each in modules if not hasattr(each, "base_layer") and any(map(is_depthwise, each.children()))]


def missing_kernels(model: Any) -> list[str]:
    """The packages that its recurrent layers would use on a GPU, less those that are installed."""
    needed = {}
    for layer in recurrent_layers(model):
        needed["causal_conv1d"] = "causal-conv1d"
        if hasattr(layer, "D"):  # Mamba's skip connection
            needed["mamba_ssm"] = "mamba-ssm"
        elif hasattr(layer, "A_log"):
            needed["fla"] = "flash-linear-attention"
    return [package for module, package in needed.items() if find_spec(module) is None]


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

    lengths, gather, scatter = _whole_rows(layout, hidden_states.device)
    rows = hidden_states if gather is None else hidden_states.index_select(1, gather)
    if "recurrent_kernels" in extras and _is_in_16_bits(rows):
        outputs = in_one_kernel(forward, rows, lengths)
    else:
        outputs = row_by_row(forward, rows, lengths)
    return outputs if scatter is None else outputs.index_select(1, scatter)


def row_by_row(forward: Forward, rows: Tensor, lengths: list[int]) -> Tensor:
    return torch.cat([forward(row) for row in rows.split(lengths, dim=1)], dim=1)


def in_one_kernel(forward: Forward, rows: Tensor, lengths: list[int]) -> Tensor:
    """The delta rule's kernel takes the rows' boundaries. The convolution's and Mamba's take each token's row."""
    boundaries = to_device(np.cumsum([0, *lengths], dtype=np.int32), rows.device)
    row_numbers = to_device(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[None], rows.device)
    return forward(rows, cu_seq_lens_q=boundaries, seq_idx=row_numbers)


def _is_in_16_bits(rows: Tensor) -> bool:
    return rows.dtype != torch.float32 or torch.is_autocast_enabled(rows.device.type)


def _whole_rows(layout: Layout, device: torch.device) -> tuple[list[int], Tensor | None, Tensor | None]:
    """Their lengths and, if some share a prefix, their tokens' places in the pack and each place's first copy."""
    prefixes = {segment for context in layout.contexts for segment in context[:-1]}
    if not prefixes:
        return layout.lengths, None, None
    rows = [places for segment, places in enumerate(layout.key_places()) if segment not in prefixes]
    gather = np.concatenate(rows)
    _, scatter = np.unique(gather, return_index=True)
    return list(map(len, rows)), to_device(gather, device), to_device(scatter, device)
