"""Causal attention from oneDNN's matrix products, for CPUs where torch's own kernel is held back by MKL."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from trainloop.models.fast.linear import product

QUERIES_PER_BLOCK = 256
SCORES_PER_BLOCK = 2**20  # they should stay in the cache


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    """Takes (1, heads, tokens, width), with the queries at the end of the keys. Returns (1, tokens, heads, width).

    As in flash attention, the scores and their softmax are fp32 also for bf16 inputs.
    """
    dtype = torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32
    with torch.autocast("cpu", enabled=False):
        inputs = (tensor[0].to(dtype) for tensor in (query, key, value))
        return _Attention.apply(*inputs, scale, window)[None].to(value.dtype)


class _Attention(torch.autograd.Function):
    """Holds the scores of one block at a time, and computes them again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale, ctx.window = scale, window
        queries, keys, values = _by_key_head(query, len(key)), key.contiguous(), value.contiguous()
        attended = value.new_empty(query.shape[1], len(query), value.shape[-1])
        by_key_head = attended.unflatten(1, (len(key), -1)).transpose(0, 1)
        for heads, rows, seen, weights in _blocks(queries, keys, scale, window):
            block = by_key_head[heads, rows]
            block.copy_(_products(weights, values[heads, seen]).view_as(block))
        return attended

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        queries, keys, values = _by_key_head(query, len(key)), key.contiguous(), value.contiguous()
        by_attended = _by_key_head(upstream.transpose(0, 1), len(key))
        by_queries = torch.empty_like(queries)
        by_keys, by_values = (torch.zeros(tensor.mT.shape, dtype=torch.float32) for tensor in (keys, values))
        for heads, rows, seen, weights in _blocks(queries, keys, ctx.scale, ctx.window):
            by_block, block = by_attended[heads, rows].flatten(1, 2), queries[heads, rows]
            by_values[heads, :, seen] += _products(by_block.mT, weights)
            by_weights = _products(by_block, values[heads, seen].mT)
            by_scores = torch._softmax_backward_data(by_weights, weights, -1, weights.dtype)
            by_queries[heads, rows] = _products(by_scores, keys[heads, seen]).view_as(block)
            by_keys[heads, :, seen] += _products(block.flatten(1, 2).mT, by_scores)
        by_query = by_queries.mul_(ctx.scale).transpose(1, 2).flatten(0, 1)
        return by_query, by_keys.mul_(ctx.scale).mT, by_values.mT, None, None


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """(heads, tokens, width) to (key heads, tokens, group, width): heads that share keys go into one product."""
    return tensor.unflatten(0, (key_heads, -1)).transpose(1, 2).contiguous()


def _products(left: Tensor, right: Tensor) -> Tensor:
    """One for each head. torch hands bf16 to oneDNN by itself; oneDNN's fp32 product takes no batch."""
    if left.dtype == torch.bfloat16:
        return torch.bmm(left, right)
    products = [product(*pair, onednn=True) for pair in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def _blocks(queries: Tensor, keys: Tensor, scale: float, window: int) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """For each block of key heads and queries: the keys in its sight, and its attention weights over them."""
    _, length, group, _ = queries.shape
    dtype, queries, keys = queries.dtype, queries.float(), keys.float() * scale
    earlier = keys.shape[1] - length
    size = math.ceil(length / math.ceil(length / QUERIES_PER_BLOCK))
    for start in range(0, length, size):
        rows = slice(start, min(start + size, length))
        seen, count = slice(max(0, earlier + start + 1 - window), earlier + rows.stop), rows.stop - start
        heads_at_once = max(1, SCORES_PER_BLOCK // (count * group * (seen.stop - seen.start)))
        for first in range(0, len(keys), heads_at_once):
            heads = slice(first, first + heads_at_once)
            scores = _products(queries[heads, rows].flatten(1, 2), keys[heads, seen].mT)
            by_query = scores.unflatten(1, (count, group))
            by_query[..., -count:] += _future(count)
            if (beyond := scores.shape[-1] - window) > 0:
                by_query[..., :beyond] += torch.full((count, beyond), -math.inf).tril_(beyond - count)[:, None]
            yield heads, rows, seen, torch.softmax(scores, -1, out=scores).to(dtype)


@lru_cache(QUERIES_PER_BLOCK)
def _future(count: int) -> Tensor:
    return torch.full((count, count), -math.inf).triu_(1)[:, None]
