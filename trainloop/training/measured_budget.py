"""Corrects a GPU's budget by the memory that the largest real micro-batch takes, through the task's own loss."""

from collections.abc import Callable
from dataclasses import replace

import torch

from trainloop.data.example import Example
from trainloop.models.memory.budget import NEVER
from trainloop.models.memory.model import SMALLEST_BUDGET, USABLE_MEMORY, WITH_A_PREFIX, busy_budget, device_kind
from trainloop.tasks.base import Update
from trainloop.training.loop import Trainer

MOST_CORRECTIONS = 3
TOO_MANY = -1  # in place of a count: the micro-batch does not fit even with every layer recomputed
MARGIN = 0.97  # so that a correction which is a little off needs no further one


def can_measure(trainer: Trainer) -> bool:
    """The measures for long rows were installed for the budget as it is."""
    is_lean = trainer.batcher.budget.lean_above < NEVER
    return trainer.task.trains_on_stored_rows and trainer.engine.can_discard_gradients and not is_lean


def measure_budget(trainer: Trainer) -> None:
    """All ranks call it together, before the first update. No weight changes."""
    engine = trainer.engine
    trainer.task.train()
    with engine.setup.graphs.paused():  # what their pool holds would not count
        _forward_and_backward(trainer)  # from here on the gradients exist, as they do in a later micro-batch
        engine.reduce_gradients()
        for corrections in range(MOST_CORRECTIONS):
            tokens_that_fit, fits = _measure(trainer)
            if corrections > 0 and not engine.world.any(not fits):
                break
            _correct(trainer, engine.world.min(tokens_that_fit))
    engine.discard_gradients()
    trainer.timer.collect()


def held_and_peak_bytes(work: Callable[[], None]) -> tuple[int, int]:
    """What tensors take on the device before `work`, and at most during it."""
    torch.accelerator.reset_peak_memory_stats()
    held = torch.accelerator.memory_allocated()
    work()
    return held, torch.accelerator.max_memory_allocated()


def _measure(trainer: Trainer) -> tuple[int, bool]:
    """For how many tokens the activations of all layers fit, and whether the budget as it is does."""
    engine, batcher, setup = trainer.engine, trainer.batcher, trainer.engine.setup
    held, peak = held_and_peak_bytes(lambda: _forward_and_backward(trainer))

    device = device_kind(setup)
    trained = [parameter for parameter in trainer.task.parameters() if parameter.requires_grad]
    state = setup.optimizer_bytes * sum(len(engine.span(parameter)) for parameter in trained)  # made at a first step
    room = USABLE_MEMORY * setup.memory - device.runtime_bytes - held - state
    activations = device.fragmentation * max(peak - held, 1)

    examples = _largest_micro_batch(trainer)
    tokens = batcher.model.computed_tokens(examples) + batcher.budget.fixed_tokens
    tokens_kept = (1 - batcher.share_to_recompute(examples)) * tokens
    if tokens_kept == 0 and activations > room:
        return TOO_MANY, False
    return int(min(MARGIN * tokens_kept * max(room, 0) / activations, NEVER)), activations <= room


def _correct(trainer: Trainer, tokens_that_fit: int) -> None:
    batcher, setup = trainer.batcher, trainer.engine.setup
    budget = replace(batcher.budget, tokens_kept=max(tokens_that_fit, 0))
    if trainer.config.batch.token_budget is None:
        # Below a busy size, recomputing costs less than smaller micro-batches do.
        fewest = min(budget.tokens, busy_budget(setup) if batcher.may_recompute else SMALLEST_BUDGET)
        if tokens_that_fit == TOO_MANY:
            fewest = max(fewest // 2, min(fewest, SMALLEST_BUDGET))
        without_recomputing = tokens_that_fit - budget.fixed_tokens
        tokens = max(fewest, min(without_recomputing, device_kind(setup).largest_budget))
        most_with_prefix = WITH_A_PREFIX * tokens if budget.tokens_with_prefix > budget.tokens else tokens
        budget.tokens, budget.tokens_with_prefix = tokens, max(tokens, min(without_recomputing, most_with_prefix))
    batcher.budget = budget


def _forward_and_backward(trainer: Trainer) -> None:
    def run() -> None:
        examples = _largest_micro_batch(trainer)
        trainer.compute_gradients(Update(0, examples, len(examples), global_num_targets=1))

    trainer.batcher.retry_if_out_of_memory(run)


def _largest_micro_batch(trainer: Trainer) -> list[Example]:
    """As many of the longest rows as one may hold."""
    batcher = trainer.batcher
    most_rows = min(batcher.max_rows, trainer.config.batch.global_batch_size)
    longest, *others = trainer.batches.longest_examples(most_rows)
    examples = [longest]
    for example in others:
        if batcher.model.computed_tokens([*examples, example]) <= batcher.budget.tokens_with_prefix:
            examples.append(example)
    # The task may still cut them, as it does where they share too little for the larger budget.
    return max((each.examples for each in batcher.cut(examples, most_rows)), key=batcher.model.computed_tokens)
