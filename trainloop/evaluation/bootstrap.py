"""A paired bootstrap over the counts that rows give to a metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainloop.grading.row_metrics import CountTable, RowMetric

RESAMPLES = 2000
RISK = 0.05  # of calling noise a difference


@dataclass
class Interval:
    low: float
    high: float
    has_enough_rows: bool

    @classmethod
    def of(cls, differences: np.ndarray, differing_inputs: int) -> Self:
        low, high = map(float, np.percentile(differences, [50 * RISK, 100 - 50 * RISK]))
        return cls(low, high, differing_inputs >= fewest_differing())

    @property
    def is_beyond_noise(self) -> bool:
        return self.has_enough_rows and (self.low > 0 or self.high < 0)

    def among_slices(self, slices: int, difference: float, inputs: int, differing_inputs: int) -> Self:
        """Widened, so that the intervals of all slices hold together (Bonferroni), however few inputs one has.

        The bootstrap's own tails are too short for that, so Student's t gives the factor.
        """
        from scipy import stats

        if inputs < 2:
            return type(self)(-math.inf, math.inf, False)
        quantile = stats.t.isf(RISK / slices / 2, inputs - 1) * math.sqrt(inputs / (inputs - 1))
        factor = float(quantile / stats.norm.isf(RISK / 2))
        low, high = (difference + factor * (end - difference) for end in (self.low, self.high))
        return type(self)(low, high, differing_inputs >= fewest_differing(slices))


def fewest_differing(slices: int = 1) -> int:
    """If five rows differ, all the same way, a coin would do that once in sixteen times. A bootstrap cannot know."""
    return math.ceil(math.log2(2 * slices / RISK))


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
    return np.unique(np.array(inputs, dtype=np.uint64), return_inverse=True)[1]
