"""Metrics that are made of one result for each row, so that two models can be compared row by row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Counts = Sequence[float]


@dataclass
class Answer:
    """What a model made of one test row."""

    row: int  # its number in its test set
    source: str
    prompt: str
    reference: str
    generated: str
    stopped: bool = True  # by itself, and not at --max-new-tokens
    counts: dict[str, Counts] = field(default_factory=dict)  # by metric
    details: dict[str, Any] = field(default_factory=dict)  # whatever else the task's metrics need


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str | float]]


def ratio(counts: Counts) -> float:
    return counts[0] / counts[1]


@dataclass(frozen=True)
class RowMetric:
    """Each row gives some counts, and the metric is a function of their sums. For a mean they are (score, 1)."""

    name: str
    count: Callable[[Answer], Counts | None]  # None for a row that it does not apply to
    of_sums: Callable[[Counts], float] = ratio
    higher_is_better: bool = True

    def over(self, counts: Iterable[Counts]) -> float:
        return float(self.of_sums(np.sum(list(counts), axis=0).tolist()))


def measure(metrics: Sequence[RowMetric], answers: Sequence[Answer]) -> dict[str, float]:
    """Each metric over the answers that it applies to, if there are any."""
    results = {}
    for metric in metrics:
        if counts := [answer.counts[metric.name] for answer in answers if metric.name in answer.counts]:
            results[metric.name] = metric.over(counts)
    return results
