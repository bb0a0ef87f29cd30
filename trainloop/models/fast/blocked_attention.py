"""Causal attention from oneDNN's matrix products, for CPUs where torch's own kernel is held back by MKL."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from trainloop.models.fast.matmul import product

QUERIES_PER_BLOCK = 256


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    """Takes (1, heads, tokens, width), with the queries at the end of the keys. Returns (1, tokens, heads, width).

    It computes in fp32 also for bf16 inputs, which is the faster here.
    """
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(query[0], key[0], value[0], scale, window)[None]


class _Attention(torch.autograd.Function):
    """Holds the scores of one block at a time, and computes them again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale, ctx.window = scale, window
        queries, keys, values = _by_key_head(query, len(key)).mul_(scale), _dense(key), _dense(value)
        attended = value.new_empty(*queries.transpose(0, 1).shape[:-1], value.shape[-1])
        for head, rows, seen, weights in _blocks(queries, keys, window):
            attended[rows, head] = product(weights, values[head, seen], True).view_as(attended[rows, head])
        return attended.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        queries, keys, values = _by_key_head(query, len(key)).mul_(ctx.scale), _dense(key), _dense(value)
        by_attended = _by_key_head(upstream.transpose(0, 1), len(key))
        by_queries, by_keys, by_values = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        for head, rows, seen, weights in _blocks(queries, keys, ctx.window):
            by_block = by_attended[head, rows].flatten(0, 1)
            by_values[head, seen] += product(by_block.T, weights, True).T
            by_weights = product(by_block, values[head, seen].T, True)
            by_scores = torch._softmax_backward_data(by_weights, weights, -1, torch.float32)
            by_queries[head, rows] = product(by_scores, keys[head, seen], True).view_as(by_queries[head, rows])
            by_keys[head, seen] += product(queries[head, rows].flatten(0, 1).T, by_scores, True).T
        return by_queries.mul_(ctx.scale).transpose(1, 2).flatten(0, 1), by_keys, by_values, None, None


def _dense(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape).copy_(tensor)


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """(heads, tokens, width) to (key heads, tokens, group, width): heads that share keys go into one product."""
    return _dense(tensor.unflatten(0, (key_heads, -1)).transpose(1, 2))


def _blocks(queries: Tensor, keys: Tensor, window: int) -> Iterator[tuple[int, slice, slice, Tensor]]:
    """For each key head and block of queries: the keys in its sight, and its attention weights over them."""
    _, length, group, _ = queries.shape
    earlier = keys.shape[1] - length
    size = math.ceil(length / math.ceil(length / QUERIES_PER_BLOCK))
    for start in range(0, length, size):
        rows = slice(start, min(start + size, length))
        seen, count = slice(max(0, earlier + start + 1 - window), earlier + rows.stop), rows.stop - start
        for head in range(len(keys)):
            scores = product(queries[head, rows].flatten(0, 1), keys[head, seen].T, True).view(count, group, -1)
            scores[..., -count:] += _future(count)
            if (beyond := scores.shape[-1] - window) > 0:
                scores[..., :beyond] += torch.full((count, beyond), -math.inf).tril_(beyond - count)[:, None]
            yield head, rows, seen, scores.flatten(0, 1).softmax(-1)


@lru_cache(QUERIES_PER_BLOCK)
def _future(count: int) -> Tensor:
    return torch.full((count, count), -math.inf).triu_(1)[:, None]
