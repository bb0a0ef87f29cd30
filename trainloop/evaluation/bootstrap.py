"""A paired bootstrap over the counts that rows give to a metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainloop.grading.row_metrics import CountTable, RowMetric

RESAMPLES = 2000
# If five rows differ, all the same way, a coin would do that once in sixteen times. A bootstrap cannot know.
FEWEST_DIFFERING = 6


@dataclass
class Interval:
    low: float
    high: float
    is_beyond_noise: bool

    @classmethod
    def of(cls, differences: np.ndarray, differing_inputs: int) -> Self:
        low, high = map(float, np.percentile(differences, [2.5, 97.5]))
        return cls(low, high, differing_inputs >= FEWEST_DIFFERING and (low > 0 or high < 0))


def paired_interval(
    metric: RowMetric, before: CountTable, after: CountTable, inputs: Sequence[int], differs: np.ndarray
) -> Interval:
    """The middle 95% of the difference, when inputs are drawn with replacement, the same ones for both models."""
    differences = resampled(metric, after, inputs) - resampled(metric, before, inputs)
    return Interval.of(differences, len(set(groups_of(inputs)[differs])))


def resampled(metric: RowMetric, counts: CountTable, inputs: Sequence[int]) -> np.ndarray:
    """The metric on each draw. The draws depend only on `inputs`."""
    group_of_row, generator, values = groups_of(inputs), np.random.default_rng(0), []
    groups = group_of_row.max() + 1
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(generator.integers(groups, size=groups), minlength=groups)[group_of_row]
        values.append(metric.of_sums(counts.sums(times_drawn)))
    return np.array(values)


def groups_of(inputs: Sequence[int]) -> np.ndarray:
    """Rows with the same input are drawn together, since ten copies of a row say no more than one."""
    _, group_of_row = np.unique(np.array(inputs, dtype=np.uint64), return_inverse=True)
    return group_of_row if group_of_row.any() else np.arange(len(inputs))  # all rows may have one prompt
