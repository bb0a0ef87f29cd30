"""The three kinds of label. Each has its targets, its loss, its way to decide, and its metrics."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainloop.grading.row_metrics import RowMetric
from trainloop.tasks.classification import guesses, metrics
from trainloop.tasks.classification.labels import Label, as_list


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
        """By name, an answer to each row that ignores its text. The first is the usual baseline."""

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
        return [metrics.ACCURACY, metrics.macro_f1(self.index)]

    def targets(self, labels: Sequence[Label]) -> Tensor:
        return torch.tensor([self.index[as_list(label)[0]] for label in labels])

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return functional.cross_entropy(logits, targets, weights, reduction="none")

    def decide(self, logits: Tensor) -> dict[str, Any]:
        return {"label": self.outputs[int(logits.argmax())], "score": float(logits.softmax(0).max())}

    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        return guesses.for_one_class(labels)

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self._shares(labels).log()


class SeveralClasses(Objective):
    """Each is a question of its own. A class's weight is that of the rows which have it."""

    problem_type = "multi_label_classification"

    @property
    def metrics(self) -> list[RowMetric]:
        return [metrics.MICRO_F1, metrics.macro_f1(self.index), metrics.ACCURACY]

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
        return guesses.for_several_classes(labels)

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self._shares(labels).logit(eps=1e-6)

    def balanced_weights(self, counts: Counter[str], rows: int) -> list[float]:
        return [max(rows - counts[name], 1) / max(counts[name], 1) for name in self.outputs]


class Number(Objective):
    problem_type = "regression"

    @property
    def metrics(self) -> list[RowMetric]:
        return [metrics.RMSE, metrics.MAE, metrics.PEARSON]

    def targets(self, labels: Sequence[Label]) -> Tensor:
        return torch.tensor(labels, dtype=torch.float32)

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return (logits[:, 0] - targets).square()

    def decide(self, logits: Tensor) -> dict[str, Any]:
        return {"label": float(logits[0]), "score": float(logits[0])}

    def guesses(self, labels: list[Any]) -> dict[str, list[Any]]:
        return guesses.for_numbers(labels)

    def constant_logits(self, labels: list[Any]) -> Tensor:
        return self.targets(labels).mean(0, keepdim=True)
