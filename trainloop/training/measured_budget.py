"""Lowers a GPU's budget if its heaviest micro-batch, through the task's own loss, takes more than was planned."""

from collections.abc import Callable

import torch

from trainloop.data.dataset import Examples
from trainloop.data.schedule import Schedule
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.budget import NEVER
from trainloop.models.memory.model import USABLE_MEMORY, device_kind
from trainloop.tasks.base import Update
from trainloop.training.heaviest import MOST_CORRECTIONS, Heaviest, HeavyUpdates, lowered
from trainloop.training.loop import Trainer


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
