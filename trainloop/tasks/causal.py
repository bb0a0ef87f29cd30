"""What every objective on a causal language model shares: text and chats, the fast path, and generating."""

import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config import Config
from trainloop.data.chat import Chat, read_template
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.packing import group_by_length
from trainloop.data.prefixes import distinct_tokens, pack_by_prefix
from trainloop.data.spans import PlainText
from trainloop.model.batch import TokenBatch
from trainloop.model.export import save_generation_config
from trainloop.model.flops import FlopCounter
from trainloop.model.generation import generate, stop_tokens
from trainloop.model.kernels import install_kernels
from trainloop.model.loading import transformer_blocks
from trainloop.model.matmul import onednn_is_faster
from trainloop.model.memory import Budget, activation_bytes_per_token, choose_budget, release_memory
from trainloop.model.placement import Placement
from trainloop.model.scoring import Route, Scorer
from trainloop.model.self_check import choose_route, shallow_config
from trainloop.model.tokens import add_token_rows
from trainloop.tasks.pretrained import PretrainedTask

logger = logging.getLogger(__name__)


class CausalTask(PretrainedTask):
    """A subclass writes `encode`, and a `forward` that builds its loss from `self.score(batch)`."""

    shares_prefixes: bool = True  # needs the same weights for all rows, and no gradients per row
    score: Scorer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.chat_template:
            self.tokenizer.chat_template = read_template(config.chat_template)
        self.text = PlainText(self.tokenizer)

    def _study_skeleton(self, skeleton: Any) -> None:
        self._shallow_config = shallow_config(skeleton)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def uses_chat(self, data: Data) -> bool:
        """Whether the rows went through `self.chat`. If so, the export has the template and its end token."""
        return False

    def load(self, placement: Placement, data: Data) -> Budget:
        self._check_token_ids(data)
        route, layer_bytes = self._self_check(placement, data.longest)
        release_memory()
        model = self._load_model(placement, data)
        self._is_chat = self.uses_chat(data)
        if self._is_chat and self.chat.default_template:
            logger.info("The model has no chat template, so a plain one is used. --chat-template gives another.")
        self.score = Scorer(model, route, self.config.router_aux_loss_coef, placement.sharded)
        self._count_flops = FlopCounter(model)
        self._load_companions(placement)
        return choose_budget(self, len(transformer_blocks(model)), layer_bytes, placement, self.config.token_budget)

    def _load_companions(self, placement: Placement) -> None:
        """Load any further networks, such as a reference model. They count against the memory budget."""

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

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        if self._is_chat:
            self.tokenizer.chat_template = self.tokenizer.chat_template or self.chat.default_template
        with self.score.own_forward():
            super().export(weights, folder)
        save_generation_config(self.score.model, self._stop_tokens(), folder)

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

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"route": str(self.score.route), "chat": self._is_chat}

    def how_to_load(self, folder: Path) -> str:
        loader = "peft.AutoPeftModelForCausalLM" if self.lora else "transformers.AutoModelForCausalLM"
        return f"Load the result with {loader}.from_pretrained({str(folder)!r})."
