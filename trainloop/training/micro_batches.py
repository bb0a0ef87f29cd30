"""Cuts a rank's rows into micro-batches that fit into memory, and cuts smaller when they do not."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch, divide_among_ranks
from trainloop.errors import TrainingError, UsageError, abridge, is_out_of_memory
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.budget import Budget
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.base import Sums, Task, Update
from trainloop.tasks.metrics import SEQUENCE_RATIOS

T = TypeVar("T")

logger = logging.getLogger(__name__)
logger.setLevel(logging.WARNING)  # on every rank, since each runs out of memory by itself


@dataclass
class Totals:
    """A rank's sums over its micro-batches."""

    sums: Sums = field(default_factory=dict)
    flops: float = 0.0

    def add(self, sums: Sums, flops: float = 0.0) -> None:
        """On the device and without waiting for it; in float64 where it has that, for long evaluations."""
        self.flops += flops
        for name, value in sums.items():
            if name != "sequence_losses" and not name.startswith(SEQUENCE_RATIOS):
                precise = value.detach().to(torch.float32 if value.is_mps else torch.float64)
                self.sums[name] = self.sums.get(name, 0) + precise


def retry_with_less_memory(
    work: Callable[[], T], engine: Engine, cut_smaller: Callable[[], None], advice: Callable[[], str]
) -> T:
    """Runs `work` until it fits. CUDA graphs go first, and then `cut_smaller` is called, which raises at its limit.

    `advice` is for a backend on which one rank cannot start again by itself.
    """
    world, graphs = engine.world, engine.setup.graphs
    while True:
        exchanges_before = world.num_exchanges
        try:
            return work()
        except Exception as error:  # go on outside the handler, whose traceback holds the activations
            if not is_out_of_memory(error):
                raise
        if not engine.can_retry or world.num_exchanges != exchanges_before:  # the other ranks have taken part
            backend = "--sequence-parallel" if world.sequence_group else engine.name
            raise TrainingError(f"Out of memory, and {backend} cannot retry. {advice()}")
        release_memory()
        if graphs.hold_memory:
            graphs.give_up("memory has run out")
        else:
            cut_smaller()
        engine.discard_gradients()


class MicroBatcher:
    def __init__(self, task: Task, engine: Engine, budget: Budget, dummy: Example, longest_row: int) -> None:
        """`dummy` is a short row, run at weight 0 whenever this rank has to keep in step with the others."""
        config = task.config
        self.task = task
        self.model = task.trained_model()
        self.engine = engine
        self.world = engine.world
        self.budget = budget
        self.max_rows = config.batch.batch_size_per_device
        self.may_recompute = not config.hardware.no_grad_ckpt
        self.longest_row = longest_row
        self.dummy = dummy
        self.prepared: list[MicroBatch] = []
        self._prepared_for: tuple[list[Example] | None, Budget | None] = None, None
        self._running: list[Example] = []
        if self.world.sequence_group:
            self._check_that_rows_can_be_split()

    def _check_that_rows_can_be_split(self) -> None:
        if not self.model.can_split_rows:
            raise UsageError("--sequence-parallel needs a task that scores its rows as a CausalTask does. Drop it.")
        if any(len(set(by_rank)) > 1 for by_rank in self.world.gather(vars(self.budget)).values()):
            raise UsageError(
                "Under --sequence-parallel all ranks must cut an update alike, but their devices differ in memory. "
                "Set --memory-limit to that of the smallest."
            )

    def local_examples(self, examples: Examples, rows: Sequence[int]) -> list[Example]:
        """This rank's part of `rows`."""
        return examples.fetch(divide_among_ranks(rows, examples.tokens, self.world.num_replicas)[self.world.replica])

    def prepare(self, examples: list[Example]) -> None:
        """Cut and collate an update's ahead of time."""
        self._prepared_for = examples, replace(self.budget)
        self.prepared = self.cut(examples, self.max_rows)
        for micro_batch in self.prepared:
            micro_batch.collated = self.task.collate(micro_batch.examples)

    def split_update(self, update: Update, most_prepared: int | None = None) -> list[MicroBatch]:
        """The prepared ones, if they still hold and the ranks have counted theirs. Otherwise the ranks may talk."""
        prepared_examples, prepared_budget = self._prepared_for
        if update.local_examples is prepared_examples and self.budget == prepared_budget:
            return self._with_dummies(self.prepared, most_prepared)
        return self.split(update.local_examples, self.max_rows)

    def split(self, examples: list[Example], max_rows: int) -> list[MicroBatch]:
        """Every rank gets at least one and, if the engine needs that, as many as the others."""
        return self._with_dummies(self.cut(examples, max_rows))

    def cut(self, examples: list[Example], max_rows: int) -> list[MicroBatch]:
        if not examples:
            return []
        return [MicroBatch(group) for group in self.task.split(examples, self.budget, max_rows)]

    def _with_dummies(self, micro_batches: list[MicroBatch], most_on_any_rank: int | None = None) -> list[MicroBatch]:
        count = max(self.engine.passes_to_run(len(micro_batches), most_on_any_rank), 1)
        return micro_batches + [MicroBatch([self.dummy], is_dummy=True) for _ in range(count - len(micro_batches))]

    def flops(self, micro_batch: MicroBatch) -> float:
        return 0.0 if micro_batch.is_dummy else self.model.flops(micro_batch.examples)

    def prepare_forward(self, micro_batch: MicroBatch) -> Any:
        """Returns the argument of the task's forward, on the device, and has it recompute what memory requires."""
        self._running = micro_batch.examples
        if self.may_recompute and self.task.training:
            self.model.recompute_activations(self.share_to_recompute(micro_batch.examples))
        collated = micro_batch.collated
        if collated is None:
            collated = self.task.collate(micro_batch.examples)
        return self.engine.to_device(collated)

    def share_to_recompute(self, examples: list[Example]) -> float:
        if not self.may_recompute:
            return 0.0
        if self.engine.lockstep:
            return self.budget.share_in_lockstep(self.longest_row)
        return self.budget.share_to_recompute(self.model.computed_tokens(examples))

    def retry_if_out_of_memory(self, work: Callable[..., T], *arguments: Any) -> T:
        """Each attempt has smaller micro-batches. That changes no result."""
        return retry_with_less_memory(partial(work, *arguments), self.engine, self._cut_smaller, self._advice)

    def _advice(self) -> str:
        tokens = self._running_tokens()
        smaller = f"--token-budget {tokens // 2}" if len(self._running) > 1 else "a lower --ctx-len"
        return (
            f"The micro-batch had {tokens} tokens. "
            f"Run again with --resume and {smaller}, with --ds-config zero3_offload, or on more devices."
        )

    def _cut_smaller(self) -> None:
        budget, tokens = self.budget, self._running_tokens()
        nearly_as_many = tokens * 3 // 4  # so that not each slightly shorter row runs out of memory too
        if len(self._running) > 1:
            budget.tokens = max(1, min(tokens, budget.tokens_with_prefix) // 2)
            budget.tokens_with_prefix = budget.tokens
            logger.warning("Out of memory. Going on with micro-batches of at most %d tokens.", budget.tokens)
        elif self.may_recompute and self.task.training and self.share_to_recompute(self._running) < 1:
            budget.tokens_kept = 0
            logger.warning("Out of memory on a single row. Going on with activations recomputed.")
        elif self.may_recompute and budget.lean_above > nearly_as_many and self.model.save_memory_above(nearly_as_many):
            budget.lean_above = nearly_as_many
            logger.warning("Out of memory. Going on with tiles and offloading above %d tokens.", nearly_as_many)
        else:
            advice = "Lower --ctx-len, use --lora or --mx bf16, or shard the model over more devices."
            if not self.may_recompute:
                advice = f"Drop --no-grad-ckpt. Or: {advice}"
            row = abridge(example.source for example in self._running)
            raise TrainingError(f"Out of memory on a single row of {tokens} tokens ({row}). {advice}")

    def _running_tokens(self) -> int:
        return self.model.computed_tokens(self._running) if self._running else 0
