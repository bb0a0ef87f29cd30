"""Random numbers from the operating system's cryptographic generator. No draw tells anything of another."""

import math
import os
import secrets

import numpy as np
import torch

# Few floats can come out of a single draw, so its last bits may show whether a value was added to it.
# A sum of several leaves no such gaps (Holohan and Braghin, 2021).
DRAWS_PER_NORMAL = 4


class SecureRandom:
    """Its methods are named as those of a NumPy generator."""

    def random(self, size: int) -> np.ndarray:
        """Uniform between 0 and 1, and never either."""
        bits = np.frombuffer(os.urandom(8 * size), dtype=np.uint64) >> 12
        return (bits + 0.5) / 2**52

    def integers(self, below: int, size: int) -> list[int]:
        return [secrets.randbelow(below) for _ in range(size)]

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        draws = (torch.special.ndtri(torch.from_numpy(self.random(size))).numpy() for _ in range(DRAWS_PER_NORMAL))
        return np.reshape(sum(draws), shape) / math.sqrt(DRAWS_PER_NORMAL)
