"""Chooses each answer's next token. Its randomness comes from the answer's own key, never from the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainloop.models.fast.batch import to_device


class Chooser:
    """It takes the largest of the logits plus Gumbel noise: first among blocks of the vocabulary, then in that block.

    One draw against the running sum of probabilities would be simpler. But among rare tokens, a difference in the last
    bit of those sums picks another token. Here it takes a near-tie between the two leaders.
    """

    def __init__(self, keys: Sequence[Sequence[int]], temperature: float) -> None:
        """At temperature 0 it takes the likeliest token."""
        self.temperature = temperature
        # numpy promises the stream of RandomState for all versions. A token's position is its place in the stream.
        self.streams = [np.random.RandomState(list(key)) for key in keys] if temperature else []

    def __call__(self, logits: Tensor, answers: Sequence[int]) -> tuple[list[int], list[float]]:
        """`logits` has a row for each of these answers. Returns their tokens, and the entropy of each choice."""
        if not self.temperature:
            return logits.argmax(1).tolist(), [0.0] * len(answers)
        rows, vocabulary = logits.shape
        side = math.ceil(math.sqrt(vocabulary))
        draws = np.stack([self.streams[answer].gumbel(size=(2, side)) for answer in answers])
        block_noise, token_noise = to_device(draws.astype(np.float32), logits.device).unbind(1)

        scaled = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        probabilities = logits.new_zeros(rows, side * side, dtype=torch.float32)
        logprobs = scaled.log_softmax(1)
        torch.exp(logprobs, out=probabilities[:, :vocabulary])
        entropies = -logprobs.mul_(probabilities[:, :vocabulary]).nansum(1)

        blocks = probabilities.view(rows, side, side)
        block = (blocks.sum(2).log() + block_noise).argmax(1)
        within = (blocks[torch.arange(rows, device=block.device), block].log() + token_noise).argmax(1)
        return (block * side + within).tolist(), entropies.tolist()
