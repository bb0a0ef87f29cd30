"""Finds a run's heaviest micro-batch, and lowers a GPU's budget if it takes more memory than was planned.

A run measures that through the task's own loss, and `trainloop check` foresees it by a dry run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from trainloop.config.config import Config
from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.packing import divide_among_ranks
from trainloop.data.schedule import Schedule
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.budget import NEVER, Budget
from trainloop.models.memory.model import SMALLEST_BUDGET, USABLE_MEMORY, busy_budget, device_kind
from trainloop.tasks.base import Task, Update
from trainloop.training.loop import Trainer

UPDATES_SEARCHED = 10_000
UPDATES_READ = 8  # of those that lead by each estimate
MOST_CORRECTIONS = 3
MARGIN = 0.97  # so that a correction which is a little off needs no further one


class HeavyUpdates:
    """It ranks updates by the lengths of their rows, so that only a few need to be read and cut."""

    def __init__(self, train: Examples, schedule: Schedule, replicas: int) -> None:
        self.train, self.replicas = train, replicas
        steps = range(1, min(schedule.total_steps, UPDATES_SEARCHED) + 1)
        updates = [np.array(schedule.rows(step)) for step in steps]
        if schedule.total_steps > UPDATES_SEARCHED:
            updates.append(np.array([train.tokens.argmax()]))
        self.updates = [rows[~train.has_no_gradient[rows]] for rows in updates]
        self.tokens = np.array([train.tokens[rows].sum() / replicas for rows in self.updates])
        self.longest = np.array([train.tokens[rows].max(initial=0) for rows in self.updates])
        self.rows = np.array([len(rows) / replicas for rows in self.updates])

    def shares(self, budget: Budget, config: Config) -> list[list[Example]]:
        """The first rank's rows in the updates with the most tokens, the longest rows and the fullest micro-batches."""
        micro_batches = np.ceil(np.maximum(self.tokens / budget.tokens, self.rows / config.batch.batch_size_per_device))
        estimates = self.tokens, self.longest, self.tokens / np.maximum(micro_batches, 1)
        leaders = {index for each in estimates for index in np.argsort(-each, kind="stable")[:UPDATES_READ]}
        updates = [self.updates[index].tolist() for index in sorted(leaders)]
        shares = [divide_among_ranks(rows, self.train.tokens, self.replicas)[0] for rows in updates if rows]
        return [self.train.fetch(rows) for rows in shares or [[0]]]


@dataclass
class Heaviest:
    examples: list[Example]
    tokens: int  # that it computes
    accumulates: bool  # whether any update has several micro-batches

    @classmethod
    def of(cls, task: Task, shares: Sequence[list[Example]], budget: Budget) -> Self:
        """`shares` are one rank's rows of some updates."""
        computed_tokens = task.trained_model().computed_tokens
        updates = [task.split(examples, budget, task.config.batch.batch_size_per_device) for examples in shares]
        examples = max((micro_batch for update in updates for micro_batch in update), key=computed_tokens)
        return cls(examples, computed_tokens(examples), any(len(update) > 1 for update in updates))


def lowered(budget: Budget, heaviest: Heaviest, share_that_fits: float, config: Config, setup: DeviceSetup) -> Budget:
    """A budget under which the heaviest micro-batch takes only that share of its memory."""
    may_recompute = not config.hardware.no_grad_ckpt
    share_kept = 1 - budget.share_to_recompute(heaviest.tokens) if may_recompute else 1
    tokens_kept = int(MARGIN * max(share_that_fits, 0) * share_kept * (heaviest.tokens + budget.fixed_tokens))
    budget = replace(budget, tokens_kept=tokens_kept)
    if config.batch.token_budget or len(heaviest.examples) == 1:
        return budget
    # Below a busy size, recomputing costs less than smaller micro-batches do.
    fewest = busy_budget(setup) if may_recompute else SMALLEST_BUDGET
    if share_kept < 1:  # recomputing has not been enough, as for a loss that takes much memory
        fewest = max(int(MARGIN * share_that_fits * heaviest.tokens), SMALLEST_BUDGET)
    tokens = max(fewest, tokens_kept - budget.fixed_tokens)
    return replace(budget, tokens=min(budget.tokens, tokens), tokens_with_prefix=min(budget.tokens_with_prefix, tokens))


def can_measure(trainer: Trainer) -> bool:
    """A row that is planned to fill the device says nothing about the others."""
    budget = trainer.batcher.budget
    has_long_rows = min(budget.lean_above, budget.recompute_all_above) < NEVER
    return trainer.task.trains_on_stored_rows and trainer.engine.can_discard_gradients and not has_long_rows


def measure_budget(trainer: Trainer, train: Examples, schedule: Schedule) -> None:
    """All ranks call it together, before the first update. No weight changes."""
    engine, batcher = trainer.engine, trainer.batcher
    updates = HeavyUpdates(train, schedule, engine.world.num_replicas)

    def heaviest() -> Heaviest:
        return Heaviest.of(trainer.task, updates.shares(batcher.budget, trainer.config), batcher.budget)

    def forward_and_backward() -> Heaviest:
        found = heaviest()
        trainer.compute_gradients(Update(0, found.examples, len(found.examples), global_num_targets=1))
        return found

    trainer.task.train()
    with engine.setup.graphs.paused():  # what their pool holds would not count
        # Here a micro-batch may find the gradients in memory.
        if engine.world.size > 1 or engine.setup.compiles or heaviest().accumulates:
            batcher.retry_if_out_of_memory(forward_and_backward)
            engine.reduce_gradients()
        for _ in range(MOST_CORRECTIONS):
            measured, share = batcher.retry_if_out_of_memory(_measure, trainer, forward_and_backward)
            share = min(engine.world.gather({"share": share})["share"])
            if share >= 1:
                break
            batcher.budget = lowered(batcher.budget, measured, share, trainer.config, engine.setup)
    engine.discard_gradients()
    trainer.timer.collect()
    release_memory()


def _measure(trainer: Trainer, forward_and_backward: Callable[[], Heaviest]) -> tuple[Heaviest, float]:
    """The micro-batch that it has run, and the share of its memory that there is room for."""
    engine, setup = trainer.engine, trainer.engine.setup
    torch.accelerator.reset_peak_memory_stats()
    held = torch.accelerator.memory_allocated()
    heaviest = forward_and_backward()
    peak = torch.accelerator.max_memory_allocated()

    device = device_kind(setup)
    trained = [parameter for parameter in trainer.task.parameters() if parameter.requires_grad]
    state = setup.optimizer_bytes * sum(len(engine.span(parameter)) for parameter in trained)  # made at a first step
    room = USABLE_MEMORY * setup.memory - device.runtime_bytes - held - state
    return heaviest, room / (device.fragmentation * max(peak - held, 1))
