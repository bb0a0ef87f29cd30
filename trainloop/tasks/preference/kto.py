"""KTO (Ethayarajh et al., 2024): learns from single answers that are each marked as good or bad."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from trainloop.config.config import Config
from trainloop.config.expressions import Condition
from trainloop.config.tasks.preference import KtoSettings
from trainloop.config.tasks.shared import LabelSettings
from trainloop.data.dataset import Examples
from trainloop.data.example import Example, Tokens
from trainloop.data.rows import Row, column_name, has_value
from trainloop.data.text.marks import VERDICTS
from trainloop.data.text.prompts import PROMPT_COLUMNS, is_responses, messages_column, named_columns
from trainloop.data.text.tokens import truncate
from trainloop.errors import BadRow, DropRow, abridge
from trainloop.grading.questions import Question
from trainloop.tasks.base import Inference, Sums, Update
from trainloop.tasks.metrics import sequence_ratio
from trainloop.tasks.preference.answers import PAIR_COLUMNS, PreferenceTask, noting_if_alike, pair_in
from trainloop.tasks.reference import ReferenceModel

logger = logging.getLogger(__name__)

_ANSWERS = ("completion", "answer", "response", "output")


class Kto(PreferenceTask):
    metrics_to_maximise = ("label_accuracy", "good_reward")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.labels = config.own(LabelSettings)
        self.label_columns = [column_name(self.labels.label_field)] if self.labels.label_field else list(VERDICTS)
        self.columns = (*PROMPT_COLUMNS, *_ANSWERS, *PAIR_COLUMNS, *self.label_columns, *named_columns(config.data))
        self.settings = config.own(KtoSettings)
        self.reference = ReferenceModel(self.language_model)

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"label_names": self.labels.label_names}

    def encode(self, row: Row) -> Example | list[Example]:
        if self._is_a_pair(row):
            pair = noting_if_alike(self.encode_answers(row, pair_in(row), with_tail=True))
            good, bad = (replace(pair, sequences=[sequence]) for sequence in pair.sequences)
            good.extra, bad.extra = {"is_good": True}, {"is_good": False, "is_rejected": True}
            return [good, bad]
        column = self._answer_column(row)
        is_good = self._is_good(row)
        good_ones = [column] if is_good else []
        example = self.encode_answers(row, {column: row[column]}, good_ones, with_tail=True)
        example.extra = {"is_good": is_good}
        return example

    def read_question(self, row: Row) -> Question | None:
        """A bad answer is no reference."""
        if self._is_a_pair(row):
            return self.question_for(row, pair_in(row))
        if not self._is_good(row):
            return None
        column = self._answer_column(row)
        return self.question_for(row, {column: row[column]})

    def _is_a_pair(self, row: Row) -> bool:
        has_both = all(has_value(row, name) for name in PAIR_COLUMNS)
        return has_both and not (self.config.data.completion_field or self.labels.label_field)

    def _answer_column(self, row: Row) -> str:
        named = self.config.data.completion_field
        chat = messages_column(row) or ("input" if is_responses(row) else None)
        column = column_name(named) if named else next((name for name in _ANSWERS if name in row), chat)
        if column is None or column not in row:
            raise BadRow(
                f"a row needs a prompt with a completion, messages, or chosen and rejected; found {abridge(row)}. "
                "Name other columns with --prompt-field and --completion-field."
            )
        return column

    def _is_good(self, row: Row) -> bool:
        column = next((name for name in self.label_columns if has_value(row, name)), None)
        if column is None:
            raise DropRow(f"it has no label in {self.label_columns[0]!r}; --label-field names another column")
        bad, good = self.labels.label_names or ("false", "true")
        for name, is_good in [(bad, False), (good, True)]:
            if not isinstance(row[column], list | dict) and Condition(column, "=", name).holds_for(row[column]):
                return is_good
        raise BadRow(
            f"its {column} is {row[column]!r:.40}, and neither {bad} nor {good}. Name the two labels, as in "
            "--label-names thumbs_down thumbs_up, or leave such rows out with --where."
        )

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return [(f"Label: {'good' if example.extra['is_good'] else 'bad'}\n", False), *super().show(example)]

    def settings_for(self, train: Examples | None, tests: dict[str, Examples]) -> dict[str, Any]:
        """Unless the user gives a weight, each class gets half of the total."""
        if train is None or self.settings.desirable_weight or self.settings.undesirable_weight:
            return {}
        shares = [np.mean([extra["is_good"] for extra in part.extras()]) for part in train.parts]
        sizes = self.config.data.train_weights or [len(part.positions) for part in train.parts]
        good = float(np.average(shares, weights=sizes))
        if good in (0, 1):
            logger.warning("All training rows have the same label, so KTO has nothing to tell apart.")
            return {}
        self.settings = KtoSettings(desirable_weight=0.5 / good, undesirable_weight=0.5 / (1 - good))
        return asdict(self.settings)

    def make_examples(self, update: Update, inference: Inference) -> Update:
        """Finds the baseline: the mean log-ratio of each prompt with the answer of the row before it in the update."""
        world, own = inference.world, update.local_examples
        rows = sorted(world.gather_from_replicas(own), key=_sort_key)
        earlier = {_sort_key(row): rows[index - 1] for index, row in enumerate(rows)}
        mismatched = [self._with_answer_of(earlier[_sort_key(row)], row) for row in own]
        self.eval()  # dropout is seeded only later
        micro_batches = inference.micro_batches(replace(update, local_examples=mismatched))
        total = sum(inference.forward(micro_batch)["log_ratios"] for micro_batch in micro_batches)
        kl = max(0.0, world.sum({"total": total})["total"] / len(rows)) if len(rows) > 1 else 0.0
        examples = [replace(example, extra=example.extra | {"baseline": kl}) for example in own]
        return replace(update, local_examples=examples, measurements=update.measurements | {"kl": kl})

    def _with_answer_of(self, other: Example, example: Example) -> Example:
        (own,), (theirs,) = example.sequences, other.sequences
        end, start = own.scored.index(True), theirs.scored.index(True)
        tokens = Tokens(own.ids[:end] + theirs.ids[start:], own.scored[:end] + theirs.scored[start:])
        return replace(example, sequences=[truncate(tokens, self.ctx_len)])

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {
            "tokens": self.collate_tokens(examples),
            "is_good": torch.tensor([example.extra["is_good"] for example in examples]),
            "baseline": examples[0].extra.get("baseline", 0.0),  # an evaluation has none
        }

    def forward(self, batch: dict[str, Any]) -> Sums:
        reference_logprobs = self.reference.logprobs(batch["tokens"])
        scores, is_good = self.score(batch["tokens"]), batch["is_good"]
        log_ratios = scores.per_sequence(scores.logprobs - reference_logprobs)
        signs = torch.where(is_good, 1.0, -1.0)
        weights = torch.where(is_good, self.settings.desirable_weight or 1.0, self.settings.undesirable_weight or 1.0)
        losses = weights * (1 - torch.sigmoid(self.beta * signs * (log_ratios - batch["baseline"])))

        rewards = self.beta * log_ratios.detach()
        is_right = 0.5 + 0.5 * (signs * rewards).sign()
        sums = {"loss": losses.sum(), "log_ratios": log_ratios.detach().sum(), "label_accuracy": is_right.sum()}
        sums |= {"good_reward": (rewards * is_good).sum(), "bad_reward": (rewards * ~is_good).sum()}
        sums["good_rows"] = is_good.float().sum()
        if not self.training:
            sums |= {"sequence_losses": losses} | sequence_ratio("label_accuracy", is_right, torch.ones_like(is_right))
        return sums

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        means = {name: sums[name] / units for name in ("loss", "aux_loss", "label_accuracy") if name in sums}
        counts = {"good_reward": sums["good_rows"], "bad_reward": units - sums["good_rows"]}
        return means | {name: sums[name] / count for name, count in counts.items() if count}


def _sort_key(example: Example) -> tuple[bool, int, str]:
    """The two answers of a pair stand apart, since each would give the other its own prompt."""
    return "is_rejected" in example.extra, example.row, example.source
