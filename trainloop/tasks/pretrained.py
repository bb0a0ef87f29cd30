"""What every objective on one pretrained model shares: its tokens, its weights, LoRA under the guard, and saving."""

import logging
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from trainloop import compat
from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.errors import UsageError
from trainloop.model.adapter import SavedAdapter
from trainloop.model.estimate import ModelShape
from trainloop.model.export import is_exported, save_model
from trainloop.model.loading import Source, weights_fingerprint
from trainloop.model.lora import Lora, Options, read_lora_options
from trainloop.model.placement import Placement
from trainloop.model.quantisation import four_bit_options, keep_trainable
from trainloop.model.tokens import add_token_rows, grow_embeddings, load_vocabulary, read_tokens, untrained_tokens
from trainloop.model.unfreeze import lora_table, parameter_table, unfreeze
from trainloop.tasks.base import Task

logger = logging.getLogger(__name__)


class PretrainedTask(Task):
    _auto_class: Any = transformers.AutoModelForCausalLM
    _peft_task: str | None = "CAUSAL_LM"
    _default_ctx_len = 2048
    _trains_model = True
    model: Any  # with peft's wrapper, if it has an adapter

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.source = Source(config.model_name, config.trust_remote_code, self._auto_class)
        self.ctx_len = config.ctx_len = self.source.context_length(config.ctx_len, self._default_ctx_len)
        self._adapter = SavedAdapter(config.init_adapter) if config.init_adapter else None
        tokenizer_folder = self._adapter.folder if self._adapter and self._adapter.has_tokenizer else None
        tokens = [*read_tokens(config.special_token_path), *self._needed_tokens()]
        self.vocabulary = load_vocabulary(self.source, tokens, tokenizer_folder)
        self.tokenizer = self.vocabulary.tokenizer
        skeleton = self.source.skeleton()
        self._study_skeleton(skeleton)
        grow_embeddings(skeleton, self.vocabulary)
        self._embedding_rows, self.hidden_size = skeleton.get_input_embeddings().weight.shape
        self.lora = None
        if config.lora and self._trains_model:
            config.lora_config = self._lora_options(skeleton)
            self.lora = Lora(config.lora_config, skeleton, self.vocabulary, self._peft_task)
        elif config.unfreeze:
            unfreeze(skeleton, config.unfreeze)
            if self.vocabulary.pieces and not skeleton.get_input_embeddings().weight.requires_grad:
                logger.warning("--unfreeze leaves the embeddings frozen, so the added tokens do not train.")
        self._shape = ModelShape.of(skeleton, self.lora.plan.total if self.lora else None)
        self._table = (
            f"{lora_table(self.lora.plan.counts)}\n{self.lora.describe()}" if self.lora else parameter_table(skeleton)
        )

    def _needed_tokens(self) -> list[str]:
        """Tokens to add and train besides the user's."""
        return []

    def _study_skeleton(self, skeleton: Any) -> None:
        """Learn what is needed from the model's modules and shapes, before any token is added."""

    def _lora_options(self, skeleton: Any) -> Options:
        return read_lora_options(self.config.lora_config, skeleton, self._adapter)

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"tokenizer": self.vocabulary.fingerprint()}

    def download(self) -> None:
        self.source.download()

    def _check_token_ids(self, data: Data) -> None:
        if data.largest_id >= self._embedding_rows:
            token = self.tokenizer.decode(data.largest_id)
            raise UsageError(
                f"The data holds {token}, which the model has no embedding for. Add it with --special-token-path."
            )

    def _load_model(self, placement: Placement, data: Data) -> Any:
        """Sets `self.model`, and returns the transformers model inside it."""
        with placement.loading():
            options = four_bit_options(placement) if self.config.load_in_4bit else {}
            frozen = self.lora is not None or not self._trains_model
            self.model = model = self.source.weights(placement.weight_dtype(frozen=frozen), **options)
            keep_trainable(model)
            self._base_fingerprint = weights_fingerprint(model, placement)
            add_token_rows(model, self.vocabulary, placement)
            if self.lora:
                self._warn_of_frozen_tokens(model, placement, data)
                torch.manual_seed(self.config.seed)  # here, because backends draw differently while they load
                with placement.injecting(model):
                    self.model = self.lora.inject(model)
                    if self._adapter:
                        self._adapter.load_into(self.model)
                logger.info("LoRA guard passed: %s", self.lora.describe())
        if not self._trains_model:
            model.requires_grad_(False)
        if self.config.unfreeze:
            unfreeze(model, self.config.unfreeze)
            logger.info("Training only what --unfreeze names:\n%s", self._table)
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # peft leaves saved modules and biases in the frozen weights' type
                parameter.data = parameter.data.to(placement.weight_dtype(frozen=False))
        self._recomputable = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
        return model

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

    def recompute_activations(self, share: float) -> None:
        model, layers = self.model.get_base_model() if self.lora else self.model, self._recomputable
        if share and model.supports_gradient_checkpointing and not model.is_gradient_checkpointing:
            compat.enable_activation_checkpointing(model)
        # The first ones: by the time that they are recomputed, the later layers have freed their activations.
        for index, layer in enumerate(layers if model.supports_gradient_checkpointing else []):
            layer.gradient_checkpointing = index < share * len(layers)

    def exported_parameters(self) -> list[nn.Parameter]:
        return [p for p in self.model.parameters() if is_exported(p, self.model, self._saves_embeddings)]

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        save_model(self.model, weights, folder, self._saves_embeddings)
        self.tokenizer.save_pretrained(folder)

    def show(self, example: Example) -> list[tuple[str, bool]]:
        pieces: list[tuple[str, bool]] = []
        for sequence in example.sequences:
            pieces += [("\n--\n", False)] * bool(pieces)
            for scored, run in groupby(zip(sequence.ids, sequence.scored, strict=True), key=itemgetter(1)):
                pieces.append((self.tokenizer.decode([token for token, _ in run]), scored))
        return pieces

    def describe(self) -> dict[str, str]:
        return {"What trains": self._table}

    def shape(self) -> ModelShape | None:
        return self._shape

    @property
    def _saves_embeddings(self) -> bool:
        return self.lora is not None and self.lora.saves_embeddings

    def facts(self) -> dict[str, Any]:
        return {"expected_lora_parameters": self.lora and self.lora.plan.total}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "the base model": self._base_fingerprint,
            "the list of added tokens": self.vocabulary.trained_ids,
        }
