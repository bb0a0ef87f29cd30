"""Attention for packed rows: each attends to itself and its shared prefixes, so no mask over the pack is built."""

import sys
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trainloop import compat
from trainloop.models.fast.batch import Layout
from trainloop.models.fast.blocked_attention import blocked_attention

PACKED_ATTENTION = "trainloop_packed"
SHORT_ROW = 256


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    extras: frozenset[str] = frozenset(),
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as transformers' kernels do."""
    if layout is None or attention_mask is not None:
        raise NotImplementedError("the model does not hand the rows' boundaries to its attention layers")
    queries, keys, values = (tensor.split(layout.lengths, dim=2) for tensor in (query, key, value))
    if "varlen" in extras and _flash_applies(value) and not _needs_own_kernel(options):
        return _attend_in_one_kernel(query, keys, values, layout, options), None
    blocked = "blocked_attention" in extras
    attended = [
        _attend(module, segment_query, _joined(keys, context), _joined(values, context), blocked, options)
        for segment_query, context in zip(queries, layout.contexts, strict=True)
    ]
    return torch.cat(attended, dim=1), None


def _joined(parts: tuple[Tensor, ...], chosen: list[int]) -> Tensor:
    return parts[chosen[0]] if len(chosen) == 1 else torch.cat([parts[index] for index in chosen], dim=2)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, blocked: bool, options: dict[str, Any]
) -> Tensor:
    length, earlier = key.shape[2], key.shape[2] - query.shape[2]
    window = options.get("sliding_window") or length
    own_kernel = _needs_own_kernel(options)
    # On short rows in fp32, torch's kernel is as fast.
    pays = length > SHORT_ROW or value.dtype != torch.float32
    if blocked and pays and not own_kernel and not options.get("dropout"):
        return blocked_attention(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5, window)
    visible = None
    if own_kernel or earlier or length > window:
        visible = query.new_ones(query.shape[2], length, dtype=torch.bool).tril(earlier).triu(earlier + 1 - window)
    if own_kernel:
        assert visible is not None
        bias = query.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(query.dtype).min)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, bias[None, None], **options)[0]
    if query.is_cuda and (visible is not None or not _flash_applies(value)):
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


def _attend_in_one_kernel(
    query: Tensor, keys: tuple[Tensor, ...], values: tuple[Tensor, ...], layout: Layout, options: dict[str, Any]
) -> Tensor:
    """CUDA's variable-length flash kernel. It aligns each segment's queries with the end of its keys."""
    order = [index for context in layout.contexts for index in context]
    key_lengths = [sum(layout.lengths[index] for index in context) for context in layout.contexts]
    bounds = torch.tensor([[0, *accumulate(lengths)] for lengths in (layout.lengths, key_lengths)], dtype=torch.int32)
    bounds = bounds.pin_memory().to(query.device, non_blocking=True)
    query, key, value = (
        tensor[0].transpose(0, 1).to(values[0].dtype)
        for tensor in (query, _joined(keys, order), _joined(values, order))
    )
    attended = compat.varlen_attention(
        query,
        key,
        value,
        bounds[0],
        bounds[1],
        max(layout.lengths),
        max(key_lengths),
        scale=options.get("scaling"),
        window_size=((options.get("sliding_window") or 0) - 1, 0),
    )
    return attended[None]


def _needs_own_kernel(options: dict[str, Any]) -> bool:
    """SDPA can express neither capped scores nor attention sinks."""
    return options.get("softcap") is not None or options.get("s_aux") is not None


def _flash_applies(value: Tensor) -> bool:
    return value.is_cuda and value.dtype != torch.float32


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
