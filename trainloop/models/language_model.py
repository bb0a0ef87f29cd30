"""A causal language model: it encodes text and chats, scores sequences by the fast path, and generates."""

import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.packing import group_by_length, pack
from trainloop.data.prefixes import distinct_tokens, pack_by_prefix
from trainloop.data.text.chat import Chat
from trainloop.data.text.spans import PlainText
from trainloop.models.causality import refuse_by_config, refuse_if_it_sees_ahead
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.kernels import install_kernels
from trainloop.models.fast.matmul import onednn_is_faster
from trainloop.models.fast.scoring import FastPath, Scorer
from trainloop.models.fast.self_check import choose_fast_path, shallow_config
from trainloop.models.flops import FlopCounter
from trainloop.models.generation import generate, stop_tokens
from trainloop.models.loading import Source, transformer_blocks
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.budget import Budget, activation_bytes_per_token, choose_budget
from trainloop.models.pretrained import PretrainedModel
from trainloop.models.saving import save_generation_config
from trainloop.models.tokens import add_token_rows

logger = logging.getLogger(__name__)

PREFIXES_PAY_BELOW = 0.85  # the share of an update's tokens that is left once shared ones count once


class LanguageModel(PretrainedModel):
    peft_task_type = "CAUSAL_LM"
    score: Scorer  # set by `load`

    def __init__(self, config: Config, source: Source, **options: Any) -> None:
        refuse_by_config(source)
        super().__init__(config, source, **options)
        self.text = PlainText(self.tokenizer)
        self.is_chat = False  # if set, the export gets the chat template and its end token

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.config.data.chat_template_kwargs, self.config.data.chat_date)

    # Loading

    def load(self, setup: DeviceSetup, data: Data | None, *, shares_prefixes: bool = True) -> None:
        if self.is_chat and self.chat.template.default:
            logger.info("The model has no chat template, so a plain one is used. --chat-template gives another.")
        longest = data.longest if data else self.ctx_len
        fast_path, self._layer_bytes = self._self_check(setup, longest, self._techniques(setup, shares_prefixes))
        release_memory()
        super().load(setup, data)
        self.score = Scorer(self.transformer, fast_path, self.config.model.router_aux_loss_coef, setup.sharded)
        self._count_flops = FlopCounter(self.transformer)

    def _self_check(self, setup: DeviceSetup, longest: int, techniques: frozenset[str]) -> tuple[FastPath, float]:
        """The fast path to train on, and the bytes that a layer keeps per token."""
        config = shallow_config(self.source.skeleton())
        torch.manual_seed(0)
        model = self.source.weights(torch.float32, config)
        add_token_rows(model, self.vocabulary, DeviceSetup())
        if self.lora:
            self.lora.inject_for_check(model)
        model.to(setup.device)
        refuse_if_it_sees_ahead(model, self.source.name)
        fast_path = choose_fast_path(model, longest, techniques, self.config.model.router_aux_loss_coef)
        install_kernels(model, fast_path.extras)
        return fast_path, activation_bytes_per_token(model)

    def _techniques(self, setup: DeviceSetup, shares_prefixes: bool) -> frozenset[str]:
        """Those that the user allows and that can pay here."""
        on_gpu = setup.device.type == "cuda"
        prefers_onednn = setup.device.type == "cpu" and onednn_is_faster()
        in_fp32 = setup.precision == "no"
        has_attention_dropout = getattr(self.source.config.get_text_config(), "attention_dropout", 0)
        applies = {
            "shared_prefixes": shares_prefixes,
            "folded_lora": self.lora is not None and not setup.gathers_per_module,
            "onednn": prefers_onednn and in_fp32,
            "blocked_attention": prefers_onednn,
            "liger": on_gpu and find_spec("liger_kernel") is not None,
            "varlen": on_gpu and not in_fp32 and not has_attention_dropout,
        }
        return frozenset(name for name in self.config.hardware.techniques if applies.get(name, True))

    # Micro-batches

    def choose_budget(self, owner: nn.Module, setup: DeviceSetup) -> Budget:
        """`owner` holds this model, and any others that take up memory beside it."""
        layers = len(transformer_blocks(self.transformer))
        return choose_budget(owner, layers, self._layer_bytes, setup, self.config.batch.token_budget)

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        fast_path = self.score.fast_path
        if fast_path.layout == "single":
            return group_by_length(examples, budget.tokens, max_rows=1)
        if fast_path.layout == "padded":
            return group_by_length(examples, budget.tokens, max_rows)
        if "shared_prefixes" in fast_path.extras:
            total_tokens = sum(example.tokens for example in examples)
            if distinct_tokens(examples) < PREFIXES_PAY_BELOW * total_tokens:
                return pack_by_prefix(examples, budget.tokens_with_prefix, max_rows)
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        lengths = [len(sequence) for sequence in sequences_of(examples)]
        if self.score.fast_path.layout == "padded":
            return len(lengths) * max(lengths)
        if "shared_prefixes" in self.score.fast_path.extras:
            return distinct_tokens(examples)
        return sum(lengths)

    def flops(self, examples: Sequence[Example]) -> float:
        without_padding = min(self.computed_tokens(examples), sum(example.tokens for example in examples))
        return self._count_flops(sequences_of(examples), without_padding)

    # Generating and saving

    def stop_tokens(self) -> list[int]:
        ends_of_turn = self.chat.stop_ids if self.is_chat else []
        return stop_tokens(self.transformer.generation_config, *ends_of_turn, self.tokenizer.eos_token_id)

    def continue_row(self, row: Tokens, max_new_tokens: int) -> dict[str, str]:
        """Continues the row from its last stretch of labels; text that is all labels, from its middle."""
        stretch_starts = [index for index in range(2, len(row)) if row.scored[index] and not row.scored[index - 1]]
        start = stretch_starts[-1] if stretch_starts else max(1, len(row) // 2)
        with self.score.own_forward():
            ((answer, _),) = generate(self.transformer, [row.ids[:start]], self.stop_tokens(), max_new_tokens)
        return {
            "prompt": self.tokenizer.decode(row.ids[:start]),
            "generated": self.tokenizer.decode(answer),
            "reference": self.tokenizer.decode(row.ids[start:]),
        }

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        if self.is_chat and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self.chat.template.default
        with self.score.own_forward():
            super().export(weights, folder)
        save_generation_config(self.transformer, self.stop_tokens(), folder)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"route": str(self.score.fast_path), "chat": self.is_chat}
