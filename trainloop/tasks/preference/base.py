"""What the preference objectives share: their rows, and the reference model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop.checkpoints.exported import Export
from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.formats import text_field
from trainloop.data.messages import Message
from trainloop.errors import BadRow, UsageError
from trainloop.model.batch import TokenBatch
from trainloop.model.loading import Source, weights_fingerprint
from trainloop.model.placement import Placement
from trainloop.model.scoring import Scorer
from trainloop.model.tokens import add_token_rows
from trainloop.model.unfreeze import parameter_table
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.preference.rows import fit, is_chat, read_chat

logger = logging.getLogger(__name__)

_UNKNOWN_BASE = "a local folder"


class PreferenceTask(CausalTask):
    split_seed = 42

    def __init__(self, config: Config) -> None:
        if config.kl_beta and config.reference_model == _UNKNOWN_BASE:
            raise UsageError("This model's reference was a local folder. Give it as --reference-model.")
        super().__init__(config)
        self._reference: Source | None = None
        self._reference_fingerprint: str | None = None
        if not config.kl_beta:
            return
        # With its adapter off, a model whose own biases train is not the one that it started as.
        if config.reference_model or not self.lora or self.lora.options.get("bias", "none") != "none":
            self._reference = Source(config.reference_model or config.model_name, config.trust_remote_code)
            same_tokens = self._reference.tokenizer().get_vocab().items() <= self.tokenizer.get_vocab().items()
            if not same_tokens or self._reference.config.model_type != self.source.config.model_type:
                raise UsageError("--reference-model must have the architecture and the tokenizer of --model-name.")

    def encode_answers(self, prompt: Any, answers: dict[str, Any]) -> Example:
        """One sequence for each answer, in order. Text stays plain; any list of messages makes the row a chat."""
        if chat := is_chat(prompt, answers):
            context, replies = read_chat(prompt, answers)
            sequences = [self._encode_reply(context, reply) for reply in replies]
        else:
            prompt = text_field({"prompt": prompt}, "prompt")
            sequences = [self.text.encode(prompt, text_field(answers, name)) for name in answers]
        sequences, notes = fit(sequences, self.config, self.text.opening_ids)
        return Example(sequences, 1, format="chat" if chat else "text", notes=notes)

    def _encode_reply(self, context: list[Message], reply: list[Message]) -> Tokens:
        turns = [len(context) + index for index, message in enumerate(reply) if message["role"] == "assistant"]
        sequence, *others = self.chat.encode(context + reply, turns)
        if others:
            raise BadRow("the chat template rewrites earlier turns of this answer. Keep one assistant turn in it.")
        return sequence

    def uses_chat(self, data: Data) -> bool:
        return any("chat" in part.statistics.formats for part in data.train.parts)

    def download(self) -> None:
        for source in filter(None, [self.source, self._reference]):
            source.download()

    def _load_companions(self, placement: Placement) -> None:
        if not self.config.unfreeze:
            logger.info("What trains:\n%s", parameter_table(self.score.model))
        if self._reference:
            with placement.loading():
                frozen = self._reference.weights(placement.weight_dtype(frozen=self.lora is not None))
                self._reference_fingerprint = weights_fingerprint(frozen, placement)
                add_token_rows(frozen, self.vocabulary, placement)
            self.frozen_copy = frozen.requires_grad_(False)
            self._score_copy = Scorer(frozen, self.score.route, self.config.router_aux_loss_coef, placement.sharded)
        if self.config.disable_dropout:
            _disable_dropout(self)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._reference:
            self.frozen_copy.eval()
        return self

    @torch.no_grad()
    def reference_logprobs(self, tokens: list[TokenBatch]) -> Tensor:
        if self._reference:
            return self._score_copy(tokens).logprobs
        with _adapter_off(self.model):
            return self.score(tokens).logprobs

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"the reference model": self._reference_fingerprint}

    def facts(self) -> dict[str, Any]:
        source = self._reference
        return super().facts() | {"reference_model": source and (_UNKNOWN_BASE if source.is_local else source.name)}

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        return super().settings_to_evaluate(export) | {"reference_model": export.record.get("reference_model")}


@contextmanager
def _adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also freezes the adapter's parameters, which sharded backends would then remember."""
    layers: list[Any] = [module for module in model.modules() if "_disable_adapters" in vars(module)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _disable_dropout(model: nn.Module) -> None:
    """Attention layers keep their rate as a plain number."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
