"""What --task dpo and --task reward share: rows with a chosen and a rejected answer, and their metrics."""

from typing import Any

import torch
from torch import Tensor

from trainloop.data.example import Example
from trainloop.data.rows import Row
from trainloop.errors import BadRow, abridge
from trainloop.tasks.base import Sums
from trainloop.tasks.metrics import sequence_ratio

COLUMNS = ("chosen", "rejected")
SPLIT_SEED = 42  # so that runs with other seeds are tested on the same rows


def answers_in(row: Row) -> dict[str, Any]:
    if not set(COLUMNS) <= row.keys():
        raise BadRow(f"a row needs the columns prompt, chosen and rejected; found {abridge(row) or 'none'}.")
    return {name: row[name] for name in COLUMNS}


def noting_if_alike(pair: Example) -> Example:
    if pair.sequences[0] == pair.sequences[1]:
        pair.notes.append("have the same chosen and rejected answer, and teach nothing")
    return pair


def sums(losses: Tensor, chosen: Tensor, rejected: Tensor, training: bool) -> Sums:
    """From each pair's loss and two rewards. A tie counts as half right."""
    totals = {"loss": losses.sum(), "chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}
    is_right = 0.5 + 0.5 * (chosen - rejected).detach().sign()
    totals["pair_accuracy"] = is_right.sum()
    if not training:
        totals["sequence_losses"] = torch.repeat_interleave(losses / 2, 2)
        halves = torch.repeat_interleave(is_right / 2, 2)
        totals |= sequence_ratio("pair_accuracy", halves, torch.full_like(halves, 0.5))
    return totals


def with_evaluation_names(metrics: dict[str, float]) -> dict[str, float]:
    """Only the losses get the prefix eval_."""
    return {f"eval_{name}" if "loss" in name else name: value for name, value in metrics.items()}
