"""Direct preference optimisation, with the sigmoid loss (Rafailov et al., 2023) or IPO's (Azar et al., 2023)."""

from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from trainloop.config.config import Config
from trainloop.config.tasks.shared import LossSettings, ReferenceSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.rows import Row
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.grading.questions import Question
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.preference import pairs
from trainloop.tasks.preference.answers import encode_answers, has_chats, question_for, with_its_tail
from trainloop.tasks.preference.pairs import SPLIT_SEED
from trainloop.tasks.reference import ReferenceModel


class DirectPreference(CausalTask):
    metrics_to_maximise = ("pair_accuracy", "chosen_reward")
    split_seed = SPLIT_SEED
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *pairs.COLUMNS, *named_columns(config.data))
        self.beta = config.own(ReferenceSettings).kl_beta
        self.reference = ReferenceModel(self.language_model)

    def encode(self, row: Row) -> Example:
        return pairs.noting_if_alike(encode_answers(self.language_model, row, pairs.answers_in(row), with_its_tail))

    def read_question(self, row: Row) -> Question | None:
        return question_for(self.language_model, row, pairs.answers_in(row))

    def uses_chat(self, data: Data) -> bool:
        return has_chats(data)

    def forward(self, batch: list[TokenBatch]) -> Sums:
        reference_logprobs = self.reference.logprobs(batch)
        scores = self.score(batch)
        rewards = self.beta * scores.per_sequence(scores.logprobs - reference_logprobs)
        chosen, rejected = rewards.view(-1, 2).T
        losses = -logsigmoid(chosen - rejected)
        if self.config.own(LossSettings).loss_type == "ipo":
            per_token = rewards / self.beta / scores.per_sequence(torch.ones_like(reference_logprobs))
            losses = (per_token[::2] - per_token[1::2] - 0.5 / self.beta) ** 2
        return pairs.sums(losses, chosen, rejected, self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return pairs.with_evaluation_names({name: total / units for name, total in sums.items()})

    def sample(self, example: Example) -> dict[str, str] | None:
        return super().sample(replace(example, sequences=example.sequences[:1]))
