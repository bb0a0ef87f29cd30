"""The kinds of label. Each has its targets, its loss, its way to decide, its baselines and its metrics."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainloop.grading.row_metrics import Answer, Counts, RowMetric, Table, ratio
from trainloop.tasks.classification.labels import Label, as_list

MOST_LABELS_GUESSED = 100
ROWS_IN_A_TABLE = 15
SHOWN_CHARACTERS = 600


class Objective(ABC):
    problem_type: str  # transformers' name for it

    def __init__(self, outputs: list[str]) -> None:
        self.outputs = outputs
        self.index = {name: index for index, name in enumerate(outputs)}

    @property
    @abstractmethod
    def metrics(self) -> list[RowMetric]:
        """The first is the headline."""

    @abstractmethod
    def targets(self, labels: Sequence[Label]) -> Tensor: ...

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """One for each row. `weights` has one for each output."""

    @abstractmethod
    def decide(self, logits: Tensor) -> dict[str, Any]:
        """For one row: its "label" and "score", as transformers' pipeline gives them."""

    @abstractmethod
    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        """By name, an answer to each row that ignores its text. Each is hard to beat by some metric.

        The first is the usual baseline.
        """

    @abstractmethod
    def constant_logits(self, labels: list[Any]) -> Tensor:
        """Those with the least loss on these rows."""

    def _shares(self, labels: list[Any]) -> Tensor:
        counts = Counter(name for label in labels for name in as_list(label))
        return torch.tensor([counts[name] / len(labels) for name in self.outputs])

    def balanced_weights(self, counts: Counter[str], rows: int) -> list[float]:
        """All classes count alike, and the mean row keeps a weight of 1."""
        return [rows / len(counts) / max(counts[name], 1) for name in self.outputs]


class OneClass(Objective):
    problem_type = "single_label_classification"

    @property
    def metrics(self) -> list[RowMetric]:
        return [ACCURACY, macro_f1(self.index)]

    def targets(self, labels: Sequence[Label]) -> Tensor:
        return torch.tensor([self.index[as_list(label)[0]] for label in labels])

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return functional.cross_entropy(logits, targets, weights, reduction="none")

    def decide(self, logits: Tensor) -> dict[str, Any]:
        return {"label": self.outputs[int(logits.argmax())], "score": float(logits.softmax(0).max())}

    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        ((majority, _),) = Counter(as_list(label)[0] for label in labels).most_common(1)
        return {"majority": [majority] * len(labels), "chance": _shuffled(labels)}

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self._shares(labels).log()


class OneOutput(OneClass):
    """Two classes, and one logit: that of the second."""

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Binary cross-entropy is the cross-entropy of two classes, of which the first has a logit of 0."""
        return super().losses(functional.pad(logits, (1, 0)), targets, weights)

    def decide(self, logits: Tensor) -> dict[str, Any]:
        """The score is always the second class's, so that rows can be sorted by it."""
        return {"label": self.outputs[int(logits[0] > 0)], "score": float(logits[0].sigmoid())}

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self._shares(labels)[1:].logit(eps=1e-6)


class SeveralClasses(Objective):
    """Each is a question of its own. A class's weight is that of the rows which have it."""

    problem_type = "multi_label_classification"

    @property
    def metrics(self) -> list[RowMetric]:
        return [MICRO_F1, macro_f1(self.index), ACCURACY]

    def targets(self, labels: Sequence[Label]) -> Tensor:
        targets = torch.zeros(len(labels), len(self.outputs))
        for row, label in zip(targets, labels, strict=True):
            row[[self.index[name] for name in as_list(label)]] = 1
        return targets

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")
        return losses.mean(1)

    def decide(self, logits: Tensor) -> dict[str, Any]:
        chosen = [index for index in logits.argsort(descending=True).tolist() if logits[index] > 0]
        return {"label": [self.outputs[index] for index in chosen], "score": logits[chosen].sigmoid().tolist()}

    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        counts = Counter(name for label in labels for name in as_list(label))
        frequent = [name for name, _ in counts.most_common(MOST_LABELS_GUESSED)]
        hits = np.cumsum([0, *(counts[name] for name in frequent)])
        micro_f1 = hits / np.maximum(counts.total() + len(labels) * np.arange(len(hits)), 1)
        return {
            "majority": [[name for name, count in counts.items() if count > len(labels) / 2]] * len(labels),
            "the most frequent": [frequent[: micro_f1.argmax()]] * len(labels),
            "all": [frequent] * len(labels),
            "chance": _shuffled(labels),
        }

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self._shares(labels).logit(eps=1e-6)

    def balanced_weights(self, counts: Counter[str], rows: int) -> list[float]:
        return [max(rows - counts[name], 1) / max(counts[name], 1) for name in self.outputs]


class Number(Objective):
    problem_type = "regression"

    @property
    def metrics(self) -> list[RowMetric]:
        return [RMSE, MAE, PEARSON]

    def targets(self, labels: Sequence[Label]) -> Tensor:
        return torch.tensor(labels, dtype=torch.float32)

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return (logits[:, 0] - targets).square()

    def decide(self, logits: Tensor) -> dict[str, Any]:
        return {"label": float(logits[0]), "score": float(logits[0])}

    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        return {"mean": [float(np.mean(labels))] * len(labels), "median": [float(np.median(labels))] * len(labels)}

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self.targets(labels).mean(0, keepdim=True)


def _shuffled(labels: list[Any]) -> list[Any]:
    return [labels[index] for index in np.random.RandomState(0).permutation(len(labels))]


# Metrics and the report's tables. An answer's details hold its "expected" and "predicted" label, and its "loss".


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
