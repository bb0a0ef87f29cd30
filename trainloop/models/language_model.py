"""A causal language model: it encodes text and chats, scores sequences by the fast path, and generates."""

import copy
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Tokens, sequences_of
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Turn
from trainloop.data.text.replies import Replies
from trainloop.data.text.tokens import PlainText
from trainloop.errors import UsageError
from trainloop.models.causality import refuse_by_config
from trainloop.models.check.self_check import SelfCheck
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.flops import FlopCounter
from trainloop.models.generation import generate, room_after, stop_tokens
from trainloop.models.loading import Source, load_generation_config, quiet_transformers
from trainloop.models.memory.budget import NEVER, Budget
from trainloop.models.memory.dry_run import DryRun
from trainloop.models.memory.model import RowShape
from trainloop.models.model import Model
from trainloop.models.parts import language_model_class
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decode_loop import DecodeLoop, Request, folded
from trainloop.models.saving import save_generation_config
from trainloop.models.sequence_group import SequenceGroup
from trainloop.models.tokens import untrained_tokens

logger = logging.getLogger(__name__)

ROWS_SEARCHED_FOR_TOKENS = 200


class LanguageModel(Model):
    peft_task_type = "CAUSAL_LM"
    shares_prefixes = True
    can_split_rows = True
    temperature = 1.0  # of its log-probabilities
    score: Scorer  # set by `load`

    def __init__(self, config: Config, source: Source, **options: Any) -> None:
        refuse_by_config(source)
        super().__init__(config, source, **options)
        self.text = PlainText(self.tokenizer)
        self.is_chat = False  # if set, the export gets the chat template and its end token
        self.uses_tools = False  # if set, it also stops at the token that ends a call
        self._tool_facts: dict[str, Any] = {}

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.config.data.chat_template_kwargs, self.config.data.chat_date)

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.chat)

    def expect_samples(self, tokens: int, temperature: float) -> None:
        """A stored row may grow by so many tokens before it is trained on, and is scored at this temperature."""
        self.sampled_tokens, self.temperature = tokens, temperature

    # Loading

    def load(self, setup: DeviceSetup, data: Data | None) -> None:
        if self.is_chat and self.chat.template.default:
            logger.info("The model has no chat template, so a plain one is used. --chat-template gives another.")
        if data:
            self._note_tools(data)
        self._choose_path(setup, data)
        planned = self.skeleton
        super().load(setup, data)
        if self.skeleton is not planned:  # the weights have shown that more must train
            self._choose_path(setup, data)
        self.score = self._scorer(setup)
        self.score.temperature = self.temperature
        self.count_flops = FlopCounter(self.transformer)
        self._setup = setup
        if self.sampled_tokens and not self.frozen and self.decode_loop is None:
            raise UsageError(
                f"{self.source.name} gives other probabilities token by token than for a whole row, so it would not "
                "train on what it samples. Choose another model, or lower --ctx-len."
            )

    def _note_tools(self, data: Data) -> None:
        self.uses_tools = any(any(part.statistics.tool_sets) for part in data.parts)
        in_training = {tools for part in data.train.parts for tools in part.statistics.tool_sets}
        if any(in_training):
            self._tool_facts = {
                "uses_tools": True,
                "tools": json.loads(min(in_training)) if len(in_training) == 1 else [],
            }

    def _choose_path(self, setup: DeviceSetup, data: Data | None) -> None:
        self._check = self.self_check(setup, data)
        self.fast_path = self._check.path_to_train_on(partial(self.row_shape, data), samples=self.sampled_tokens > 0)
        if setup.sequence_group:
            self._check.check_across_ranks(self.fast_path)

    def _unlearned_tokens(self, model: Any, setup: DeviceSetup, data: Data) -> list[int]:
        """A frozen token that looks like any other unused one cannot be written, so the model would never stop."""
        if self.lora is None or self.lora.trains_embeddings:
            return []
        stride = max(1, len(data.train) // ROWS_SEARCHED_FOR_TOKENS)
        sequences = sequences_of(data.train.fetch(range(0, len(data.train), stride)))
        frozen = self.tokenizer.added_tokens_decoder.keys() - self.lora.trained_tokens
        used = {token for sequence in sequences for token in sequence.ids} & frozen
        written = {token for sequence in sequences for token in compress(sequence.ids, sequence.scored)}
        unlearned = untrained_tokens(model, self.tokenizer, sorted(used), setup)
        if written.isdisjoint(unlearned):
            return []
        names = ", ".join(self.tokenizer.convert_ids_to_tokens(unlearned))
        if self.init_adapter or not self.config.model.train_unlearned_tokens:
            logger.warning("The model never learned %s, nor does this adapter, so it may not stop.", names)
            return []
        logger.info("The model never learned %s, so their embeddings train too.", names)
        return unlearned

    def _scorer(self, setup: DeviceSetup) -> Scorer:
        balancing_weight = self.config.model.router_aux_loss_coef
        return Scorer(
            self.transformer, self.fast_path, balancing_weight, setup.sharded, setup.sequence_group, setup.graphs
        )

    def load_shapes(self, fingerprint: Any) -> None:
        """Instead of `load`, for an adapter that is only to be exported. None of the base model's weights is read."""
        assert self.lora is not None
        with torch.device("meta"):
            self.model = self.lora.inject(copy.deepcopy(self.skeleton))
        adapter_config = self.model.peft_config["default"]
        adapter_config.base_model_name_or_path, adapter_config.revision = self.source.name, self.source.revision
        if file := self.source.find_file("generation_config.json"):
            with quiet_transformers():
                load_generation_config(self.transformer, file.parent, "Copy it again, or delete it.")
        self.fingerprint = fingerprint
        self.score = Scorer(self.transformer, FastPath("single", chunked_head=False))

    def choose_budget(self, owner: nn.Module, setup: DeviceSetup, data: Data) -> Budget:
        budget = super().choose_budget(owner, setup, data)
        if setup.can_try_and_see:
            return replace(budget, lean_above=NEVER, recompute_all_above=budget.lean_above)
        if budget.lean_above < NEVER:
            self.save_memory_above(budget.lean_above)
        return budget

    def save_memory_above(self, tokens: int) -> bool:
        techniques = self._check.exact_memory_savers(self.fast_path)
        self.score.save_memory_with(techniques, tokens)
        return bool(techniques)

    def self_check(self, setup: DeviceSetup, data: Data | None) -> SelfCheck:
        longest = self._grown(data.longest) if data else self.ctx_len
        return SelfCheck(self, setup, longest)

    def _grown(self, tokens: int) -> int:
        return max(tokens, min(tokens + self.sampled_tokens, self.ctx_len))

    # Micro-batches

    def row_shape(self, data: Data | None) -> RowShape:
        if data is None or not self.sampled_tokens:
            return super().row_shape(data)
        longest = self._grown(int(data.train.tokens.max()))
        return RowShape.of_samples(longest, int(data.train.tokens.mean()), self.sampled_tokens, self.ctx_len)

    def dry_run(self, setup: DeviceSetup, data: Data | None) -> DryRun:
        self.plan_fast_path(setup, data)

        def objective(model: Any) -> Callable[[Sequence[Tokens]], Callable[[], Tensor]]:
            scorer = self.fake_scorer(model, setup)
            return lambda sequences: partial(_dry_run_loss, scorer, scorer.collate(sequences))

        route = f"{self._dry_run_path(setup)}, {self.config.model.router_aux_loss_coef}"
        memory_savers = self.self_check(setup, data).possible_memory_savers()
        return DryRun(self, setup, objective, route, memory_savers)

    def load_fake(self, model: Any, setup: DeviceSetup) -> None:
        self.model, self.score = model, self.fake_scorer(model, setup)

    def fake_scorer(self, model: Any, setup: DeviceSetup) -> Scorer:
        group = setup.sequence_group and SequenceGroup(setup.sequence_group.size)
        balancing_weight = self.config.model.router_aux_loss_coef
        scorer = Scorer(model, self._dry_run_path(setup), balancing_weight, setup.sharded, group)
        scorer.device_type, scorer.temperature = setup.device.type, self.temperature
        return scorer

    def _dry_run_path(self, setup: DeviceSetup) -> FastPath:
        """The dry run has a stand-in for the fused softmax. A GPU that is only planned is taken to have Triton."""
        fast_path = self.fast_path.for_dry_run(setup)
        available = self.config.hardware.techniques if setup.is_planned else self.fast_path.extras
        return fast_path.adding("fused_softmax") if "fused_softmax" in available else fast_path

    # Generating and saving

    def stop_tokens(self) -> list[int]:
        ends_of_turn = self.chat.stop_ids if self.is_chat else []
        if self.is_chat and self.uses_tools:
            ends_of_turn = [*ends_of_turn, self.replies.end_of_call]
        return stop_tokens(self.transformer.generation_config, *ends_of_turn, self.tokenizer.eos_token_id)

    @cached_property
    def decode_loop(self) -> DecodeLoop | None:
        """None if no way to decode passes the start-up check."""
        decoder_class = replace(self._check, longest=self.ctx_len).decoder_class(self.fast_path)
        return DecodeLoop(self.score, decoder_class, self.stop_tokens(), self.score.sharded) if decoder_class else None

    @contextmanager
    def sampling(self, may_fold: bool) -> Iterator[None]:
        """Inside it is in evaluation mode and, where that is exact and `may_fold`, has its adapter added in."""
        was_training = self.training
        self.eval()
        can_fold = may_fold and self._setup.precision == "no" and not self._setup.sharded
        can_fold = can_fold and "compiled_decoding" not in self.fast_path.extras
        try:
            with folded(self.transformer, "onednn" in self.fast_path.extras) if can_fold else nullcontext():
                yield
        finally:
            self.train(was_training)

    def answer(self, prompts: list[list[int]], max_new_tokens: int) -> list[tuple[str, bool]]:
        """The likeliest tokens after each prompt, as text, and whether the model stopped by itself."""
        return [(self.tokenizer.decode(ids), stopped) for ids, stopped in self.answer_ids(prompts, max_new_tokens)]

    def answer_ids(
        self, prompts: list[list[int]], max_new_tokens: int, stop: list[int] | None = None, **search: Any
    ) -> list[tuple[list[int], bool]]:
        """Without the stop token. `search` may hold `beams` and a `temperature`, which are left to transformers."""
        stop = stop or self.stop_tokens()
        is_greedy = search.get("beams", 1) == 1 and not search.get("temperature")
        if not is_greedy or self.fast_path.layout != "packed" or self.decode_loop is None:
            with self.score.own_forward():
                return generate(self.transformer, prompts, stop, max_new_tokens, in_step=self.score.sharded, **search)
        requests = [Request(ids, min(max_new_tokens, room_after(self.transformer, len(ids)))) for ids in prompts]
        samples = [sample for (sample,) in replace(self.decode_loop, stop_ids=stop)(requests, 1, Chooser())]
        return [(sample.ids[:-1] if sample.stopped else sample.ids, sample.stopped) for sample in samples]

    def describe_answer(self, prompt: list[int], answer: list[int]) -> str:
        """For people to read, with any calls as `→ weather(city="Oslo")`."""
        turn = self._with_calls(prompt, answer)
        return turn.describe() if turn else self.tokenizer.decode(answer)

    def _with_calls(self, prompt: list[int], answer: list[int]) -> Turn | None:
        if not (self.is_chat and self.uses_tools and self.replies.form):
            return None
        stop = self.stop_tokens()
        turn = self.replies.parse(prompt, list(takewhile(lambda token: token not in stop, answer)), None)
        return turn if turn.calls else None

    def place_to_continue(self, sequences: Sequence[Tokens]) -> tuple[Tokens, int]:
        """A row's first call, or else its last stretch of labels; in text that is all labels, the middle."""
        starts = ((row, start) for row in sequences for start in sorted(row.answer_starts()))
        calls = ((row, start) for row, start in starts if self._with_calls(row.ids[:start], row.ids[start:]))
        last = sequences[-1]
        return next(calls, (last, last.last_answer_start() or max(1, len(last) // 2)))

    def continue_row(self, row: Tokens, start: int, max_new_tokens: int) -> dict[str, str]:
        prompt = row.as_prompt(start)
        ((answer, _),) = self.answer_ids([prompt], max_new_tokens)
        return {
            "prompt": self.tokenizer.decode(prompt),
            "generated": self.describe_answer(prompt, answer),
            "reference": self.describe_answer(prompt, row.ids[start:]),
        }

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        if self.is_chat and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self.chat.template.default
        with self.score.own_forward():
            super().export(weights, folder)
        save_generation_config(self.transformer, self.stop_tokens(), folder)

    def how_to_load(self, folder: Path) -> str:
        loader = getattr(self.source, "auto_class", language_model_class(self.source.config)).__name__
        if self.lora is None:
            return f"Load the result with transformers.{loader}.from_pretrained({str(folder)!r})."
        # peft leaves the adapter's generation config unread, and only that lists the token which ends a turn.
        stops = f"generation_config=transformers.GenerationConfig.from_pretrained({str(folder)!r})"
        if loader == "AutoModelForCausalLM":
            return f"Load the result with peft.AutoPeftModelForCausalLM.from_pretrained({str(folder)!r}, {stops})."
        base = f"transformers.{loader}.from_pretrained({self.source.name!r}, {stops})"
        return f"Load the result with peft.PeftModel.from_pretrained({base}, {str(folder)!r})."

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"route": str(self.score.fast_path), "chat": self.is_chat} | self._tool_facts


def _dry_run_loss(scorer: Scorer, batches: list[TokenBatch]) -> Tensor:
    scores = scorer(batches, summed=True)
    return scores.total if scores.balancing is None else scores.total + scores.balancing.sum()
