"""The Bradley-Terry loss: the chosen answer should score higher than the rejected one, by the row's margin."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from trainloop.config.config import Config
from trainloop.config.tasks.preference import PreferenceSettings
from trainloop.config.tasks.shared import CompletionSettings, DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.packing import common_length
from trainloop.data.rows import Row, has_value
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.formats import Completion
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.data.text.tokens import PlainText
from trainloop.errors import UsageError
from trainloop.grading.row_metrics import Answer, Counts
from trainloop.models.classifier.model import Classifier
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.dropout import disable_dropout
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Sums, Task
from trainloop.tasks.classification.labels import read_number
from trainloop.tasks.preference import pairs
from trainloop.tasks.preference.cuts import cut_to_limits
from trainloop.tasks.preference.rows import prompt_of, read_answers, text_of


class RewardModelling(Task):
    metrics_to_maximise = ("pair_accuracy",)
    split_seed = pairs.SPLIT_SEED
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        classifier = Classifier(config, default_ctx_len=2048)
        if not classifier.is_decoder:
            raise UsageError(f"{classifier.source.name} is an encoder. Use a causal language model for a reward.")
        classifier.set_labels(["reward"], "regression")
        super().__init__(classifier.config)
        self.classifier = classifier
        self.text = PlainText(classifier.tokenizer)
        self.columns = (*PROMPT_COLUMNS, *pairs.COLUMNS, "margin", *named_columns(config.data))

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.classifier.tokenizer, self.config.data.chat_template_kwargs, self.config.data.chat_date)

    def encode(self, row: Row) -> Example:
        answers = read_answers(row, pairs.answers_in(row), self.config.data)
        example = self.encode_answers(answers)
        example.given = prompt_of(answers[0], self.config.data)
        example.aliases = text_of(answers[0])
        example.extra["margin"] = read_number(row["margin"], "margin") if has_value(row, "margin") else 0.0
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        return pairs.noting_if_alike(example)

    def encode_answers(self, answers: Sequence[Conversation | Completion]) -> Example:
        """Answers to one prompt. Their own tokens are marked as scored, which only says where to cut."""
        limits = (
            self.config.own(PreferenceSettings).max_prompt_length,
            self.config.own(CompletionSettings).max_completion_length,
            self.classifier.ctx_len,
        )
        sequences, notes = cut_to_limits(list(map(self._tokens, answers)), *limits, self.text.opening_ids)
        row_format = "chat" if isinstance(answers[0], Conversation) else "text"
        return Example(list(map(self.classifier.up_to_the_head, sequences)), 1, format=row_format, notes=notes)

    def _tokens(self, answer: Conversation | Completion) -> Tokens:
        if isinstance(answer, Completion):
            return self.text.encode(answer.prompt, answer.completion)
        ids = self.chat.encode_unscored(answer)
        prompt = self.chat.encode_prompt(answer.excerpt(0, answer.scored[0]))
        start = min(common_length(prompt.ids, ids), len(ids) - 1)
        return Tokens(ids, [index >= start for index in range(len(ids))], prompt.notes)

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.is_chat = any("chat" in part.statistics.formats for part in data.train.parts)
        self.classifier.load(placement, data)
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self)
        return self.classifier.choose_budget(self, placement, data)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        margins = torch.tensor([example.extra["margin"] for example in examples])
        return {"answers": self.classifier.logits.collate(sequences_of(examples)), "margins": margins}

    def forward(self, batch: dict[str, Any]) -> Sums:
        chosen, rejected = self.classifier.logits(batch["answers"]).view(-1, 2).T
        losses = -logsigmoid(chosen - rejected - batch["margins"])
        return pairs.sums(losses, chosen, rejected, self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return pairs.with_evaluation_names({name: total / units for name, total in sums.items()})

    @property
    def has_new_head(self) -> bool:
        return self.classifier.has_new_head

    def guesses(self, test_set: Examples) -> dict[str, list[Answer]]:
        """The same reward for every answer."""
        answers = []
        for row in test_set.fetch(range(self.config.rows_to_evaluate(len(test_set)))):
            loss = float(-logsigmoid(torch.tensor(-row.extra["margin"])))
            counts: dict[str, Counts] = {"pair_accuracy": (0.5, 1), "eval_loss": (loss, 1)}
            answers.append(Answer(row.row, row.source, "", "", "", counts=counts))
        return {"chance": answers}

    def exported_parameters(self) -> list[nn.Parameter]:
        return self.classifier.exported_parameters()

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        tokenizer = self.classifier.tokenizer
        if self.is_chat and not tokenizer.chat_template:
            tokenizer.chat_template = self.chat.template.default
        self.classifier.export(weights, folder)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"chat": self.is_chat}

    def how_to_load(self, folder: Path) -> str:
        loader = f"transformers.AutoModelForSequenceClassification.from_pretrained({str(folder)!r})"
        return f"Give the result to --task grpo as --reward, or load it with {loader}."
