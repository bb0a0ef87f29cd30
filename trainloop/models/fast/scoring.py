"""Gives the log-probability of each label under a causal model, by the fastest path that is exact for it."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.errors import UsageError
from trainloop.models.fast.attention import PACKED_ATTENTION, use_attention
from trainloop.models.fast.batch import (
    TokenBatch,
    is_padded_to_size,
    packed_batch,
    padded_batch,
    padded_to_size,
    to_device,
)
from trainloop.models.fast.compiling import Compiler
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.head import HeadOptions, HeadReplacement, LogitTransform, head_logprobs, pick_logprobs
from trainloop.models.fast.kernels import hooks_of, tile_mlps
from trainloop.models.fast.path import COMPILED, FastPath
from trainloop.models.memory.long_rows import offloading
from trainloop.models.miniature import text_layers
from trainloop.models.sequence_group import SequenceGroup, whole_logprobs, whole_pack, with_own_part

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}

T = TypeVar("T")

LossFunction = Callable[[tuple[Tensor, ...], int, int], Tensor]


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
    """Making one installs the fast path in `model`, the transformers model with any adapter in place."""

    def __init__(
        self,
        model: Any,
        fast_path: FastPath,
        balancing_weight: float | None = None,
        sharded: bool = False,
        sequence_group: SequenceGroup | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        self.model = model
        self.fast_path = fast_path
        self.graphs = graphs
        self.compiler = Compiler()
        self.sharded = sharded
        self.sequence_group = sequence_group
        self.transform = LogitTransform.of(model.config)
        self.temperature = 1.0  # divides the logits wherever labels are scored
        self.device_type: str | None = None  # whose chunk size the head takes, if not that of the model's device
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._offloads_above = math.inf
        self._own_attention = model.config._attn_implementation
        self._balancing_loss = _own_balancing_loss(model)
        self.balancing_weight = balancing_weight_of(model, balancing_weight)
        self.balancing_terms: dict[Tensor, Tensor] | None = None  # by batch, during `with_balancing_loss`

        self._options: dict[str, Any] = {"use_cache": False}  # for each forward
        if self.balancing_weight:
            self._options["output_router_logits"] = True
            _is_usual_loss(self._balancing_loss)  # cached now, and not in the middle of a forward
        if sequence_group:
            self._options["sequence_group"] = sequence_group
        if fast_path.layout == "packed":
            use_attention(model, PACKED_ATTENTION)
            self._options["extras"] = fast_path.extras
        fast_path.install(model)

        self._backbone = _without_head(model)
        self._blocks = text_layers(model) if "compile" in fast_path.extras else []
        self._hooks_in_blocks = hooks_of(inner for block in self._blocks for inner in list(block.modules())[1:])
        self._all_hooks = hooks_of(self._backbone.modules())

    def for_model(self, model: Any) -> "Scorer":
        """One for another model of the same architecture. It takes the same batches."""
        scorer = Scorer(model, self.fast_path, self.balancing_weight, self.sharded, self.sequence_group)
        scorer.temperature = self.temperature
        return scorer

    def save_memory_with(self, techniques: frozenset[str], above: int) -> None:
        """Use these techniques for long rows in micro-batches of more than so many tokens. They do not compile."""
        self.fast_path = self.fast_path.adding(*techniques).without(*COMPILED)
        above_on_this_rank = above / (self.sequence_group.size if self.sequence_group else 1)
        if "tiled_mlp" in techniques:
            tile_mlps(self.model, above_on_this_rank)
        if "offloading" in techniques:
            self._offloads_above = above_on_this_rank

    # Laying rows out

    def pack(self, sequences: Sequence[Tokens], trim: bool = False) -> TokenBatch:
        shares_prefixes = "shared_prefixes" in self.fast_path.extras
        batch = packed_batch(sequences, shares_prefixes, trim)
        if "compile" in self.fast_path.extras and self.model.training:
            return replace(batch, inputs=padded_to_size(batch.inputs, shares_prefixes))
        return batch

    def collate(self, sequences: Sequence[Tokens]) -> list[TokenBatch]:
        if self.fast_path.layout == "single":
            return [padded_batch([sequence]) for sequence in sequences]
        if self.fast_path.layout == "padded":
            return [padded_batch(sequences)]
        batch = self.pack(sequences, trim=not self.balancing_weight)  # the balancing loss needs every token
        return [with_own_part(batch, self.sequence_group) if self.sequence_group else batch]

    def collate_examples(self, examples: Sequence[Example]) -> list[TokenBatch]:
        """Each example's balancing loss is to count as much as its own loss does."""
        batches = self.collate(sequences_of(examples))
        if self.balancing_weight:
            weights = torch.tensor([weight for example in examples for weight in _units_by_sequence(example)])
            for batch, of_batch in zip(batches, weights.split([len(each.places) for each in batches]), strict=True):
                batch.balancing_weights = of_batch
        return batches

    # Scoring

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

    def with_balancing_loss(self, forward: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, Tensor | None]:
        """What `forward` returns, and the balancing loss of the batches of `collate_examples` that it scores.

        Each batch counts once, however often it is scored. The loss is None if there is none.
        """
        terms: dict[Tensor, Tensor] = {}
        self.balancing_terms = terms
        try:
            result = forward(*args, **kwargs)
        finally:
            self.balancing_terms = None
        return result, torch.stack(list(terms.values())).sum() if terms else None

    def distribution(self, batch: TokenBatch) -> Tensor:
        """Log-probabilities of the whole vocabulary at each label: (labels, vocabulary). They are not chunked."""
        if self.sequence_group:
            raise UsageError("This task needs the whole vocabulary's distribution. Drop --sequence-parallel.")
        logprobs = self.logits_at(batch.inputs, batch.positions).float().log_softmax(-1)
        return logprobs if batch.repeats is None else logprobs[batch.repeats]

    def logits_at(self, inputs: dict[str, Any], positions: Tensor | None = None) -> Tensor:
        """At these places of the flattened batch, or at all: (places, vocabulary)."""
        states = self._states(self._run(inputs))
        if positions is not None:
            states = states[positions]
        if not self.fast_path.chunked_head:
            return states
        return self.transform(self.model.get_output_embeddings()(states))

    def with_head(self, batch: TokenBatch, replacement: HeadReplacement) -> tuple[Tensor, ...]:
        """For a loss that needs more than the labels' log-probabilities. Returns what `replacement` does.

        `replacement` gets the head, with a hidden state for each label. Where the head cannot be replaced, it gets the
        logits instead, and an identity for a head.
        """
        places = batch.positions if batch.repeats is None else batch.positions[batch.repeats]
        outputs = self._run(batch.inputs)
        states, options = self._states(outputs).index_select(0, places), self._head_options(places.device, summed=True)
        if self.fast_path.chunked_head:
            result = self.model.get_output_embeddings()(states, replacement, options)
        else:
            result = replacement(nn.Identity(), nn.Identity(), states, replace(options, transform=LogitTransform()))
        self._balancing(outputs, batch)
        return result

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
        outputs = self._run(own.inputs)
        states = self._states(outputs).index_select(0, own.positions)
        if self.fast_path.chunked_head:
            head = self.model.get_output_embeddings()
            options = self._head_options(states.device, summed and batch.repeats is None)
            logprobs, total = head(states, partial(head_logprobs, targets=own.targets), options)
        else:
            logprobs = pick_logprobs(LogitTransform().at(self.temperature)(states), own.targets)
            total = logprobs.sum()
        if self.sequence_group:
            logprobs = whole_logprobs(logprobs, batch, self.sequence_group)
            total = self.sequence_group.sum(total)
        if batch.repeats is not None:
            logprobs = logprobs.index_select(0, batch.repeats)
            total = logprobs.sum()
        return Scores(logprobs, total, batch.owners, batch.label_counts, self._balancing(outputs, batch))

    def _run(self, inputs: dict[str, Any]) -> Any:
        """The backbone alone or, where the head is the model's own, the model's whole forward."""
        shape = inputs["input_ids"].shape
        with offloading(shape) if shape.numel() > self._offloads_above else nullcontext():
            if self.fast_path.chunked_head:
                return self.backbone(inputs)
            return self.model(**inputs, **self._options)

    def _states(self, outputs: Any) -> Tensor:
        """For each place of the flattened batch: its hidden state or, where the head is the model's own, its logits."""
        states = outputs.last_hidden_state if self.fast_path.chunked_head else outputs.logits
        return states.flatten(0, 1)

    def _head_options(self, device: torch.device, summed: bool) -> HeadOptions:
        return HeadOptions(
            self.transform.at(self.temperature),
            logits_per_chunk=LOGITS_PER_CHUNK.get(self.device_type or device.type, 2**26),
            sharded=self.sharded,
            summed=summed,
            onednn="onednn" in self.fast_path.extras,
            fused_softmax="fused_softmax" in self.fast_path.extras,
        )

    def _balancing(self, outputs: Any, batch: TokenBatch) -> Tensor | None:
        if not self.balancing_weight:
            return None
        layers = [logits.flatten(0, -2) for logits in outputs.router_logits if isinstance(logits, Tensor)]
        if self.sequence_group:
            layers = [whole_pack(logits, self.sequence_group) for logits in layers]
        if layers:
            chosen = self.model.num_experts_per_tok
            losses = self.balancing_weight * _balancing_by_row(self._balancing_loss, layers, batch.places, chosen)
        else:
            losses = batch.positions.new_zeros(len(batch.places), dtype=torch.float32)
        terms, weights = self.balancing_terms, batch.balancing_weights
        if terms is not None and weights is not None and (losses.requires_grad or weights not in terms):
            terms[weights] = (losses * weights).sum()
        return losses

    # Running the backbone

    @property
    def compiles_decoding(self) -> bool:
        """Compiled code would pass over a hook that was added later, and a graph over any."""
        return "compiled_decoding" in self.fast_path.extras and not any(self._hooks_in_blocks)

    def usable_graphs(self) -> Graphs | None:
        """Without those that hold a weight's old address."""
        graphs = self.graphs
        if graphs is None or graphs.is_off or "cuda_graph" not in self.fast_path.extras or any(self._all_hooks):
            return None
        graphs.follow_weights(self._backbone)
        return graphs

    def backbone(self, inputs: dict[str, Any]) -> Any:
        """The model up to its head: as it is, compiled, or as a replay. Its outputs have `last_hidden_state`."""
        if not (is_padded_to_size(inputs) and torch.is_grad_enabled()) or any(self._hooks_in_blocks):
            return self._backbone(**inputs, **self._options)
        if self._recomputes():
            if self.graphs and not self.graphs.passes:
                self.graphs.clear()  # the activations need the room of the sampler's cache
        elif graphs := self.usable_graphs():
            hidden: Any = graphs.replay(self._compiled_forward, inputs)
            if hidden is not None:
                return BaseModelOutput(last_hidden_state=hidden)
        outputs = self._backbone(**inputs, **self._options, compiler=self.compiler)
        if self.compiler.has_failed:
            self.fast_path = self.fast_path.without(*COMPILED)
        return outputs

    def _compiled_forward(self, parameters: dict[str, Tensor], inputs: dict[str, Any]) -> Tensor:
        keywords = inputs | self._options | {"compiler": self.compiler}
        return torch.func.functional_call(self._backbone, parameters, kwargs=keywords).last_hidden_state

    def _recomputes(self) -> bool:
        """Then memory is short, and the device has enough to do."""
        return any(getattr(block, "gradient_checkpointing", False) for block in self._blocks)


def _without_head(model: Any) -> nn.Module:
    if model.base_model is not model:
        return model.base_model
    # Some families name their backbone wrongly.
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)


# A mixture of experts' balancing loss is taken for each row. Over a whole batch it would depend on how rows are split.


def _units_by_sequence(example: Example) -> list[float]:
    labels = [float(sequence.labels) for sequence in example.sequences]
    return labels if example.units == sum(labels) else [example.units / len(labels)] * len(labels)


def balancing_weight_of(model: Any, requested: float | None) -> float:
    """The coefficient of a mixture of experts' balancing loss; 0 for a model that has no such loss."""
    if _own_balancing_loss(model) is None:
        return 0.0
    if requested is not None:
        return requested
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", getattr(model, "router_aux_loss_coef", 0.0))


def _own_balancing_loss(model: Any) -> Any:
    return getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)


def _balancing_by_row(own_loss: LossFunction, layers: list[Tensor], places: list[np.ndarray], chosen: int) -> Tensor:
    """`layers` has each layer's router logits, (tokens, experts), and `places` each row's tokens."""
    if _is_usual_loss(own_loss):
        return _usual_loss(layers, places, chosen)
    experts, device = layers[0].shape[-1], layers[0].device
    rows = [to_device(place, device) for place in places]
    return torch.stack([own_loss(tuple(logits[row] for logits in layers), experts, chosen) for row in rows]).float()


@cache
def _is_usual_loss(own_loss: LossFunction) -> bool:
    layers = list(torch.randn(3, 10, 5, generator=torch.Generator().manual_seed(0)))
    return torch.allclose(own_loss(tuple(layers), 5, 2), _usual_loss(layers, [np.arange(10)], 2))


def _usual_loss(layers: list[Tensor], places: list[np.ndarray], chosen: int) -> Tensor:
    """The Switch Transformer's, for all rows at once: experts x the sum of (share of tokens x mean probability)."""
    (tokens, experts), device = layers[0].shape, layers[0].device
    choices = torch.zeros(tokens, experts, device=device)
    probabilities = torch.zeros(tokens, experts, device=device)
    for logits in layers:
        routing = logits.softmax(-1)
        best = routing.topk(chosen, dim=-1).indices
        choices.scatter_add_(1, best, choices.new_ones(best.shape))
        probabilities = probabilities + routing

    lengths = np.array([len(place) for place in places])
    members = to_device(np.concatenate(places), device)
    owners = to_device(np.repeat(np.arange(len(places)), lengths), device)
    counts = to_device((len(layers) * lengths[:, None]).astype(np.float32), device)

    def mean_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(places), experts).index_add(0, owners, values.index_select(0, members)) / counts

    return experts * (mean_by_row(choices) * mean_by_row(probabilities)).sum(-1)
