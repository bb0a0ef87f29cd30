"""Attention for packed rows: each row attends to itself alone, so no mask over the whole pack is ever built."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED_ATTENTION = "trainloop_packed"
_NEEDS_OWN_KERNEL = ("softcap", "s_aux")  # capped scores and attention sinks, which SDPA cannot express


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    row_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as transformers' kernels do."""
    if row_lengths is None or attention_mask is not None:
        raise NotImplementedError("the model does not hand the rows' boundaries to its attention layers")
    rows = zip(*(tensor.split(row_lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_attend(module, *row, options) for row in rows], dim=1), None


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    length, window = query.shape[2], options.get("sliding_window")
    own_kernel = any(options.get(name) is not None for name in _NEEDS_OWN_KERNEL)
    visible = None
    if own_kernel or (window and length > window):
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if own_kernel:
        assert visible is not None
        bias = query.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(query.dtype).min)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, bias[None, None], **options)[0]
    if query.is_cuda and (visible is not None or not _flash_applies(query)):
        # Only the flash kernel shares keys between heads; the fallback would build the whole score matrix.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    attended = scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=visible,
        dropout_p=options.get("dropout", 0.0),
        is_causal=visible is None,
        scale=options.get("scaling"),
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return attended.transpose(1, 2)


def _flash_applies(query: Tensor) -> bool:
    return query.dtype != torch.float32 or torch.is_autocast_enabled("cuda")


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
