"""A mixture of experts' balancing loss, for each row: over a whole batch it would depend on how rows are split."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from trainloop.models.fast.batch import to_device

LossFunction = Callable[[tuple[Tensor, ...], int, int], Tensor]


def balancing_by_row(own_loss: LossFunction, layers: list[Tensor], places: list[np.ndarray], chosen: int) -> Tensor:
    """`layers` has each layer's router logits, (tokens, experts), and `places` each row's tokens."""
    if is_usual_loss(own_loss):
        return _usual_loss(layers, places, chosen)
    experts, device = layers[0].shape[-1], layers[0].device
    rows = [to_device(place, device) for place in places]
    return torch.stack([own_loss(tuple(logits[row] for logits in layers), experts, chosen) for row in rows]).float()


@cache
def is_usual_loss(own_loss: LossFunction) -> bool:
    layers = list(torch.randn(3, 10, 5, generator=torch.Generator().manual_seed(0)))
    return torch.allclose(own_loss(tuple(layers), 5, 2), _usual_loss(layers, [np.arange(10)], 2))


def _usual_loss(layers: list[Tensor], places: list[np.ndarray], chosen: int) -> Tensor:
    """The Switch Transformer's, for all rows at once: experts x the sum of (share of tokens x mean probability)."""
    (tokens, experts), device = layers[0].shape, layers[0].device
    choices = torch.zeros(tokens, experts, device=device)
    probabilities = torch.zeros(tokens, experts, device=device)
    for logits in layers:
        routing = logits.softmax(-1)
        best = routing.topk(chosen, dim=-1).indices
        choices.scatter_add_(1, best, choices.new_ones(best.shape))
        probabilities = probabilities + routing

    lengths = np.array([len(place) for place in places])
    members = to_device(np.concatenate(places), device)
    owners = to_device(np.repeat(np.arange(len(places)), lengths), device)
    counts = to_device((len(layers) * lengths[:, None]).astype(np.float32), device)

    def mean_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(places), experts).index_add(0, owners, values.index_select(0, members)) / counts

    return experts * (mean_by_row(choices) * mean_by_row(probabilities)).sum(-1)
