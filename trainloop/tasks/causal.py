"""What every objective on a causal language model shares: loading, LoRA, the fast path and the export."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config import Config
from trainloop.data.chat import Chat
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.packing import group_by_length
from trainloop.data.spans import PlainText
from trainloop.errors import UsageError
from trainloop.model.batch import TokenBatch
from trainloop.model.export import is_exported, save_model
from trainloop.model.loading import Source, weights_fingerprint
from trainloop.model.lora import Lora, read_lora_options
from trainloop.model.memory import Budget, activation_bytes_per_token, choose_budget
from trainloop.model.placement import Placement
from trainloop.model.scoring import Route, Scorer
from trainloop.model.self_check import ROUTES, choose_route, shallow_config
from trainloop.model.tokens import add_token_rows, grow_embeddings, load_vocabulary, read_tokens, untrained_tokens
from trainloop.tasks.base import Task

logger = logging.getLogger(__name__)


class CausalTask(Task):
    """A subclass writes `encode`, and a `forward` that builds its loss from `self.score(batch)`."""

    model: Any
    score: Scorer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.source = Source(config.model_name, config.trust_remote_code)
        self.ctx_len = config.ctx_len = self.source.context_length(config.ctx_len)
        self.vocabulary = load_vocabulary(self.source, read_tokens(config.special_token_path))
        self.tokenizer = self.vocabulary.tokenizer
        self.text = PlainText(self.tokenizer)
        skeleton = self.source.skeleton()
        self._shallow_config = shallow_config(skeleton)
        grow_embeddings(skeleton, self.vocabulary)
        self._embedding_rows, self.hidden_size = skeleton.get_input_embeddings().weight.shape
        self.lora = None
        if config.lora:
            config.lora_config = read_lora_options(config.lora_config, skeleton)
            self.lora = Lora(config.lora_config, skeleton, self.vocabulary, "CAUSAL_LM")

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def encoding_key(self) -> dict[str, Any]:
        return {"task": self.config.task, "tokenizer": self.vocabulary.fingerprint(), "ctx_len": self.ctx_len}

    def download(self) -> None:
        self.source.download()

    def load(self, placement: Placement, data: Data) -> Budget:
        if data.largest_id >= self._embedding_rows:
            token = self.tokenizer.decode(data.largest_id)
            raise UsageError(
                f"The data holds {token}, which the model has no embedding for. Add it with --special-token-path."
            )
        route, layer_bytes = self._self_check(placement, data.longest)
        with placement.loading():
            model = self.source.weights(placement.weight_dtype(frozen=self.lora is not None))
            self._base_fingerprint = weights_fingerprint(model, placement)
            add_token_rows(model, self.vocabulary, placement)
            self.model = model
            if self.lora:
                self._warn_of_frozen_tokens(model, placement, data)
                torch.manual_seed(self.config.seed)  # here, because backends draw differently while they load
                with placement.injecting(model):
                    self.model = self.lora.inject(model)
                logger.info("LoRA guard passed: %s", self.lora.describe())
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # peft leaves saved modules and biases in the frozen weights' type
                parameter.data = parameter.data.to(placement.weight_dtype(frozen=False))
        self.score = Scorer(model, route, self.config.router_aux_loss_coef, placement.sharded)
        return choose_budget(model, layer_bytes, data.longest, placement, self.config.token_budget)

    def _self_check(self, placement: Placement, longest: int) -> tuple[Route, float]:
        """The route to train on, and the bytes that a layer keeps per token."""
        torch.manual_seed(0)
        model = self.source.weights(torch.float32, self._shallow_config)
        add_token_rows(model, self.vocabulary, Placement())
        if self.lora:
            self.lora.inject_for_check(model)
        model.to(placement.device)
        routes = [Route("padded", False), Route("single", False)] if self.config.no_fast_path else ROUTES
        return choose_route(model, longest, routes, self.config.router_aux_loss_coef), activation_bytes_per_token(model)

    def _warn_of_frozen_tokens(self, model: Any, placement: Placement, data: Data) -> None:
        assert self.lora is not None
        if self.lora.trains_embeddings:
            return
        sample = data.train.fetch(range(0, len(data.train), max(1, len(data.train) // 200)))
        used = {token for example in sample for sequence in example.sequences for token in sequence.ids}
        frozen = sorted(used & self.tokenizer.added_tokens_decoder.keys() - set(self.vocabulary.trained_ids))
        if tokens := untrained_tokens(model, self.tokenizer, frozen, placement):
            logger.warning(
                "The model seems never to have learned %s, and LoRA leaves their embeddings frozen. "
                "List them in --special-token-path to train them.",
                ", ".join(tokens),
            )

    def split(self, examples: Sequence[Example], token_budget: int, max_rows: int) -> list[list[Example]]:
        if self.score.route.layout == "packed":
            return super().split(examples, token_budget, max_rows)
        return group_by_length(examples, token_budget, 1 if self.score.route.layout == "single" else max_rows)

    def collate(self, examples: Sequence[Example]) -> Any:
        return self.collate_tokens(examples)

    def collate_tokens(self, examples: Sequence[Example]) -> list[TokenBatch]:
        """The argument of `self.score`: all sequences of the examples, in order."""
        return self.score.collate([sequence for example in examples for sequence in example.sequences])

    def recompute_activations(self) -> bool:
        if not self.score.model.supports_gradient_checkpointing:
            return False
        # The re-entrant form would give adapters no gradient behind frozen embeddings.
        self.score.model.activation_checkpointing_enable({"use_reentrant": False})
        self.score.model.disable_input_require_grads()
        return True

    def exported_parameters(self) -> list[nn.Parameter]:
        return [p for p in self.model.parameters() if is_exported(p, self.model, self._saves_embeddings)]

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        with self.score.own_forward():
            save_model(self.model, weights, folder, self._saves_embeddings)
        self.tokenizer.save_pretrained(folder)

    @property
    def _saves_embeddings(self) -> bool:
        return self.lora is not None and self.lora.saves_embeddings

    def facts(self) -> dict[str, Any]:
        return {"expected_lora_parameters": self.lora and self.lora.plan.total, "route": str(self.score.route)}

    def identity(self) -> dict[str, Any]:
        return {"the base model": self._base_fingerprint, "the list of added tokens": self.vocabulary.trained_ids}

    def how_to_load(self, folder: Path) -> str:
        loader = "peft.AutoPeftModelForCausalLM" if self.lora else "transformers.AutoModelForCausalLM"
        return f"Load the result with {loader}.from_pretrained({str(folder)!r})."
