"""A task that has a causal language model, and leaves to it all that is not the objective."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.tasks import TASKS
from trainloop.config.tasks.shared import DropoutSettings, ReferenceSettings
from trainloop.data.dataset import Data, Encoder, Examples
from trainloop.data.encoding import Encode
from trainloop.data.example import Example
from trainloop.data.inputs import joined
from trainloop.data.rows import Row
from trainloop.data.text.chat import Chat
from trainloop.grading.metrics import SHARE_STOPPED, find_metrics
from trainloop.grading.questions import Question, Questions, applies, question_in
from trainloop.grading.row_metrics import Answer
from trainloop.grading.tool_calls import TOOL_CALL_METRICS, wrong_calls
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.scoring import Scorer
from trainloop.models.given import open_source
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.parts import disable_dropout
from trainloop.tasks.base import Grader, Inference, Sums, Task, class_fingerprint
from trainloop.tasks.reference import references_of

logger = logging.getLogger(__name__)


class CausalTask(Task):
    """A subclass writes `encode`, and a `forward` that builds its loss from `self.score(batch)`."""

    shares_prefixes: bool = True  # needs the same weights for all rows, and no gradients per row

    def __init__(self, config: Config, language_model: LanguageModel | None = None) -> None:
        if language_model is None:
            language_model = LanguageModel(config, open_source(config))
        super().__init__(language_model.config)
        self.language_model = language_model
        self.tokenizer = language_model.tokenizer
        self.text = language_model.text
        self.ctx_len = language_model.ctx_len
        language_model.shares_prefixes = self.shares_prefixes

    def __call__(self, *args: Any, **kwargs: Any) -> Sums:
        """The sums of `forward`. A mixture of experts adds its balancing loss, unless they have an "aux_loss"."""
        sums, balancing_loss = self.score.with_balancing_loss(super().__call__, *args, **kwargs)
        if balancing_loss is None or "aux_loss" in sums:
            return sums
        return sums | {"aux_loss": balancing_loss}

    def __getattr__(self, name: str) -> Any:
        """`self.model` is the loaded model, unless the task has put something of its own there."""
        if name == "model" and name not in self._modules:
            return self.language_model.model
        return super().__getattr__(name)

    @property
    def score(self) -> Scorer:
        """Once the model is loaded."""
        return self.language_model.score

    @cached_property
    def chat(self) -> Chat:
        return self.language_model.chat

    def uses_chat(self, data: Data) -> bool:
        """Whether the rows went through `self.chat`. If so, the export has the template and its end token."""
        return False

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        model = self.language_model
        model.is_chat = self.uses_chat(data)
        model.shares_prefixes = self.shares_prefixes  # a constructor may have changed it
        for reference in references_of(self):  # first, so that it copies an untouched model
            reference.load(placement)
        model.load(placement, data)
        for reference in references_of(self):
            reference.follow_policy(placement)
        if self.config.has(DropoutSettings) and self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self)
        return model.choose_budget(self, placement, data)

    def collate(self, examples: Sequence[Example]) -> Any:
        return self.collate_tokens(examples)

    def collate_tokens(self, examples: Sequence[Example]) -> list[TokenBatch]:
        """The argument of `self.score`: all sequences of the examples, in order."""
        return self.score.collate_examples(examples)

    # Generated answers, for --metrics and --num-samples

    def read_question(self, row: Row) -> Question | None:
        """The row's prompt and the answer that it expects; None if it has no prompt."""
        encoded = self.encode(row)
        example = encoded[-1] if isinstance(encoded, list) else encoded
        return question_in(example.sequences[0], self.language_model)

    def grader(self, tests: dict[str, Examples]) -> Grader | None:
        names = self.config.settings()["metrics"]
        if not names:
            return None
        self.language_model.is_chat = self.uses_chat(Data(Examples([each.parts[0] for each in tests.values()]), {}))
        questions = {
            name: Questions(examples, self.config.rows_to_evaluate(len(examples)), self.read_question, self.ctx_len)
            for name, examples in tests.items()
        }
        unanswered = [answer for of_set in questions.values() for answer in of_set.unanswered]
        references = [answer.reference for answer in unanswered]
        call_turns = [turn for of_set in questions.values() for turn in of_set.call_turns()]
        if call_turns and not any(turn.wants_a_call for turn in call_turns):
            logger.warning("No new turn of the test rows has a call, so tool_call is best for a model that makes none.")
        limit = self._longest_answer(references + [turn.rendered for turn in call_turns])

        def answer(name: str, inference: Inference) -> list[Answer]:
            generate = partial(self.language_model.answer_ids, max_new_tokens=limit)
            return questions[name].answer(self.language_model, partial(inference.map_over_ranks, generate))

        metrics = [*find_metrics(names, self.config.objects), SHARE_STOPPED]
        metrics = [metric for metric in metrics if applies(metric, unanswered)]
        metrics = [metric for metric in metrics if call_turns or metric not in TOOL_CALL_METRICS]
        return Grader(metrics, answer, wrong_calls, max_new_tokens=limit)

    def _longest_answer(self, references: list[str]) -> int:
        lengths = [len(self.tokenizer.encode(text, verbose=False)) for text in references]
        limit = self.config.run.max_new_tokens
        if "max_new_tokens" not in self.config.explicit:
            return max(limit, min(2 * max(lengths, default=0), self.ctx_len))
        if longer := sum(length > limit for length in lengths):
            logger.warning(
                "%d of %d expected answers are longer than --max-new-tokens %d.", longer, len(lengths), limit
            )
        return limit

    def sample(self, example: Example) -> dict[str, str] | None:
        row, start = self.language_model.place_to_continue(example.sequences)
        return self.language_model.continue_row(row, start, self.config.run.max_new_tokens)

    # Saving

    def identity(self) -> dict[str, Any]:
        references = references_of(self)
        return super().identity() | ({"reference_model": references[0].fingerprint} if references else {})

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        self.language_model.export(weights, folder)

    def facts(self) -> dict[str, Any]:
        if not self.config.has(ReferenceSettings):
            return super().facts()
        return super().facts() | {"reference_model": next((each.name for each in references_of(self)), None)}


def encoder_of(task: Task) -> Encoder:
    key = None
    if task.config.model.task in TASKS or task.cache_key is not None:
        key = task.encoding_key() | {"code": [task.cache_key, class_fingerprint(type(task))]}
    return Encoder(_with_prompt_as_input(task) if isinstance(task, CausalTask) else task.encode, key, task.columns)


def _with_prompt_as_input(task: CausalTask) -> Encode:
    """Its `encode`. Unless that says otherwise, a language model is given all that precedes the last answer."""

    def encode(row: Row) -> Example | list[Example]:
        encoded = task.encode(row)
        for first in encoded[:1] if isinstance(encoded, list) else [encoded]:
            if not first.given:
                prompts = [sequence.ids[: sequence.last_answer_start()] for sequence in first.sequences]
                first.given = [joined(*dict.fromkeys(map(task.tokenizer.decode, prompts)))]
        return encoded

    return encode
