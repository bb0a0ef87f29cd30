"""Scores a language model on general text, so that a run can say what it has forgotten.

general_text.jsonl was written for this, by a language model. Nothing trains on it, and nothing is ranked by it.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Self

from trainloop.checkpoint.format import TrainState
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.text.tokens import truncate
from trainloop.errors import UsageError
from trainloop.models.language_model import LanguageModel
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.base import Task
from trainloop.training.inference import EngineInference

ROWS = Path(__file__).with_name("general_text.jsonl")


@dataclass(frozen=True)
class GeneralText:
    """The rows, in the tokens of one model."""

    model: LanguageModel
    examples: list[Example]

    @classmethod
    def of(cls, task: Task) -> Self | None:
        """None if the task trains no language model, or the run does not measure forgetting."""
        model, settings = task.trained_model(), task.config.run
        is_wanted = settings.measure_forgetting and task.records_measurements() and not settings.as_test
        if not is_wanted or not isinstance(model, LanguageModel) or model.frozen:
            return None
        sequences = []
        for line in ROWS.read_text(encoding="utf-8").splitlines():
            with suppress(UsageError):  # a template for one special use may refuse an ordinary chat
                sequences += _encode(json.loads(line), model)
        sequences = [truncate(_mask_added_tokens(each, model), model.ctx_len) for each in sequences]
        usable = [each for each in sequences if each.labels and max(each.ids) < model.embedding_rows]
        return cls(model, [Example([each], each.labels) for each in usable]) if usable else None

    @property
    def token_ids(self) -> list[int]:
        """The scored ones. Two models' losses compare only if these are the same."""
        return [token for each in sequences_of(self.examples) for token in compress(each.ids, each.scored)]

    def loss(self, inference: EngineInference) -> float:
        """The mean over the scored tokens. All ranks call it together."""
        model, world = self.model, inference.world
        local_examples = self.examples[world.replica :: world.num_replicas]
        batches = model.split(local_examples, inference.budget, len(self.examples)) if local_examples else []
        inference.task.eval()
        temperature, model.score.temperature = model.score.temperature, 1.0  # a run that samples may have another
        losses = inference.map_on_this_rank(partial(self._losses, inference.engine), batches, dummy=self.examples[0])
        model.score.temperature = temperature
        return world.sum({"loss": sum(losses)})["loss"] / len(self.token_ids)

    def _losses(self, engine: Engine, examples: list[Example]) -> list[float]:
        scorer = self.model.score
        scores = scorer(engine.to_device(scorer.collate(sequences_of(examples))))
        return scores.per_sequence(-scores.logprobs).tolist()


class Forgetting:
    """How far the loss on general text moves in one run. Make it while the model has the weights that it began with."""

    def __init__(self, inference: EngineInference) -> None:
        self.inference = inference
        self.text = GeneralText.of(inference.task)
        self.before = self.text.loss(inference) if self.text else None

    def measure(self, state: TrainState) -> None:
        """The present weights. The state keeps the result, since they may be exported later, from their checkpoint."""
        if self.text and self.before is not None:
            after = self.text.loss(self.inference)
            losses = {"loss_before": self.before, "loss_after": after, "rise": after - self.before}
            state.forgetting = {"step": state.step} | losses

    def results(self, state: TrainState, exported_step: int) -> dict[str, Any]:
        """For the summary and the export's record."""
        if exported_step == state.step:
            self.measure(state)
        losses = dict(state.forgetting)
        return {"general_text": losses} if losses.pop("step", None) == exported_step else {}


def _encode(row: dict[str, Any], model: LanguageModel) -> list[Tokens]:
    if "text" in row:
        return [model.text.encode("", row["text"], close=False)]
    answers = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    return model.chat.encode(row["messages"], answers)


def _mask_added_tokens(sequence: Tokens, model: LanguageModel) -> Tokens:
    """A base model learns to end a turn within a few updates, and that gain would hide what it has lost."""
    markers = model.tokenizer.added_tokens_decoder
    pairs = zip(sequence.ids, sequence.scored, strict=True)
    return replace(sequence, scored=[is_scored and token not in markers for token, is_scored in pairs])
