"""Direct preference optimisation, with the sigmoid loss (Rafailov et al., 2023) or IPO's (Azar et al., 2023)."""

from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from trainloop.config.config import Config
from trainloop.config.tasks.shared import LossSettings
from trainloop.data.example import Example
from trainloop.data.rows import Row
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.grading.questions import Question
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.preference.answers import PAIR_COLUMNS, PreferenceTask, noting_if_alike, pair_in, pair_sums
from trainloop.tasks.reference import ReferenceModel


class DirectPreference(PreferenceTask):
    metrics_to_maximise = ("pair_accuracy", "chosen_reward")
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *PAIR_COLUMNS, *named_columns(config.data))
        self.reference = ReferenceModel(self.language_model)

    def encode(self, row: Row) -> Example:
        return noting_if_alike(self.encode_answers(row, pair_in(row), with_tail=True))

    def read_question(self, row: Row) -> Question | None:
        return self.question_for(row, pair_in(row))

    def forward(self, batch: list[TokenBatch]) -> Sums:
        reference_logprobs = self.reference.logprobs(batch)
        scores = self.score(batch)
        rewards = self.beta * scores.per_sequence(scores.logprobs - reference_logprobs)
        chosen, rejected = rewards.view(-1, 2).T
        losses = -logsigmoid(chosen - rejected)
        if self.config.own(LossSettings).loss_type == "ipo":
            per_token = rewards / self.beta / scores.per_sequence(torch.ones_like(reference_logprobs))
            losses = (per_token[::2] - per_token[1::2] - 0.5 / self.beta) ** 2
        return pair_sums(losses, chosen, rejected, self.training)

    def sample(self, example: Example) -> dict[str, str] | None:
        return super().sample(replace(example, sequences=example.sequences[:1]))
