"""Grouped preference optimisation: answers above their group's mean reward become likelier, the others less so."""

import logging
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.tasks.preference import PreferenceSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.io.json_rows import json_list
from trainloop.data.packing import distinct_tokens, pack
from trainloop.data.rows import Row
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.errors import BadRow, UsageError, abridge
from trainloop.grading.questions import Question
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Sums
from trainloop.tasks.metrics import sequence_ratio
from trainloop.tasks.preference.answers import PreferenceTask
from trainloop.tasks.reference import ReferenceModel

logger = logging.getLogger(__name__)

COLUMNS = ("completions", "rewards")
_PER_TOKEN = ("mean_prob", "mean_weighted_prob", "kl")


def advantages(rewards: Sequence[float | None], spread: Callable[[list[float]], float] | None) -> list[float]:
    """Each reward less its group's mean, over the group's `spread` if there is one. No reward gives 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(known)  # exact, so equal rewards give exactly 0
    scale = spread(known) + 1e-4 if spread else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy || reference), for each token."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def token_terms(logprobs: Tensor, advantages: Tensor, reference: Tensor | None, beta: float) -> tuple[Tensor, Sums]:
    """Each token's loss, and the terms that are reported as means over tokens. All are (labels,)."""
    probabilities = logprobs.exp()
    terms = {"mean_prob": probabilities, "mean_weighted_prob": advantages * probabilities}
    if reference is not None:
        terms["kl"] = kl_estimate(logprobs, reference)
    return beta * terms.get("kl", 0.0) - terms["mean_weighted_prob"], terms


def pair_accuracy(scores: Tensor, advantages: Tensor) -> Tensor:
    """The share of a group's pairs with different rewards that `scores` orders correctly; 0 if it has none."""
    better = advantages[:, None] > advantages
    tied = torch.isclose(scores[:, None], scores, rtol=1e-5, atol=0)  # equal answers may differ in their last bits
    return torch.where(tied, 0.5, (scores[:, None] > scores).float())[better].sum() / better.sum().clamp(min=1)


class GroupedPreference(PreferenceTask):
    trains_on_stored_rows = True
    metrics_to_maximise = ("pair_accuracy", "mean_weighted_prob")
    metrics_to_minimise = ("best_nll",)  # not kl, which only says how far the model has moved

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *COLUMNS, *named_columns(config.data))
        self.settings = config.own(PreferenceSettings)
        self.reference = ReferenceModel(self.language_model) if self.beta else None

    def encode(self, row: Row) -> Example:
        answers, rewards = self._read_group(row)
        example = self.encode_answers(row, answers)
        example.extra = {"advantages": advantages(rewards, statistics.pstdev), "size": len(rewards)}
        return example

    def read_question(self, row: Row) -> Question | None:
        """Each answer with the highest reward is a reference. If all rewards are equal, none is known to be good."""
        answers, rewards = self._read_group(row)
        best = [index for index, reward in enumerate(rewards) if reward == max(rewards)]
        return self.question_for(row, answers, best) if len(best) < len(rewards) else None

    def _read_group(self, row: Row) -> tuple[dict[str, Any], list[float]]:
        """The answers by their paths, and their rewards."""
        if missing := [name for name in COLUMNS if name not in row]:
            raise BadRow(f"there is no column {missing[0]!r}; found {abridge(row) or 'none'}.")
        completions, rewards = (json_list(row[name], name) for name in COLUMNS)
        if len(completions) != len(rewards):
            raise BadRow(f"it has {len(completions)} completions and {len(rewards)} rewards. Give one for each.")
        if len(completions) < 2:
            raise BadRow("a group needs at least 2 completions to compare. Add one, or remove the row.")
        if faulty := [reward for reward in rewards if not (isinstance(reward, int | float) and abs(reward) < 1e150)]:
            raise BadRow(f"a reward is {faulty[0]!r}. Give a finite number.")
        answers = {f"completions[{index}]": completion for index, completion in enumerate(completions)}
        return answers, list(map(float, rewards))

    def arrange_data(self, data: Data) -> Data:
        flat_by_part = [
            np.array([not any(extra["advantages"]) for extra in part.extras()]) for part in data.train.parts
        ]
        num_flat = sum(int(flat.sum()) for flat in flat_by_part)
        if self.settings.drop_flat_groups:
            fate = "are left out"
        elif self.beta:
            fate = "only feel the KL term"
        else:
            fate = "count, but are not run"
        logger.info("%d of %d training groups have equal rewards throughout. They %s.", num_flat, len(data.train), fate)

        empties_a_set = self.settings.drop_flat_groups and any(flat.all() for flat in flat_by_part)
        if num_flat == len(data.train) or empties_a_set:
            raise UsageError("In every group of a training set all rewards are equal, so there is nothing to prefer.")
        if self.settings.drop_flat_groups:
            parts = [
                replace(part, positions=part.positions[~flat])
                for part, flat in zip(data.train.parts, flat_by_part, strict=True)
            ]
            return Data(Examples(parts), data.tests)
        if not self.beta:
            data.train.has_no_gradient = np.concatenate(flat_by_part)
        return data

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """In training, a group too large for a micro-batch spans several. Evaluation compares within whole groups."""
        if self.training:
            examples = [piece for example in examples for piece in _pieces(example, budget.tokens_with_prefix)]
        return super().split(examples, budget, max_rows)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        weights = [1 / (group.extra["size"] * answer.labels) for group in examples for answer in group.sequences]
        return {
            "tokens": self.collate_tokens(examples),
            "advantages": torch.tensor([value for example in examples for value in example.extra["advantages"]]),
            "weights": torch.tensor(weights),  # of one token, by sequence
            "sizes": [len(example.sequences) for example in examples],
        }

    def forward(self, batch: dict[str, Any]) -> Sums:
        reference = self.reference.logprobs(batch["tokens"]) if self.reference else None
        scores = self.score(batch["tokens"])
        losses, terms = token_terms(scores.logprobs, batch["advantages"][scores.owners], reference, self.beta)
        sequence_losses = scores.per_sequence(losses) * batch["weights"]
        lengths = scores.per_sequence(torch.ones_like(losses))
        sums = {"loss": sequence_losses.sum(), "labels": lengths.sum()}
        sums |= {name: term.sum() for name, term in terms.items()}
        if self.training:
            return sums
        groups = batch["advantages"].split(batch["sizes"])
        mean_probabilities = (scores.per_sequence(terms["mean_prob"]) / lengths).split(batch["sizes"])
        is_best = torch.cat([group == group.max() for group in groups])
        accuracies = torch.stack(list(map(pair_accuracy, mean_probabilities, groups)))
        is_mixed = torch.stack([group.any() for group in groups])
        best_nll, best_labels = -scores.per_sequence(scores.logprobs) * is_best, lengths * is_best
        sums |= {"pair_accuracy": accuracies.sum(), "mixed_groups": is_mixed.sum()}
        sums |= {"best_nll": best_nll.sum(), "best_labels": best_labels.sum(), "sequence_losses": sequence_losses}

        sizes = torch.tensor(batch["sizes"], device=lengths.device)
        shares = [
            (of_groups / sizes).repeat_interleave(sizes, output_size=len(lengths))  # or it would read the device
            for of_groups in (accuracies, is_mixed)
        ]
        sums |= sequence_ratio("pair_accuracy", *shares) | sequence_ratio("best_nll", best_nll, best_labels)
        if "kl" in terms:
            sums |= sequence_ratio("kl", scores.per_sequence(terms["kl"]), lengths)
        return sums

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        per_group = {name: sums[name] / units for name in ("loss", "aux_loss") if name in sums}
        return per_group | {name: _ratio(sums[name], sums["labels"]) for name in _PER_TOKEN if name in sums}

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return super().metrics(sums, units) | {
            "pair_accuracy": _ratio(sums["pair_accuracy"], sums["mixed_groups"]),
            "best_nll": sums["best_nll"] / sums["best_labels"],
        }

    def sample(self, example: Example) -> dict[str, str] | None:
        """Shown beside the best answer."""
        best = example.sequences[np.argmax(example.extra["advantages"])]
        return super().sample(replace(example, sequences=[best]))


def _pieces(group: Example, limit: int) -> list[Example]:
    if group.tokens <= limit or distinct_tokens([group]) <= limit:
        return [group]
    answers = [
        Example([sequence], 0, {"advantage": advantage})
        for sequence, advantage in zip(group.sequences, group.extra["advantages"], strict=True)
    ]
    return [
        replace(
            group,
            units=len(piece) / len(answers),  # type: ignore[arg-type]
            sequences=[answer.sequences[0] for answer in piece],
            extra=group.extra | {"advantages": [answer.extra["advantage"] for answer in piece]},
        )
        for piece in pack(answers, limit, len(answers))
    ]


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan
