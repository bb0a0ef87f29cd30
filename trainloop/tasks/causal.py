"""What every objective on a causal language model shares: loading, LoRA, the fast path and the export."""

import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from trainloop.config import Config
from trainloop.data.chat import Chat, read_template
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.packing import group_by_length
from trainloop.data.prefixes import distinct_tokens, pack_by_prefix
from trainloop.data.spans import PlainText
from trainloop.errors import UsageError
from trainloop.model.adapter import SavedAdapter
from trainloop.model.batch import TokenBatch
from trainloop.model.estimate import ModelShape
from trainloop.model.export import is_exported, save_generation_config, save_model
from trainloop.model.flops import FlopCounter
from trainloop.model.generation import generate, stop_tokens
from trainloop.model.kernels import install_kernels
from trainloop.model.loading import Source, weights_fingerprint
from trainloop.model.lora import Lora, read_lora_options
from trainloop.model.matmul import onednn_is_faster
from trainloop.model.memory import Budget, activation_bytes_per_token, choose_budget, release_memory
from trainloop.model.placement import Placement
from trainloop.model.quantisation import four_bit_options, keep_trainable
from trainloop.model.scoring import Route, Scorer
from trainloop.model.self_check import choose_route, shallow_config
from trainloop.model.tokens import add_token_rows, grow_embeddings, load_vocabulary, read_tokens, untrained_tokens
from trainloop.model.unfreeze import lora_table, parameter_table, unfreeze
from trainloop.tasks.base import Task

logger = logging.getLogger(__name__)


class CausalTask(Task):
    """A subclass writes `encode`, and a `forward` that builds its loss from `self.score(batch)`."""

    # Needs the same weights for all rows, and no gradients per row.
    shares_prefixes: ClassVar[bool] = True
    model: Any
    score: Scorer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.source = Source(config.model_name, config.trust_remote_code)
        self.ctx_len = config.ctx_len = self.source.context_length(config.ctx_len)
        self._adapter = SavedAdapter(config.init_adapter) if config.init_adapter else None
        tokenizer_folder = self._adapter.folder if self._adapter and self._adapter.has_tokenizer else None
        self.vocabulary = load_vocabulary(self.source, read_tokens(config.special_token_path), tokenizer_folder)
        self.tokenizer = self.vocabulary.tokenizer
        if config.chat_template:
            self.tokenizer.chat_template = read_template(config.chat_template)
        self.text = PlainText(self.tokenizer)
        skeleton = self.source.skeleton()
        self._shallow_config = shallow_config(skeleton)
        grow_embeddings(skeleton, self.vocabulary)
        self._embedding_rows, self.hidden_size = skeleton.get_input_embeddings().weight.shape
        self.lora = None
        if config.lora:
            config.lora_config = read_lora_options(config.lora_config, skeleton, self._adapter)
            self.lora = Lora(config.lora_config, skeleton, self.vocabulary, "CAUSAL_LM")
        elif config.unfreeze:
            unfreeze(skeleton, config.unfreeze)
        self._shape = ModelShape.of(skeleton, self.lora.plan.total if self.lora else None)
        self._table = (
            f"{lora_table(self.lora.plan.counts)}\n{self.lora.describe()}" if self.lora else parameter_table(skeleton)
        )

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"tokenizer": self.vocabulary.fingerprint()}

    def uses_chat(self, data: Data) -> bool:
        """Whether the rows went through `self.chat`. If so, the export has the template and its end token."""
        return False

    def download(self) -> None:
        self.source.download()

    def load(self, placement: Placement, data: Data) -> Budget:
        if data.largest_id >= self._embedding_rows:
            token = self.tokenizer.decode(data.largest_id)
            raise UsageError(
                f"The data holds {token}, which the model has no embedding for. Add it with --special-token-path."
            )
        route, layer_bytes = self._self_check(placement, data.longest)
        release_memory()
        with placement.loading():
            options = four_bit_options(placement) if self.config.load_in_4bit else {}
            model = self.source.weights(placement.weight_dtype(frozen=self.lora is not None), **options)
            keep_trainable(model)
            self._base_fingerprint = weights_fingerprint(model, placement)
            add_token_rows(model, self.vocabulary, placement)
            self.model = model
            if self.lora:
                self._warn_of_frozen_tokens(model, placement, data)
                torch.manual_seed(self.config.seed)  # here, because backends draw differently while they load
                with placement.injecting(model):
                    self.model = self.lora.inject(model)
                    if self._adapter:
                        self._adapter.load_into(self.model)
                logger.info("LoRA guard passed: %s", self.lora.describe())
        if self.config.unfreeze:
            unfreeze(model, self.config.unfreeze)
            logger.info("Training only what --unfreeze names:\n%s", self._table)
        self._is_chat = self.uses_chat(data)
        if self._is_chat and self.chat.default_template:
            logger.info("The model has no chat template, so a plain one is used. --chat-template gives another.")
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # peft leaves saved modules and biases in the frozen weights' type
                parameter.data = parameter.data.to(placement.weight_dtype(frozen=False))
        self.score = Scorer(model, route, self.config.router_aux_loss_coef, placement.sharded)
        self._count_flops = FlopCounter(model)
        self._recomputable = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return choose_budget(model, layer_bytes, placement, self.config.token_budget)

    def _self_check(self, placement: Placement, longest: int) -> tuple[Route, float]:
        """The route to train on, and the bytes that a layer keeps per token."""
        torch.manual_seed(0)
        model = self.source.weights(torch.float32, self._shallow_config)
        add_token_rows(model, self.vocabulary, Placement())
        if self.lora:
            self.lora.inject_for_check(model)
        model.to(placement.device)
        route = choose_route(model, longest, self._techniques(placement), self.config.router_aux_loss_coef)
        install_kernels(model, route.extras)
        return route, activation_bytes_per_token(model)

    def _techniques(self, placement: Placement) -> frozenset[str]:
        """Those that the user allows and that can pay here."""
        applies = {
            "shared_prefixes": self.shares_prefixes,
            "folded_lora": self.lora is not None and not placement.gathers_per_module,
            "onednn": placement.device.type == "cpu" and placement.precision == "no" and onednn_is_faster(),
            "blocked_attention": placement.device.type == "cpu" and onednn_is_faster(),
            "liger": placement.device.type == "cuda" and bool(find_spec("liger_kernel")),
            "varlen": placement.device.type == "cuda"
            and placement.precision != "no"
            and not getattr(self.source.config.get_text_config(), "attention_dropout", 0),
        }
        return frozenset(name for name in self.config.techniques if applies.get(name, True))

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

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        route = self.score.route
        if route.layout != "packed":
            return group_by_length(examples, budget.tokens, 1 if route.layout == "single" else max_rows)
        if "shared_prefixes" in route.extras and distinct_tokens(examples) < 0.85 * sum(e.tokens for e in examples):
            return pack_by_prefix(examples, budget.tokens_with_prefix, max_rows)
        return super().split(examples, budget, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        lengths = [len(sequence) for example in examples for sequence in example.sequences]
        if self.score.route.layout == "padded":
            return len(lengths) * max(lengths)
        return distinct_tokens(examples) if "shared_prefixes" in self.score.route.extras else sum(lengths)

    def flops(self, examples: Sequence[Example]) -> float:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return self._count_flops(sequences, min(self.computed_tokens(examples), sum(map(len, sequences))))

    def collate(self, examples: Sequence[Example]) -> Any:
        return self.collate_tokens(examples)

    def collate_tokens(self, examples: Sequence[Example]) -> list[TokenBatch]:
        """The argument of `self.score`: all sequences of the examples, in order."""
        return self.score.collate([sequence for example in examples for sequence in example.sequences])

    def recompute_activations(self, share: float) -> None:
        model, layers = self.score.model, self._recomputable
        if share and model.supports_gradient_checkpointing and not model.is_gradient_checkpointing:
            # The re-entrant form would give adapters no gradient behind frozen embeddings.
            model.activation_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()
        # The first ones: by the time that they are recomputed, the later layers have freed their activations.
        for index, layer in enumerate(layers if model.supports_gradient_checkpointing else []):
            layer.gradient_checkpointing = index < share * len(layers)

    def exported_parameters(self) -> list[nn.Parameter]:
        return [p for p in self.model.parameters() if is_exported(p, self.model, self._saves_embeddings)]

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        with self.score.own_forward():
            save_model(self.model, weights, folder, self._saves_embeddings)
        if self._is_chat:
            self.tokenizer.chat_template = self.tokenizer.chat_template or self.chat.default_template
        self.tokenizer.save_pretrained(folder)
        save_generation_config(self.score.model, self._stop_tokens(), folder)

    def show(self, example: Example) -> list[tuple[str, bool]]:
        pieces: list[tuple[str, bool]] = []
        for sequence in example.sequences:
            pieces += [("\n--\n", False)] * bool(pieces)
            for scored, run in groupby(zip(sequence.ids, sequence.scored, strict=True), key=itemgetter(1)):
                pieces.append((self.tokenizer.decode([token for token, _ in run]), scored))
        return pieces

    def sample(self, example: Example) -> dict[str, str] | None:
        """Continues the row from its last stretch of labels; text that is all labels, from its middle."""
        row = example.sequences[-1]
        start = max((i for i in range(1, len(row)) if row.scored[i] and not row.scored[i - 1]), default=1)
        start = start if start > 1 else max(1, len(row) // 2)
        with self.score.own_forward():
            ((answer, _),) = generate(
                self.score.model, [row.ids[:start]], self._stop_tokens(), self.config.max_new_tokens
            )
        texts = map(self.tokenizer.decode, (row.ids[:start], answer, row.ids[start:]))
        return dict(zip(("prompt", "generated", "reference"), texts, strict=True))

    def _stop_tokens(self) -> list[int]:
        end_of_turn = self.chat.end_of_turn_id if self._is_chat else None
        return stop_tokens(self.score.model.generation_config, end_of_turn, self.tokenizer.eos_token_id)

    def describe(self) -> dict[str, str]:
        return {"What trains": self._table}

    def shape(self) -> ModelShape:
        return self._shape

    @property
    def _saves_embeddings(self) -> bool:
        return self.lora is not None and self.lora.saves_embeddings

    def facts(self) -> dict[str, Any]:
        return {
            "expected_lora_parameters": self.lora and self.lora.plan.total,
            "route": str(self.score.route),
            "chat": self._is_chat,
        }

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "the base model": self._base_fingerprint,
            "the list of added tokens": self.vocabulary.trained_ids,
        }

    def how_to_load(self, folder: Path) -> str:
        loader = "peft.AutoPeftModelForCausalLM" if self.lora else "transformers.AutoModelForCausalLM"
        return f"Load the result with {loader}.from_pretrained({str(folder)!r})."
