"""Which rows form each update. This depends on the data, the seed and the global batch size, and nothing else."""

import math

import numpy as np

from trainloop.config import Config
from trainloop.errors import UsageError


class Schedule:
    """Steps and epochs count from 1. An epoch may end in a short update."""

    def __init__(self, sizes: list[int], config: Config, draws: list[int] | None = None) -> None:
        """`draws` are each set's rows per epoch. By default an epoch has as many rows as all sets together."""
        assert config.global_batch_size is not None
        self.sizes, self.global_batch_size, self.seed = sizes, config.global_batch_size, config.seed
        self.draws = _apportion(sum(sizes), config.train_weights) if config.train_weights else draws or sizes
        self.steps_per_epoch = math.ceil(sum(self.draws) / self.global_batch_size)
        self.total_steps = 1 if config.as_test else config.max_steps or config.num_epochs * self.steps_per_epoch
        self._shuffled_epoch, self._order = 0, np.arange(0)

    def epoch(self, step: int) -> int:
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def rows(self, step: int) -> list[int]:
        if (epoch := self.epoch(step)) != self._shuffled_epoch:
            self._order = self._shuffle(sum(self.draws), epoch)
            if self.draws != self.sizes:
                self._order = np.concatenate([self._draw(part, epoch) for part in range(len(self.sizes))])[self._order]
            self._shuffled_epoch = epoch
        start = (step - 1) % self.steps_per_epoch * self.global_batch_size
        return self._order[start : start + self.global_batch_size].tolist()

    def _draw(self, part: int, epoch: int) -> np.ndarray:
        """A weighted data set goes on where the last epoch left it, so no row repeats before all have been seen."""
        size, count = self.sizes[part], self.draws[part]
        first_pass, offset = divmod((epoch - 1) * count, size)
        passes = [self._shuffle(size, first_pass + n, part + 1) for n in range(math.ceil((offset + count) / size))]
        return sum(self.sizes[:part]) + np.concatenate(passes)[offset : offset + count]

    def _shuffle(self, size: int, *key: int) -> np.ndarray:
        # RandomState, because numpy promises its stream for all versions; checkpoints rely on that.
        return np.random.RandomState([self.seed, *key]).permutation(size)


def _apportion(rows: int, weights: list[float]) -> list[int]:
    ends = np.round(np.cumsum(weights) / sum(weights) * rows).astype(int)
    draws = np.diff(ends, prepend=0).tolist()
    if 0 in draws:
        raise UsageError(
            f"--train-weights gives data set {draws.index(0) + 1} none of an epoch's {rows} rows. Raise it."
        )
    return draws
