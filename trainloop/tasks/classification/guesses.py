"""Answers that ignore the text. Each is hard to beat by some metric, so a classifier has to beat them all."""

from collections import Counter
from typing import Any

import numpy as np

from trainloop.tasks.classification.labels import as_list

MOST_LABELS_GUESSED = 100


def for_one_class(labels: list[Any]) -> dict[str, list[Any]]:
    ((majority, _),) = Counter(as_list(label)[0] for label in labels).most_common(1)
    return {"majority": [majority] * len(labels), "chance": _shuffled(labels)}


def for_several_classes(labels: list[Any]) -> dict[str, list[Any]]:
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


def for_numbers(labels: list[Any]) -> dict[str, list[Any]]:
    return {"mean": [float(np.mean(labels))] * len(labels), "median": [float(np.median(labels))] * len(labels)}


def _shuffled(labels: list[Any]) -> list[Any]:
    return [labels[index] for index in np.random.RandomState(0).permutation(len(labels))]
