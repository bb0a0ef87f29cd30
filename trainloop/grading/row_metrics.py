"""Metrics that are made of one result for each row, so that two models can be compared row by row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainloop.data.text.conversation import Conversation, Turn

METRICS_VERSION = 2  # raise it when a built-in metric, or the choice of the rows that are scored, changes
Counts = Sequence[float] | dict[int, float]  # a dict holds those that are not 0, by their place
Said = str | tuple[Turn, ...]  # a text, or the turns of an episode with tools


@dataclass(frozen=True)
class Case:
    """All that a judge knows about a row."""

    prompt: str | Conversation
    references: Sequence[str] = ()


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
    other_references: Sequence[str] = ()  # each is as right as `reference`
    # For a judge. Its texts have no reasoning, and keep the space that joins them to a plain prompt.
    case: Case | None = None
    said: Said = ""


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str | float]]


def ratio(sums: Sequence[float]) -> float:
    return sums[0] / sums[1]


class CountTable:
    """Many rows' counts. It is sparse, since a metric may have some for each of 10,000 classes."""

    def __init__(self, counts: Iterable[Counts]) -> None:
        entries = [
            (row, place, value)
            for row, of_row in enumerate(counts)
            for place, value in (of_row.items() if isinstance(of_row, dict) else enumerate(of_row))
        ]
        rows, places, self.values = np.array(entries, dtype=np.float64).reshape(-1, 3).T
        self.rows, self.places = rows.astype(int), places.astype(int)

    def sums(self, weights: np.ndarray | None = None) -> Any:
        """Over the rows, each taken as often as its weight says."""
        return np.bincount(self.places, self.values if weights is None else weights[self.rows] * self.values)


def dense(counts: Counts) -> Sequence[float]:
    return CountTable([counts]).sums() if isinstance(counts, dict) else counts


@dataclass(frozen=True)
class RowMetric:
    """Each row gives some counts, and the metric is a function of their sums. For a mean they are (score, 1)."""

    name: str
    count: Callable[[Answer], Counts | None]  # None for a row that it does not apply to
    of_sums: Callable[[Sequence[float]], float] = ratio
    higher_is_better: bool = True
    is_judged: bool = True  # False if nobody has said whether more or less is better

    def over(self, counts: Iterable[Counts]) -> float:
        return float(self.of_sums(CountTable(counts).sums()))

    def over_answers(self, answers: Iterable[Answer]) -> float:
        return self.over(counts for counts in map(self.count, answers) if counts is not None)


LOSS = RowMetric("eval_loss", lambda answer: (answer.details["loss"], 1), higher_is_better=False)


def measure(metrics: Sequence[RowMetric], answers: Sequence[Answer]) -> dict[str, float]:
    """Each metric over the answers that it applies to, if there are any."""
    results = {}
    for metric in metrics:
        if counts := [answer.counts[metric.name] for answer in answers if metric.name in answer.counts]:
            results[metric.name] = metric.over(counts)
    return results
