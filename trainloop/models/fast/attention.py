"""Attention for packed rows: each attends to itself and its shared prefixes, so no mask over the pack is built."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from trainloop import compat
from trainloop.models.fast import varlen_cpu
from trainloop.models.fast.batch import Layout, RowBounds, to_device
from trainloop.models.fast.blocked_attention import blocked_attention
from trainloop.models.fast.kernels import own_class
from trainloop.models.loading import quiet_transformers
from trainloop.models.sequence_group import SequenceGroup, attend_across_ranks

PACKED_ATTENTION = "trainloop_packed"
SHORT_ROW = 256
WIDEST_FLASH_HEAD = 256

Options = dict[str, Any]

SHORTEST_GROUP = 32  # shorter segments are cheaper to pad than to launch apart


class Cache(Protocol):
    """Holds the keys and values of earlier tokens, for sampling."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor: ...


def use_attention(model: Any, name: str) -> None:
    if model.config._attn_implementation != name:
        with quiet_transformers():
            model.set_attn_implementation(name)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    row_bounds: RowBounds | None = None,
    extras: frozenset[str] = frozenset(),
    sequence_group: SequenceGroup | None = None,
    key_values: Cache | None = None,
    keep_keys: Callable[[nn.Module, Tensor, Tensor], None] | None = None,
    keep_states: Any = None,  # for recurrent layers
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as transformers' kernels do."""
    if key_values is not None:
        return key_values.attend(module, query, key, value, options), None
    if keep_keys:
        keep_keys(module, key, value)
    if row_bounds is None or attention_mask is not None:
        raise NotImplementedError("the model does not hand the rows' boundaries to its attention layers")
    if layout is None:  # the pack is tensors alone
        if not _fits_one_kernel(query, value, options):
            raise NotImplementedError("the variable-length kernel cannot compute this model's attention")
        return attend_in_one_kernel(query, key, value, row_bounds, options), None

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if "varlen" in extras and value.dtype != torch.float32 and _fits_one_kernel(query, value, options):
            return attend_in_one_kernel(query, key, value, row_bounds, options)
        if "grouped_attention" in extras:
            return _attend_in_groups(module, query, key, value, layout, options)
        return attend_row_by_row(module, query, key, value, layout, options, "blocked_attention" in extras)

    if sequence_group is None or keep_keys:  # a rank that samples has its prompts whole
        return attend(module, query, key, value), None
    return attend_across_ranks(attend, sequence_group, sum(layout.lengths), module, query, key, value), None


def attend_in_one_kernel(query: Tensor, key: Tensor, value: Tensor, bounds: RowBounds, options: Options) -> Tensor:
    """The variable-length flash kernel. It aligns each segment's queries with the end of its keys."""
    # Not `tensor[0]`, whose backward pass fills a new tensor in another layout.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if bounds.key_places is not None:
        # The kernel leaves the gradient of spare keys undefined. They point to one more place, which takes that.
        key, value = (pad(tensor, (0, 0, 0, 0, 0, 1)).index_select(0, bounds.key_places) for tensor in (key, value))
    longest = bounds.longest.shape[0]
    attended = compat.varlen_attention(
        query,
        key,
        value,
        bounds.cu_seqlens_q,
        bounds.cu_seqlens_k,
        longest,
        longest,
        scale=options.get("scaling"),
        window_size=((options.get("sliding_window") or 0) - 1, 0),
    )
    return attended[None]


def _attend_in_groups(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options
) -> Tensor:
    """For a GPU without that kernel: one call for all segments of like length."""

    def pick(tensor: Tensor, places: Tensor) -> Tensor:
        return tensor[0].transpose(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)

    groups, found_at = _padded_groups(layout, query.device)
    attended = []
    for group in groups:
        inputs = pick(query, group.queries), pick(key, group.keys), pick(value, group.keys)
        attended.append(attend_at(module, *inputs, group.positions, options, repeat_keys=True).flatten(0, 1))
    return torch.cat(attended).index_select(0, found_at)[None]


def attend_row_by_row(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options, blocked: bool
) -> Tensor:
    """For a CPU, where a call costs little and padding much."""
    queries, keys, values = (tensor.split(layout.lengths, dim=2) for tensor in (query, key, value))
    blocked = blocked and not _needs_own_kernel(options) and not options.get("dropout")
    attended = []
    for query, context in zip(queries, layout.contexts, strict=True):
        key, value = _joined(keys, context), _joined(values, context)
        length, earlier = key.shape[2], key.shape[2] - query.shape[2]
        if blocked and (length > SHORT_ROW or value.dtype != torch.float32):  # else torch's kernel is as fast
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            attended.append(blocked_attention(query, key, value, scale, options.get("sliding_window") or length))
        else:
            positions = torch.arange(earlier, length, device=query.device)[None] if earlier else None
            attended.append(attend_at(module, query, key, value, positions, options))
    return attended[0] if len(attended) == 1 else torch.cat(attended, dim=1)


def _joined(parts: tuple[Tensor, ...], chosen: list[int]) -> Tensor:
    return parts[chosen[0]] if len(chosen) == 1 else torch.cat([parts[index] for index in chosen], dim=2)


def attend_at(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor | None,
    options: Options,
    repeat_keys: bool = False,
) -> Tensor:
    """`positions` has each query's index among its keys, (segments, queries), unless queries and keys start alike."""
    length = key.shape[2]
    window = options.get("sliding_window") or length
    own_kernel = _needs_own_kernel(options)
    visible = None
    if own_kernel or positions is not None or length > window:
        of_keys = torch.arange(length, device=query.device)
        of_queries = (of_keys[None] if positions is None else positions)[:, None, :, None]
        visible = (of_keys <= of_queries) & (of_keys > of_queries - window)
    if own_kernel:
        assert visible is not None
        bias = query.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(query.dtype).min)
        eager = sys.modules[own_class(module).__module__].eager_attention_forward
        return eager(module, query, key, value, bias, **options)[0]
    # CUDA's memory-efficient kernel shares no keys between heads, and its fallback holds all scores.
    if repeat_keys or query.is_cuda:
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


def _needs_own_kernel(options: Options) -> bool:
    """SDPA can express neither capped scores nor attention sinks."""
    return options.get("softcap") is not None or options.get("s_aux") is not None


def _fits_one_kernel(query: Tensor, value: Tensor, options: Options) -> bool:
    if _needs_own_kernel(options) or options.get("dropout"):
        return False
    width = value.shape[-1]
    return query.shape[-1] == width and width % 8 == 0 and width <= WIDEST_FLASH_HEAD


# The indices for attention in groups. They are made once for all layers.


@dataclass
class _Group:
    """Segments of like length, each padded with copies of its last token."""

    queries: Tensor  # (segments, queries) places in the pack
    keys: Tensor  # (segments, keys)
    positions: Tensor | None  # (segments, queries) each query's index among its keys, if a prefix comes before it


@lru_cache(maxsize=2)
def _padded_groups(layout: Layout, device: torch.device) -> tuple[list[_Group], Tensor]:
    """The groups, and where each token of the pack is among their queries. Padding at most doubles a length."""
    contexts = layout.key_places()
    members = defaultdict(list)
    for length, context in zip(layout.lengths, contexts, strict=True):
        members[_size_class(length), _size_class(len(context))].append((length, context))

    groups, found_at, padded_tokens = [], np.empty(sum(layout.lengths), dtype=np.int64), 0
    for segments in members.values():
        queries = _padded([context[-length:] for length, context in segments])
        keys = _padded([context for _, context in segments])
        positions = None
        if any(len(context) > length for length, context in segments):
            positions = to_device(_padded([np.arange(len(context))[-length:] for length, context in segments]), device)
        groups.append(_Group(to_device(queries, device), to_device(keys, device), positions))
        for length, context in segments:
            found_at[context[-length:]] = padded_tokens + np.arange(length)
            padded_tokens += queries.shape[1]
    return groups, to_device(found_at, device)


def _size_class(length: int) -> int:
    return (max(length, SHORTEST_GROUP) - 1).bit_length()


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows]).astype(np.int64)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
compat.register_varlen_attention_on_cpu(varlen_cpu.forward, varlen_cpu.backward)
