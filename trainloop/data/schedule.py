"""Which rows form each update. This depends on the data, the seed and the global batch size, and nothing else."""

import math

import numpy as np


class Schedule:
    """Steps and epochs count from 1. An epoch's short last update is kept."""

    def __init__(self, rows: int, global_batch_size: int, seed: int, num_epochs: int, max_steps: int | None) -> None:
        self.num_rows = rows
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.steps_per_epoch = math.ceil(rows / global_batch_size)
        self.total_steps = max_steps or num_epochs * self.steps_per_epoch
        self._shuffled_epoch, self._order = 0, np.arange(0)

    def epoch(self, step: int) -> int:
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def rows(self, step: int) -> list[int]:
        if (epoch := self.epoch(step)) != self._shuffled_epoch:
            # RandomState, because numpy promises its stream for all versions; checkpoints rely on that.
            self._order = np.random.RandomState([self.seed, epoch]).permutation(self.num_rows)
            self._shuffled_epoch = epoch
        start = (step - 1) % self.steps_per_epoch * self.global_batch_size
        return self._order[start : start + self.global_batch_size].tolist()
