"""What several tasks need to turn their results into metrics."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainloop.models.fast.scoring import Scores

SEQUENCE_RATIOS = "sequence_ratios/"


def sequence_ratio(metric: str, numerators: Tensor, denominators: Tensor) -> dict[str, Tensor]:
    """Each sequence's part in a metric that is the ratio of two sums. From those, `compare` gives it an interval."""
    return {SEQUENCE_RATIOS + metric: torch.stack([numerators, denominators.to(numerators)], dim=1)}


def cross_entropy_sums(scores: Scores, training: bool) -> dict[str, Tensor]:
    sums = {"loss": -scores.total}
    if not training:
        sums["cross_entropy"] = -scores.total  # a subclass of the task may change its "loss"
        sums["sequence_losses"] = -scores.per_sequence(scores.logprobs)
    return sums


def perplexity_of(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:
        return math.inf


def cross_entropy_metrics(sums: dict[str, float], labels: int) -> dict[str, float]:
    means = {f"eval_{name}": total / labels for name, total in sums.items()}
    if "cross_entropy" in sums:
        means["perplexity"] = perplexity_of(means.pop("eval_cross_entropy"))
    return means | {"eval_tokens": labels}


def overall_and_by_set(
    measure: Callable[[list[Any]], dict[str, Any]], results_by_set: dict[str, list[Any]]
) -> dict[str, Any]:
    """Metrics over all test sets' results and, if there are several sets, each one's as NAME/METRIC."""
    metrics = measure([result for results in results_by_set.values() for result in results])
    if len(results_by_set) > 1:
        for set_name, results in results_by_set.items():
            metrics |= {f"{set_name}/{metric}": value for metric, value in measure(results).items()}
    return metrics
