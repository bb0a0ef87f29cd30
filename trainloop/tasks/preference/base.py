"""What the two preference objectives share: a prompt with several answers, and a reference model."""

import logging
from typing import Any

from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.stored import run_settings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.io.files import Row
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.messages import Conversation
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.errors import BadRow
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.dropout import disable_dropout
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.memory.budget import Budget
from trainloop.models.unfreeze import parameter_table
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.preference.cuts import cut_to_limits
from trainloop.tasks.preference.pairs import SPLIT_SEED
from trainloop.tasks.preference.reference import LOCAL_FOLDER, ReferenceModel
from trainloop.tasks.preference.rows import prompt_of, read_answers
from trainloop.tasks.preference.settings import DropoutSettings, PreferenceSettings
from trainloop.tasks.sampling.settings import CompletionSettings

logger = logging.getLogger(__name__)


class PreferenceTask(CausalTask):
    split_seed = SPLIT_SEED
    answer_columns: tuple[str, ...]
    temperature = 1.0  # of the log-probabilities

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *self.answer_columns, *named_columns(config.data))
        self.settings = config.own(PreferenceSettings)
        self.reference: ReferenceModel | None = None
        if self.settings.kl_beta:
            self.reference = ReferenceModel(self.language_model, self.settings.reference_model)

    def encode_answers(self, row: Row, answers: dict[str, Any]) -> Example:
        """One sequence for each answer, in order."""
        sequences = []
        replies = read_answers(row, answers, self.config.data)
        for answer in replies:
            if isinstance(answer, Conversation):
                row_format = "chat"
                sequences.append(self._encode_reply(answer))
            else:
                row_format = "text"
                sequences.append(self.text.encode(answer.prompt, answer.completion))
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        limits = self.settings.max_prompt_length, self.config.own(CompletionSettings).max_completion_length
        sequences, notes = cut_to_limits(sequences, *limits, self.ctx_len, self.text.opening_ids)
        return Example(sequences, 1, format=row_format, notes=notes, given=prompt_of(replies[0], self.config.data))

    def _encode_reply(self, conversation: Conversation) -> Tokens:
        sequence, *others = self.chat.encode_conversation(conversation)
        if others:
            raise BadRow("the chat template rewrites earlier turns of this answer. Keep one assistant turn in it.")
        return sequence

    def uses_chat(self, data: Data) -> bool:
        return any("chat" in part.statistics.formats for part in data.train.parts)

    def download(self) -> None:
        super().download()
        if self.reference and self.reference.source:
            self.reference.source.download()

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if self.reference:  # first, so that it copies an untouched model
            self.reference.load(self.language_model, placement)
        budget = super().load(placement, data)
        self.score.temperature = self.temperature
        if self.reference:
            self.reference.follow(self.language_model, placement)
            budget = self.language_model.choose_budget(self, placement, data)  # the two may share weights now
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self)
        if not self.config.model.unfreeze:
            logger.info("What trains:\n%s", parameter_table(self.language_model.transformer))
        return budget

    def parameters_beside(self, placement: DeviceSetup) -> list[nn.Parameter]:
        if self.reference is None or self.reference.source is None:
            return []
        dtype = placement.weight_dtype(frozen=self.language_model.lora is not None)
        return list(self.reference.source.skeleton().to(dtype).requires_grad_(False).parameters())

    def reference_logprobs(self, tokens: list[TokenBatch]) -> Tensor:
        assert self.reference is not None
        return self.reference.logprobs(self.language_model, tokens)

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        """A run's reference is its starting point. Early runs left --init-adapter out of it, and go on that way."""
        self._reference_has_adapter = saved is None or saved.get("reference_has_adapter", False)
        if self.reference and self._reference_has_adapter and not self.settings.reference_model:
            self.reference.include_init_adapter(self.language_model)

    def checkpoint_state(self) -> dict[str, Any]:
        return {"reference_has_adapter": self._reference_has_adapter}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"reference_model": self.reference.fingerprint if self.reference else None}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"reference_model": self.reference.name if self.reference else None}

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        reference = export.record.get("reference_model")
        if reference is None and export.record and not export.adapter:  # merged, so there is no adapter to switch off
            reference = LOCAL_FOLDER if export.record.get("base_model_is_local") else export.record.get("base_model")
        if reference == LOCAL_FOLDER and export.run_folder:
            run = run_settings(export.run_folder)
            reference = run.get("reference_model") or run.get("init_adapter") or run.get("model_name") or reference
        return super().settings_to_evaluate(export) | ({"reference_model": reference} if reference else {})
