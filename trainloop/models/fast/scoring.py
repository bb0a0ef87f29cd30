"""Gives the log-probability of each label under a causal model, by the fastest path that is exact for it."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainloop.data.example import Tokens
from trainloop.errors import UsageError
from trainloop.models.fast.attention import PACKED_ATTENTION, use_attention
from trainloop.models.fast.balancing import balancing_by_row, is_usual_loss
from trainloop.models.fast.batch import TokenBatch, packed_batch, padded_batch
from trainloop.models.fast.head import HeadOptions, LogitTransform, head_logprobs, pick_logprobs
from trainloop.models.fast.kernels import install_kernels, tile_mlps
from trainloop.models.fast.ulysses import whole_logprobs, whole_pack, with_own_part
from trainloop.models.memory.long_rows import offloading
from trainloop.models.sequence_group import SequenceGroup

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}

# Gets the head, its own forward, hidden states and options.
HeadReplacement = Callable[[nn.Module, Callable[[Tensor], Tensor], Tensor, HeadOptions], tuple[Tensor, ...]]


@dataclass(frozen=True)
class FastPath:
    layout: Literal["packed", "padded", "single"]
    chunked_head: bool
    extras: frozenset[str] = frozenset()  # further techniques, by their names in --without

    def __str__(self) -> str:
        layout = {"packed": "packed rows", "padded": "padded rows", "single": "one row at a time"}[self.layout]
        head = "head in chunks" if self.chunked_head else "the model's own head"
        return ", ".join([layout, head, *sorted(self.extras)])

    def for_rehearsal(self, in_4bit: bool) -> "FastPath":
        """Without what needs real tensors. None of that keeps more than the plain layer does."""
        left_out = {"liger", "fused_softmax", "onednn", "blocked_attention"} | ({"folded_lora"} if in_4bit else set())
        return replace(self, extras=self.extras - left_out)


@dataclass
class Scores:
    logprobs: Tensor  # (labels,) in fp32, sequence by sequence
    total: Tensor  # their sum; a plain cross-entropy is fastest through this
    owners: Tensor  # (labels,) the sequence of each
    label_counts: list[int]  # per sequence
    balancing: Tensor | None  # (sequences,) a mixture of experts' balancing loss, times its coefficient

    def per_sequence(self, values: Tensor) -> Tensor:
        """Sum one value per label into one per sequence."""
        return values.new_zeros(len(self.label_counts)).index_add(0, self.owners, values)


class Scorer:
    """`model` is the transformers model, with any adapter already in place."""

    def __init__(
        self,
        model: Any,
        fast_path: FastPath,
        balancing_weight: float | None = None,
        sharded: bool = False,
        sequence_group: SequenceGroup | None = None,
    ) -> None:
        self.model = model
        self.fast_path = fast_path
        self.sharded = sharded
        self.sequence_group = sequence_group
        self._offloads_above = math.inf
        self.transform = LogitTransform.of(model.config)
        self.temperature = 1.0  # divides the logits wherever labels are scored
        self._own_attention = model.config._attn_implementation
        config = model.config.get_text_config()
        self._balancing_loss = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        if balancing_weight is None:
            balancing_weight = getattr(config, "router_aux_loss_coef", getattr(model, "router_aux_loss_coef", 0.0))
        self.balancing_weight = balancing_weight if self._balancing_loss else 0.0
        self._options: dict[str, Any] = {"use_cache": False}
        if self.balancing_weight:
            self._options["output_router_logits"] = True
        if self.balancing_weight and self._balancing_loss:
            is_usual_loss(self._balancing_loss)  # settled now, and not in the middle of a forward
        self.device_type: str | None = None  # whose chunk size the head takes, if not that of the model's device
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if fast_path.layout == "packed":
            use_attention(self.model, PACKED_ATTENTION)
            self._options["extras"] = fast_path.extras
        if sequence_group:
            self._options["sequence_group"] = sequence_group
        install_kernels(model, fast_path.extras)

    def for_model(self, model: Any) -> "Scorer":
        """One for another model of the same architecture. It takes the same batches."""
        scorer = Scorer(model, self.fast_path, self.balancing_weight, self.sharded, self.sequence_group)
        scorer.temperature = self.temperature
        return scorer

    def make_lean(self, measures: frozenset[str], above: int) -> None:
        """Use these measures for long rows in micro-batches of more than so many tokens."""
        self.fast_path = replace(self.fast_path, extras=self.fast_path.extras | measures)
        above_on_this_rank = above / (self.sequence_group.size if self.sequence_group else 1)
        if "tiled_mlp" in measures:
            tile_mlps(self.model, above_on_this_rank)
        if "offloading" in measures:
            self._offloads_above = above_on_this_rank

    def collate(self, sequences: Sequence[Tokens]) -> list[TokenBatch]:
        if self.fast_path.layout == "single":
            return [padded_batch([sequence]) for sequence in sequences]
        if self.fast_path.layout == "padded":
            return [padded_batch(sequences)]
        # The balancing loss needs every token.
        batch = packed_batch(sequences, "shared_prefixes" in self.fast_path.extras, trim=not self.balancing_weight)
        return [with_own_part(batch, self.sequence_group) if self.sequence_group else batch]

    def __call__(self, batches: list[TokenBatch], *, summed: bool = False) -> Scores:
        """`summed` promises nothing; it is a hint that the loss will be built from `Scores.total`."""
        parts = [self._score(batch, summed) for batch in batches]
        if len(parts) == 1:
            return parts[0]
        balancing = [part.balancing for part in parts if part.balancing is not None]
        return Scores(
            logprobs=torch.cat([part.logprobs for part in parts]),
            total=torch.stack([part.total for part in parts]).sum(),
            owners=torch.cat([part.owners + index for index, part in enumerate(parts)]),
            label_counts=[part.label_counts[0] for part in parts],
            balancing=torch.cat(balancing) if balancing else None,
        )

    def distribution(self, batch: TokenBatch) -> Tensor:
        """Log-probabilities of the whole vocabulary at each label: (labels, vocabulary). They are not chunked."""
        if self.sequence_group:
            raise UsageError("This task needs the whole vocabulary's distribution. Drop --sequence-parallel.")
        logprobs = self.logits_at(batch.inputs, batch.positions).float().log_softmax(-1)
        return logprobs if batch.repeats is None else logprobs[batch.repeats]

    def logits_at(self, inputs: dict[str, Any], positions: Tensor | None = None) -> Tensor:
        """At these places of the flattened batch, or at all: (places, vocabulary)."""
        options = self._options | ({"output_router_logits": False} if self.balancing_weight else {})
        if positions is None or not self.fast_path.chunked_head:
            logits = self.model(**inputs, **options).logits.flatten(0, 1)
            return logits if positions is None else logits[positions]
        # The self-check has shown that the head sees every position, in order.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0].flatten(0, -2)[None, positions]):
            return self.model(**inputs, **options).logits[0]

    def with_head(self, batch: TokenBatch, replacement: HeadReplacement) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """For a loss that needs more than the labels' log-probabilities. Returns its results, and the balancing loss.

        `replacement` gets the head, with a hidden state for each label. Where the head cannot be replaced, it gets the
        logits instead, and an identity for a head.
        """
        places = batch.positions if batch.repeats is None else batch.positions[batch.repeats]
        if self.fast_path.chunked_head:
            with self._replacing_head(places, replacement, summed=True) as results:
                outputs = self._run(batch.inputs)
            return results[0], self._balancing(outputs, batch)
        outputs, identity = self._run(batch.inputs), nn.Identity()
        options = replace(self._head_options(places.device, summed=True), transform=LogitTransform())
        result = replacement(identity, identity, outputs.logits.flatten(0, 1)[places], options)
        return result, self._balancing(outputs, batch)

    @contextmanager
    def own_forward(self) -> Iterator[None]:
        """Inside, the model takes ordinary inputs again, as `generate` needs."""
        current = self.model.config._attn_implementation
        use_attention(self.model, self._own_attention)
        try:
            yield
        finally:
            use_attention(self.model, current)

    def _score(self, batch: TokenBatch, summed: bool) -> Scores:
        can_pack = self.takes_positions and self.model.config._attn_implementation == PACKED_ATTENTION
        if self.fast_path.layout == "packed" and not can_pack:
            raise NotImplementedError("the model cannot be told where one row ends and the next begins")
        own = batch.part or batch
        if self.fast_path.chunked_head:
            scoring = partial(head_logprobs, targets=own.targets)
            with self._replacing_head(own.positions, scoring, summed and batch.repeats is None) as results:
                outputs = self._run(own.inputs)
            ((logprobs, total),) = results
        else:
            outputs = self._run(own.inputs)
            logits = LogitTransform().at(self.temperature)(outputs.logits.flatten(0, 1)[own.positions])
            logprobs = pick_logprobs(logits, own.targets)
            total = logprobs.sum()
        if self.sequence_group:
            logprobs = whole_logprobs(logprobs, batch, self.sequence_group)
            total = self.sequence_group.sum(total)
        if batch.repeats is not None:
            logprobs = logprobs.index_select(0, batch.repeats)
            total = logprobs.sum()
        return Scores(logprobs, total, batch.owners, batch.label_counts, self._balancing(outputs, batch))

    def _run(self, inputs: dict[str, Any]) -> Any:
        shape = inputs["input_ids"].shape
        with offloading(shape) if shape.numel() > self._offloads_above else nullcontext():
            return self.model(**inputs, **self._options)

    def _head_options(self, device: torch.device, summed: bool) -> HeadOptions:
        return HeadOptions(
            self.transform.at(self.temperature),
            logits_per_chunk=LOGITS_PER_CHUNK.get(self.device_type or device.type, 2**26),
            sharded=self.sharded,
            summed=summed,
            onednn="onednn" in self.fast_path.extras,
            fused_softmax="fused_softmax" in self.fast_path.extras,
        )

    @contextmanager
    def _replacing_head(self, places: Tensor, replacement: HeadReplacement, summed: bool) -> Iterator[list[Any]]:
        """Do the chunked work inside the model's own call of its head.

        So whatever the model does before its head still happens, and an engine's hooks gather the weight once.
        """
        head = self.model.get_output_embeddings()
        own_forward, was_patched = head.forward, "forward" in vars(head)
        results: list[tuple[Tensor, ...]] = []

        def forward(hidden: Tensor) -> tuple[Tensor, ...]:
            hidden = hidden.flatten(0, -2).index_select(0, places)
            return replacement(head, own_forward, hidden, self._head_options(hidden.device, summed))

        def keep_result(_head: Any, _inputs: Any, result: tuple[Tensor, ...]) -> Tensor:
            results.append(result)
            return result[0].new_zeros(1, 1, 1)  # stands in for the logits, which nothing reads

        head.forward = forward
        hook = head.register_forward_hook(keep_result)
        try:
            yield results
        finally:
            hook.remove()
            del head.forward
            if was_patched:
                head.forward = own_forward

    def _balancing(self, outputs: Any, batch: TokenBatch) -> Tensor | None:
        if not self.balancing_weight or self._balancing_loss is None:
            return None
        layers = [logits.flatten(0, -2) for logits in outputs.router_logits if isinstance(logits, Tensor)]
        if not layers:
            return batch.positions.new_zeros(len(batch.places), dtype=torch.float32)
        if self.sequence_group:
            layers = [whole_pack(logits, self.sequence_group) for logits in layers]
        chosen = self.model.num_experts_per_tok
        return self.balancing_weight * balancing_by_row(self._balancing_loss, layers, batch.places, chosen)
