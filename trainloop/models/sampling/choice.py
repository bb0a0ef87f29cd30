"""Chooses each answer's next token. Its randomness comes from the answer's own key, never from the batch."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# SplitMix64's constants, as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64

Choose = Callable[[Tensor, Tensor, Tensor], Tensor]  # as a Chooser is called


def as_seed(key: Sequence[int]) -> int:
    """64 bits, signed."""
    digest = hashlib.blake2b(repr(list(map(int, key))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def random_bits(seeds: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64's outputs of these numbers, from 1. Being a function of the two, it needs no state and no host."""
    bits = seeds + counters * _INCREMENT
    bits = (bits ^ _shifted(bits, 30)) * _MULTIPLIERS[0]
    bits = (bits ^ _shifted(bits, 27)) * _MULTIPLIERS[1]
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, without the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)


@dataclass(frozen=True)
class Chooser:
    """It takes the largest of the logits plus Gumbel noise: first among blocks of the vocabulary, then in that block.

    One draw against the running sum of probabilities would be simpler. But among rare tokens, a difference in the last
    bit of those sums picks another token. Here it takes a near-tie between the two leaders.
    """

    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """For each row of logits: the token, its log-probability and the entropy, both before `top_p`. As (3, rows)."""
        if not self.temperature:
            return nn.functional.pad(logits.argmax(1).float()[None], (0, 0, 0, 2))
        scaled = logits.float() if self.temperature == 1 else logits.float() / self.temperature
        logprobs = scaled.log_softmax(1)
        probabilities = logprobs.exp()
        tokens = _draw(self._nucleus(probabilities), seeds, positions)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        return torch.stack([tokens.float(), chosen, -logprobs.mul_(probabilities).nansum(1)])

    def _nucleus(self, probabilities: Tensor) -> Tensor:
        if self.top_p == 1:
            return probabilities
        ranked = probabilities.sort(1, descending=True).values
        is_kept = ranked.cumsum(1) - ranked < self.top_p
        least = torch.where(is_kept, ranked, 1.0).amin(1, keepdim=True)
        return probabilities * (probabilities >= least)


def _draw(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    rows, vocabulary = probabilities.shape
    side = math.ceil(math.sqrt(vocabulary))
    counters = positions[:, None] * (2 * side) + torch.arange(1, 2 * side + 1, device=seeds.device)
    uniform = (_shifted(random_bits(seeds[:, None], counters), 41).float() + 0.5) / 2**23
    block_noise, token_noise = (-(-uniform.log()).log()).split(side, dim=1)

    blocks = nn.functional.pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
    block = (blocks.sum(2).log() + block_noise).argmax(1)
    within = (blocks[torch.arange(rows, device=block.device), block].log() + token_noise).argmax(1)
    return block * side + within
