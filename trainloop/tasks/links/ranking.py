"""Scores between embeddings, the two losses, and the ranking metrics."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

COSINE_TEMPERATURE = 0.05


def pool(hidden: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """(texts, tokens, width) to (texts, width). `mask` marks the real tokens, on whichever side the padding is."""
    if pooling == "mean":
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    position = mask.argmax(1) if pooling == "cls" else mask.cumsum(1).argmax(1)
    return hidden[torch.arange(len(hidden), device=hidden.device), position]


def similarities(queries: Tensor, keys: Tensor, similarity: str) -> Tensor:
    """(..., queries, width) and (..., keys, width) to (..., queries, keys)."""
    if similarity == "cosine":
        return normalize(queries, dim=-1) @ normalize(keys, dim=-1).mT / COSINE_TEMPERATURE
    return queries @ keys.mT


def masked_scores(embeddings: Tensor, nodes: Tensor, similarity: str) -> Tensor:
    """Every query against every key, from (edges, 2, width) and the texts' identities, (edges, 2).

    Another row's key is no negative if it is the row's own key or query again; it gets minus infinity.
    """
    scores = similarities(embeddings[:, 0], embeddings[:, 1], similarity)
    duplicates = (nodes[:, :, None] == nodes[:, 1]).any(1).fill_diagonal_(False)
    return scores.masked_fill(duplicates.to(scores.device), -torch.inf)


def edge_losses(scores: Tensor) -> Tensor:
    return scores.logsumexp(1) - scores.diagonal()


def tuple_loss(embeddings: Tensor, similarity: str) -> Tensor:
    """From (2 + negatives, width): the query, its key, and then its negatives."""
    (scores,) = similarities(embeddings[:1], embeddings[1:], similarity)
    return scores.logsumexp(0) - scores[0]


def ranks(scores: Tensor) -> Tensor:
    """Each true key's rank, from 1. It loses a tie, and any comparison with NaN."""
    return (~(scores < scores.diagonal()[:, None])).sum(1)


def ranking_metrics(ranks: Tensor) -> dict[str, float]:
    ranks = ranks.double()
    values = {"p_at_1": (ranks == 1).double(), "mrr": 1 / ranks}
    values |= {f"ndcg_at_{cut}": (ranks <= cut) / (ranks + 1).log2() for cut in (10, 100)}
    return {name: float(per_edge.mean()) for name, per_edge in values.items()}
