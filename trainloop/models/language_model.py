"""A causal language model: it encodes text and chats, scores sequences by the fast path, and generates."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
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
from trainloop.models.device_setup import DeviceSetup, device_name
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.matmul import onednn_is_faster
from trainloop.models.fast.scoring import FastPath, Scorer
from trainloop.models.fast.self_check import Verdict, choose_fast_path, probe_lengths
from trainloop.models.flops import FlopCounter
from trainloop.models.generation import generate, stop_tokens
from trainloop.models.loading import Source
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.rehearsal import Rehearsal
from trainloop.models.pretrained import PretrainedModel
from trainloop.models.saving import save_generation_config

logger = logging.getLogger(__name__)

PREFIXES_PAY_BELOW = 0.85  # the share of an update's tokens that is left once shared ones count once
NEED_REAL_TENSORS = {"compile", "liger", "onednn", "blocked_attention"}  # none of them keeps more than the plain layer


class LanguageModel(PretrainedModel):
    peft_task_type = "CAUSAL_LM"
    shares_prefixes = True
    fast_path: FastPath  # set by `load`
    score: Scorer

    def __init__(self, config: Config, source: Source, **options: Any) -> None:
        refuse_by_config(source)
        super().__init__(config, source, **options)
        self.text = PlainText(self.tokenizer)
        self.is_chat = False  # if set, the export gets the chat template and its end token

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.config.data.chat_template_kwargs, self.config.data.chat_date)

    # Loading

    def load(self, setup: DeviceSetup, data: Data | None) -> None:
        if self.is_chat and self.chat.template.default:
            logger.info("The model has no chat template, so a plain one is used. --chat-template gives another.")
        for warning in self._self_check(setup, data):
            logger.warning("%s", warning)
        logger.info("Self-check: the model's own loss and gradients are matched by %s.", self.fast_path)
        super().load(setup, data)
        self.score = Scorer(self.transformer, self.fast_path, self.config.model.router_aux_loss_coef, setup.sharded)
        self._count_flops = FlopCounter(self.transformer)

    def _self_check(self, setup: DeviceSetup, data: Data | None) -> list[str]:
        """It settles `fast_path`, and returns any warnings. For a GPU that is only planned, it runs on the CPU."""
        longest = data.longest if data else self.ctx_len
        techniques, balancing_weight = self._techniques(setup), self.config.model.router_aux_loss_coef
        device, assumed = setup.device, frozenset[str]()
        if setup.is_planned:
            device, assumed = torch.device("cpu"), techniques & {"varlen"}

        def check() -> list[Any]:
            model = self.blueprint.miniature().to(device)
            refuse_if_it_sees_ahead(model, self.source.name)
            found = choose_fast_path(model, longest, techniques - assumed, balancing_weight)
            del model
            release_memory()
            return found.to_json()

        lengths = probe_lengths(self.source.config, longest)
        question = ["self-check", device_name(device), sorted(techniques - assumed), lengths, balancing_weight]
        with torch.random.fork_rng(devices=[]):  # so that what follows draws alike, whether it ran or was remembered
            verdict = Verdict.from_json(self.blueprint.remembered(question, check))
        extras = verdict.fast_path.extras | (assumed if verdict.fast_path.layout == "packed" else set())
        # A folded layer multiplies by the frozen weight itself. ZeRO-3 would not gather that, and fp8 would not apply.
        if setup.gathers_per_module or setup.precision == "fp8":
            extras -= {"folded_lora"}
        self.fast_path = replace(verdict.fast_path, extras=extras)
        return verdict.warnings

    def _techniques(self, setup: DeviceSetup) -> frozenset[str]:
        """Those that the user allows and that can pay here."""
        on_gpu = setup.device.type == "cuda"
        prefers_onednn = setup.device.type == "cpu" and onednn_is_faster()
        has_attention_dropout = getattr(self.source.config.get_text_config(), "attention_dropout", 0)
        applies = {
            "shared_prefixes": self.shares_prefixes,
            "folded_lora": self.lora is not None,
            "onednn": prefers_onednn and setup.precision == "no",
            "blocked_attention": prefers_onednn,
            "grouped_attention": on_gpu,
            "varlen": setup.has_flash_attention and not has_attention_dropout,
            "liger": on_gpu and not setup.is_planned and find_spec("liger_kernel") is not None,
        }
        return frozenset(name for name in self.config.hardware.techniques if applies.get(name, True))

    # Micro-batches

    def rehearsal(self, setup: DeviceSetup, data: Data | None) -> Rehearsal:
        self._self_check(setup, data)
        extras = self.fast_path.extras - NEED_REAL_TENSORS
        if self.config.model.load_in_4bit:
            extras -= {"folded_lora"}
        fast_path, balancing_weight = replace(self.fast_path, extras=extras), self.config.model.router_aux_loss_coef

        def objective(model: Any) -> Callable[[Sequence[Tokens]], Callable[[], Tensor]]:
            scorer = Scorer(model, fast_path, balancing_weight, setup.sharded)
            scorer.device_type = setup.device.type
            return lambda sequences: partial(_rehearsed_loss, scorer, scorer.collate(sequences))

        return Rehearsal(self.blueprint, setup, objective, f"{fast_path}, {balancing_weight}")

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        fast_path = self.fast_path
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
        if self.fast_path.layout == "padded":
            return len(lengths) * max(lengths)
        if "shared_prefixes" in self.fast_path.extras:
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


def _rehearsed_loss(scorer: Scorer, batches: list[TokenBatch]) -> Tensor:
    scores = scorer(batches, summed=True)
    return scores.total if scores.balancing is None else scores.total + scores.balancing.sum()
