"""A CPU's kernel for torch's variable-length attention, which comes with one for CUDA only.

It reads the rows' bounds inside the operator, where the compiler does not look. So a block compiles whole on a CPU too.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    scale: float | None,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Takes (tokens, heads, width). Returns the result, and the log of each softmax's sum as (heads, tokens)."""
    attended = torch.empty_like(query)
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    for queries, keys, masking in _rows(query_bounds, key_bounds, window, query.dtype):
        row = _by_head(query, queries), _by_head(key, keys), _by_head(value, keys)
        row_attended, row_log_sums = aten._scaled_dot_product_flash_attention_for_cpu(*row, scale=scale, **masking)
        _by_head(attended, queries).copy_(row_attended)
        log_sums[:, queries] = row_log_sums[0]
    return attended, log_sums


def backward(
    grad_attended: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attended: Tensor,
    log_sums: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    scale: float | None,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
    for queries, keys, masking in _rows(query_bounds, key_bounds, window, query.dtype):
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            _by_head(grad_attended, queries),
            _by_head(query, queries),
            _by_head(key, keys),
            _by_head(value, keys),
            _by_head(attended, queries),
            log_sums[None, :, queries],
            scale=scale,
            **masking,
        )
        _by_head(grad_query, queries).copy_(gradients[0])
        _by_head(grad_key, keys).copy_(gradients[1])
        _by_head(grad_value, keys).copy_(gradients[2])
    return grad_query, grad_key, grad_value


def _by_head(tensor: Tensor, tokens: slice) -> Tensor:
    return tensor[None, tokens].transpose(1, 2)


def _rows(
    query_bounds: Tensor, key_bounds: Tensor, window: int, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """A row's queries are the last of its keys. Each sees itself and `window` keys before it, or all if that is -1."""
    for (start, stop), (first_key, last_key) in zip(
        pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True
    ):
        num_queries, num_keys = stop - start, last_key - first_key
        if num_queries == 0:
            continue
        reach = num_keys if window < 0 else window
        mask = None
        if num_keys > num_queries or num_keys > reach + 1:
            distance = torch.arange(num_keys - num_queries, num_keys)[:, None] - torch.arange(num_keys)
            mask = torch.zeros(distance.shape, dtype=dtype).masked_fill_(
                (distance < 0) | (distance > reach), -torch.inf
            )
        masking = {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask}
        yield slice(start, stop), slice(first_key, last_key), masking
