"""A reward model gives one score to a prompt with an answer. It learns from pairs, and then serves --task grpo."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.migrations import EARLIER_DEFAULTS, is_earlier
from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.packing import common_length
from trainloop.data.rows import Row, has_value
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation, Message
from trainloop.data.text.formats import Completion
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.messages import read_turns
from trainloop.data.text.prompts import PROMPT_COLUMNS, as_turns, has_chat_context, make_conversation, named_columns
from trainloop.data.text.tokens import PlainText
from trainloop.errors import DropRow, UsageError
from trainloop.exports.exported import Export
from trainloop.grading.row_metrics import Answer, Counts
from trainloop.models.classifier.model import Classifier
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.parts import disable_dropout
from trainloop.tasks.base import Sums, Task
from trainloop.tasks.classification.labels import read_number
from trainloop.tasks.preference.answers import (
    PAIR_COLUMNS,
    SPLIT_SEED,
    example_of,
    has_chats,
    noting_if_alike,
    pair_in,
    pair_sums,
    with_evaluation_names,
)
from trainloop.tasks.preference.rows import read_answers

logger = logging.getLogger(__name__)

LONGEST_READ = 8192  # tokens, unless it was trained on more or has fewer positions
_HOW_IT_READS = ("max_prompt_length", "max_completion_length", "chat_template_kwargs", "chat_date", "system_prompt")


class RewardModelling(Task):
    """The Bradley-Terry loss: the chosen answer should score higher than the rejected one, by the row's margin."""

    metrics_to_maximise = ("pair_accuracy",)
    split_seed = SPLIT_SEED
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        classifier = Classifier(config, default_ctx_len=2048)
        if not classifier.is_decoder:
            raise UsageError(f"{classifier.source.name} is an encoder. Use a causal language model for a reward.")
        classifier.set_labels(["reward"], "regression")
        super().__init__(classifier.config)
        self.classifier = classifier
        self.text = PlainText(classifier.tokenizer)
        self.columns = (*PROMPT_COLUMNS, *PAIR_COLUMNS, "margin", *named_columns(config.data))

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.classifier.tokenizer, self.config.data.chat_template_kwargs, self.config.data.chat_date)

    def encode(self, row: Row) -> Example:
        example = self.encode_answers(read_answers(row, pair_in(row), self.config.data))
        example.extra["margin"] = read_number(row["margin"], "margin") if has_value(row, "margin") else 0.0
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        return noting_if_alike(example)

    def encode_answers(self, answers: Sequence[Conversation | Completion]) -> Example:
        """Answers to one prompt. Their own tokens are marked as scored, which only says where to cut."""
        sequences = list(map(self._tokens, answers))
        example = example_of(answers[0], sequences, self.config, self.classifier.ctx_len, self.text.opening_ids)
        return replace(example, sequences=list(map(self.classifier.up_to_the_head, example.sequences)))

    def _tokens(self, answer: Conversation | Completion) -> Tokens:
        if isinstance(answer, Completion):
            return self.text.encode(answer.prompt, answer.completion)
        ids = self.chat.encode_unscored(answer)
        prompt = self.chat.encode_prompt(answer.excerpt(0, answer.scored[0]))
        start = min(common_length(prompt.ids, ids), len(ids) - 1)
        return Tokens(ids, [index >= start for index in range(len(ids))], prompt.notes)

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.is_chat = has_chats(data)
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
        return pair_sums(losses, chosen, rejected, self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return with_evaluation_names(self.update_metrics(sums, units))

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


class RewardModel:
    """A trained one, as a reward of --task grpo. It uses its own tokenizer and template. Each rank holds all of it."""

    def __init__(self, export: Export, cache_dir: str | None) -> None:
        self.export, name = export, export.name  # kept, since a checkpoint's files go with it
        if self.export.adapter or self.export.settings.get("task", "reward") != "reward":
            raise UsageError(f"{name} is no whole reward model. Train one with --task reward.")
        self.task = RewardModelling(_config_to_score_with(self.export, cache_dir))
        self.classifier = self.task.classifier
        if len(self.classifier.stored_labels or []) != 1:
            raise UsageError(f"{name} has no head with one score. Train it with --task reward.")
        self.reads_chats = self.export.record.get("chat", bool(self.classifier.tokenizer.chat_template))
        self._setup: DeviceSetup | None = None
        self.has_warned = False

    def load(self, device: torch.device, precision: str) -> None:
        self._setup = DeviceSetup(device, precision)
        self.classifier.frozen = True
        self.classifier.load(self._setup, data=None)
        self.task.to(device).eval()

    @torch.no_grad()
    def __call__(self, prompt: str | list[Message], context: Row, texts: list[str]) -> list[float | None]:
        """One forward for all answers, with their prompt computed once. `context` has columns such as `system`."""
        if self._setup is None:  # `trainloop check` loads no weights
            return [None] * len(texts)
        answers = [self._with_answer(prompt, context, text) for text in texts]
        try:
            sequences = self.task.encode_answers(answers).sequences
        except DropRow:  # a score for part of the prompt would be a guess
            self.warn_of_long_prompts()
            return [None] * len(texts)
        logits = self.classifier.logits
        with self._setup.autocast():
            return logits(send_to_device(logits.collate(sequences), self._setup.device))[:, 0].tolist()

    def warn_of_long_prompts(self) -> None:
        if not self.has_warned:
            logger.warning(
                "The reward model %s reads %d tokens, and gives no reward where a prompt fills those. "
                "Shorten such prompts, or use a reward model with a longer context.",
                self.export.name,
                self.classifier.ctx_len,
            )
        self.has_warned = True

    def _with_answer(self, prompt: str | list[Message], context: Row, text: str) -> Conversation | Completion:
        if isinstance(prompt, str) and not (self.reads_chats or has_chat_context(context)):
            return Completion(prompt, text)
        turns = as_turns(prompt) if isinstance(prompt, str) else read_turns(prompt, "prompt")
        conversation = make_conversation(context, turns + as_turns(text, "assistant"), self.task.config.data)
        return replace(conversation, scored=conversation.scored[-1:])


def _config_to_score_with(export: Export, cache_dir: str | None) -> Config:
    """It reads rows as it was trained to, except that GRPO's may be longer."""
    trained = export.settings
    settings = {name: trained.get(name) for name in _HOW_IT_READS}
    if is_earlier(trained) and settings["max_prompt_length"] == EARLIER_DEFAULTS["max_prompt_length"]:
        settings["max_prompt_length"] = None  # nobody chose it
    settings["ctx_len"] = max(trained.get("ctx_len") or 0, export.source.context_length(None, LONGEST_READ))
    settings |= {"task": "reward", "model_name": export.base_name, "trust_remote_code": export.trust_remote_code}
    return config_from_dict(settings | {"cache_dir": cache_dir}, required=())
