"""Metrics and the report's tables. An answer's details hold its "expected" and "predicted" label, and its "loss"."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainloop.grading.row_metrics import Answer, Counts, RowMetric, Table, ratio
from trainloop.tasks.classification.labels import as_list

ROWS_IN_A_TABLE = 15
SHOWN_CHARACTERS = 600


def _classes(answer: Answer) -> tuple[set[str], set[str]]:
    return set(as_list(answer.details["expected"])), set(as_list(answer.details["predicted"]))


def _is_right(answer: Answer) -> Counts:
    expected, predicted = _classes(answer)
    return expected == predicted, 1


def _overlap(answer: Answer) -> Counts:
    expected, predicted = _classes(answer)
    return 2 * len(expected & predicted), len(expected) + len(predicted)


def macro_f1(index: dict[str, int]) -> RowMetric:
    """The mean over the classes that the test rows have, which are the same for every model."""

    def count(answer: Answer) -> Counts:
        """Each class has three places: for its hits, its rows and its mentions on either side."""
        expected, predicted = _classes(answer)
        counts: dict[int, float] = {}
        for name in expected | predicted:
            is_expected, is_predicted = name in expected, name in predicted
            values = (is_expected and is_predicted, is_expected, is_expected + is_predicted)
            counts |= dict(enumerate(values, start=3 * index[name]))
        return counts

    def of_sums(sums: Sequence[float]) -> float:
        hits, rows, mentions = np.reshape(sums, (-1, 3)).T
        if not rows.any():
            return float(not mentions.any())
        return float(np.mean(2 * hits[rows > 0] / mentions[rows > 0]))

    return RowMetric("macro_f1", count, of_sums)


def _error(answer: Answer) -> float:
    return answer.details["predicted"] - answer.details["expected"]


def _moments(answer: Answer) -> Counts:
    x, y = answer.details["expected"], answer.details["predicted"]
    return 1, x, y, x * x, y * y, x * y


def _correlation(moments: Sequence[float]) -> float:
    rows, x, y, xx, yy, xy = moments
    spreads = max(rows * xx - x * x, 0) * max(rows * yy - y * y, 0)
    return (rows * xy - x * y) / math.sqrt(spreads) if spreads > 0 else math.nan


def moments_by_chance(answer: Answer) -> Counts:
    """A constant has no correlation. These are the expected moments of a guess with a mean of 0 and a spread of 1."""
    x = answer.details["expected"]
    return 1, x, 0, x * x, 1, 0


LOSS = RowMetric("eval_loss", lambda answer: (answer.details["loss"], 1), higher_is_better=False)
ACCURACY = RowMetric("accuracy", _is_right)
MICRO_F1 = RowMetric("micro_f1", _overlap, lambda sums: ratio(sums) if sums[1] else 1.0)
RMSE = RowMetric("rmse", lambda answer: (_error(answer) ** 2, 1), lambda sums: ratio(sums) ** 0.5, False)
MAE = RowMetric("mae", lambda answer: (abs(_error(answer)), 1), higher_is_better=False)
PEARSON = RowMetric("pearson", _moments, _correlation)


def confused_pairs(answers: list[Answer]) -> Table:
    """A label that was missed, with one that was given in its place."""
    pairs: Counter[tuple[str, str]] = Counter()
    for expected, predicted in map(_classes, answers):
        missed, wrong = sorted(expected - predicted), sorted(predicted - expected)
        if missed or wrong:
            pairs.update((first, second) for first in missed or ["(none)"] for second in wrong or ["(none)"])
    rows: list[list[str | float]] = [[count, *pair] for pair, count in pairs.most_common(ROWS_IN_A_TABLE)]
    return Table("The most confused labels", ["Rows", "In the data", "Predicted"], rows)


def worst_mistakes(answers: list[Answer]) -> Table:
    """Where the model is surest of another label, the row's own is often wrong."""
    mistakes = [answer for answer in answers if not _is_right(answer)[0]]
    worst = heapq.nlargest(ROWS_IN_A_TABLE, mistakes, key=lambda answer: answer.details["loss"])
    rows: list[list[str | float]] = [
        [answer.details["loss"], answer.source, answer.prompt[:SHOWN_CHARACTERS], answer.reference, answer.generated]
        for answer in worst
    ]
    return Table("The most confident mistakes", ["Loss", "Row", "Text", "In the data", "Predicted"], rows)
