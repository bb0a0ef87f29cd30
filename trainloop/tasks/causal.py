"""A task that owns a causal language model, and leaves to it all that is not the objective."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from trainloop.config.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, sequences_of
from trainloop.data.inputs import joined
from trainloop.data.io.files import Row
from trainloop.data.text.chat import Chat
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.scoring import Scorer
from trainloop.models.given import open_source
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import MemoryModel
from trainloop.models.towers import language_model_class
from trainloop.tasks.answers.metrics import SHARE_STOPPED, find_metrics
from trainloop.tasks.answers.questions import Question, Questions, applicable, question_in
from trainloop.tasks.pretrained import PretrainedTask
from trainloop.tasks.row_metrics import Answer

if TYPE_CHECKING:
    from trainloop.training.inference import Inference

logger = logging.getLogger(__name__)


class CausalTask(PretrainedTask):
    """A subclass writes `encode`, and a `forward` that builds its loss from `self.score(batch)`."""

    shares_prefixes: bool = True  # needs the same weights for all rows, and no gradients per row
    can_split_rows = True
    score: Scorer  # set by `load`

    def __init__(self, config: Config, language_model: LanguageModel | None = None) -> None:
        if language_model is None:
            language_model = LanguageModel(config, open_source(config))
        super().__init__(language_model.config)
        self.language_model = language_model
        self.tokenizer = language_model.tokenizer
        self.text = language_model.text
        self.ctx_len = language_model.ctx_len
        self.hidden_size = language_model.hidden_size

    def __getattr__(self, name: str) -> Any:
        """`self.model` is the loaded model, unless the task has put something of its own there."""
        if name == "model" and name not in self._modules:
            return self.language_model.model
        return super().__getattr__(name)

    @property
    def _trained(self) -> LanguageModel:
        return self.language_model

    @cached_property
    def chat(self) -> Chat:
        return self.language_model.chat

    def encode_with_input(self, row: Row) -> Example | list[Example]:
        """Unless `encode` says otherwise, the model is given all that precedes the last answer."""
        encoded = self.encode(row)
        for first in encoded[:1] if isinstance(encoded, list) else [encoded]:
            if not first.given:
                prompts = [sequence.ids[: sequence.last_answer_start()] for sequence in first.sequences]
                first.given = [joined(*dict.fromkeys(map(self.tokenizer.decode, prompts)))]
        return encoded

    def uses_chat(self, data: Data) -> bool:
        """Whether the rows went through `self.chat`. If so, the export has the template and its end token."""
        return False

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.language_model.is_chat = self.uses_chat(data)
        self.language_model.shares_prefixes = self.shares_prefixes
        self.language_model.load(placement, data)
        self.score = self.language_model.score
        return self.language_model.choose_budget(self, placement, data)

    def collate(self, examples: Sequence[Example]) -> Any:
        return self.collate_tokens(examples)

    def collate_tokens(self, examples: Sequence[Example]) -> list[TokenBatch]:
        """The argument of `self.score`: all sequences of the examples, in order."""
        return self.score.collate(sequences_of(examples))

    def how_to_load(self, folder: Path) -> str:
        source, has_adapter = self.language_model.source, self.language_model.lora is not None
        loader = getattr(source, "auto_class", language_model_class(source.config)).__name__
        if not has_adapter:
            return f"Load the result with transformers.{loader}.from_pretrained({str(folder)!r})."
        # peft leaves the adapter's generation config unread, and only that lists the token which ends a turn.
        stops = f"generation_config=transformers.GenerationConfig.from_pretrained({str(folder)!r})"
        if loader == "AutoModelForCausalLM":
            return f"Load the result with peft.AutoPeftModelForCausalLM.from_pretrained({str(folder)!r}, {stops})."
        base = f"transformers.{loader}.from_pretrained({source.name!r}, {stops})"
        return f"Load the result with peft.PeftModel.from_pretrained({base}, {str(folder)!r})."

    # Scoring generated answers, for --metrics

    def read_question(self, row: Row) -> Question | None:
        """The row's prompt and the answer that it expects; None if it has no prompt."""
        encoded = self.encode(row)
        example = encoded[-1] if isinstance(encoded, list) else encoded
        return question_in(example.sequences[0], self.language_model)

    def prepare_tests(self, tests: dict[str, Examples]) -> None:
        names = self.config.settings()["metrics"]
        if not names:
            return
        self.language_model.is_chat = self.uses_chat(Data(Examples([each.parts[0] for each in tests.values()]), {}))
        self._questions = {
            name: Questions(examples, self.config.rows_to_evaluate(len(examples)), self.read_question, self.ctx_len)
            for name, examples in tests.items()
        }
        references = [text for questions in self._questions.values() for text in questions.references()]
        self.row_metrics = applicable([*find_metrics(names), SHARE_STOPPED], references)
        if references:
            self._make_room_for(references)

    def _make_room_for(self, references: list[str]) -> None:
        lengths = [len(self.tokenizer.encode(text, verbose=False)) for text in references]
        limit = self.config.run.max_new_tokens
        if "max_new_tokens" not in self.config.explicit:
            self.config = self.config.replace(max_new_tokens=max(limit, min(2 * max(lengths), self.ctx_len)))
        elif longer := sum(length > limit for length in lengths):
            logger.warning(
                "%d of %d expected answers are longer than --max-new-tokens %d.", longer, len(lengths), limit
            )

    def answer_test_set(self, name: str, inference: "Inference") -> list[Answer]:
        return self._questions[name].answer(self.language_model, self.config.run.max_new_tokens, inference)

    # For the report and for `trainloop check`

    def sample(self, example: Example) -> dict[str, str] | None:
        return self.language_model.continue_row(example.sequences[-1], self.config.run.max_new_tokens)

    def memory_model(self, placement: DeviceSetup, data: Data | None) -> MemoryModel | None:
        self.language_model.shares_prefixes = self.shares_prefixes
        return self.language_model.memory_model(placement, data, self.parameters_beside(placement))

    def parameters_beside(self, placement: DeviceSetup) -> list[nn.Parameter]:
        """Those of further models that `load` will bring, on the meta device."""
        return []
