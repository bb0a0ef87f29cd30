"""Which rows form each update. This depends on the data, the seed and the global batch size, and nothing else."""

import logging
import math
from typing import Self

import numpy as np

from trainloop.config.config import Config
from trainloop.config.groups import OptimizerSettings
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)


class Schedule:
    """Steps and epochs count from 1. An epoch may end in a short update."""

    def __init__(
        self,
        sizes: int | list[int],
        global_batch_size: int,
        *,
        seed: int = 42,
        num_epochs: int = 1,
        max_steps: int | None = None,
        draws: list[int] | None = None,
    ) -> None:
        """`sizes` is the number of rows, or one for each data set. `draws` are each set's rows per epoch."""
        self.sizes = [sizes] if isinstance(sizes, int) else sizes
        if global_batch_size < 1 or min(self.sizes) < 1:
            raise UsageError(
                f"A schedule needs rows and a batch size of at least 1, not {sizes} and {global_batch_size}."
            )
        self.global_batch_size = global_batch_size
        self.seed = seed
        self.draws = draws or self.sizes
        self.steps_per_epoch = math.ceil(sum(self.draws) / global_batch_size)
        self.total_steps = max_steps or num_epochs * self.steps_per_epoch
        self._shuffled_epoch = 0
        self._order = np.arange(0)

    @classmethod
    def from_config(cls, sizes: list[int], config: Config, draws: list[int] | None = None) -> Self:
        """--train-weights overrules `draws`."""
        if config.data.train_weights and not config.data.streaming:
            draws = _apportion(sum(sizes), config.data.train_weights)
        schedule = cls(
            sizes,
            config.batch.global_batch_size,
            seed=config.optim.seed,
            num_epochs=config.optim.num_epochs,
            max_steps=1 if config.run.as_test else config.optim.max_steps,
            draws=draws,
        )
        _warn_of_warmup(config, schedule.total_steps)
        return schedule

    def epoch(self, step: int) -> int:
        return math.ceil(step / self.steps_per_epoch)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def rows(self, step: int) -> list[int]:
        """The numbers of the rows that form this update, counted from 0 through all data sets."""
        epoch = self.epoch(step)
        if epoch != self._shuffled_epoch:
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


def _warn_of_warmup(config: Config, total_steps: int) -> None:
    if "warmup_steps" not in config.explicit:
        return
    warmup = config.optim.warmup_length(total_steps)
    # A run's config.yaml holds one of these beside the ratio, without the user having asked for both.
    stored_steps = (0, warmup, OptimizerSettings.warmup_steps)
    if config.optim.warmup_ratio is not None and config.optim.warmup_steps not in stored_steps:
        logger.warning("The warm-up takes %d updates, as --warmup-ratio overrules --warmup-steps. Give one.", warmup)
    if warmup > total_steps and not config.run.as_test:
        logger.warning(
            "The warm-up of %d updates is longer than the run of %d, so the rate never reaches --lr. "
            "Lower --warmup-steps, or give --warmup-ratio.",
            warmup,
            total_steps,
        )
