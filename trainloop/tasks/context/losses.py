"""Distillation from the teacher, and the accuracy metrics."""

import torch
from torch import Tensor

from trainloop.tasks.base import Sums
from trainloop.tasks.metrics import perplexity_of

TEACHER_TOKENS = 16


def teacher_targets(logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities, not renormalised, and their ids. Both are (labels, TEACHER_TOKENS)."""
    likeliest, ids = logprobs.topk(min(TEACHER_TOKENS, logprobs.shape[1]))
    return likeliest.exp(), ids


def distillation_losses(logprobs: Tensor, probabilities: Tensor, ids: Tensor) -> Tensor:
    return -(probabilities * logprobs.gather(1, ids)).sum(1)


def accuracy_sums(correct: Tensor, label_counts: list[int]) -> Sums:
    """`correct` has one flag per label, response by response. Each response's last label is its end token."""
    responses = correct.float().split(label_counts)
    return {
        "correct": correct.sum(),
        "correct_ends": torch.stack([response[-1] for response in responses]).sum(),
        "matched_prefixes": torch.stack([response.cumprod(0).mean() for response in responses]).sum(),
        "labels": correct.new_tensor(len(correct), dtype=torch.long),
        "responses": correct.new_tensor(len(responses), dtype=torch.long),
    }


def accuracy_metrics(sums: dict[str, float]) -> dict[str, float]:
    return {
        "token_accuracy": sums["correct"] / sums["labels"],
        "token_accuracy_without_end": (sums["correct"] - sums["correct_ends"]) / (sums["labels"] - sums["responses"]),
        "prefix_matching": sums["matched_prefixes"] / sums["responses"],
        "perplexity": perplexity_of(sums["nll"] / sums["labels"]),
    }
