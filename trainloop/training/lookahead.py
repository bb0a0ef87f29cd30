"""Prepares the next update on the host, while the device still works on this one."""

from dataclasses import replace
from functools import partial

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch
from trainloop.data.schedule import Schedule
from trainloop.models.memory.budget import Budget
from trainloop.tasks.base import Update
from trainloop.training.micro_batches import MicroBatcher


class Lookahead:
    def __init__(self, examples: Examples, schedule: Schedule, batcher: MicroBatcher) -> None:
        self.examples = examples
        self.schedule = schedule
        self.batcher = batcher
        self.micro_batches: list[MicroBatch] = []  # of the prepared update
        self._update: Update | None = None
        self._budget: Budget | None = None  # the one that they were cut to

    def prepare(self, step: int) -> None:
        """If the task allows it. It talks to no other rank."""
        task = self.batcher.task
        if step > self.schedule.total_steps or not task.trains_on_stored_rows:
            return
        self._update = self._fetch(step)
        self._budget = replace(self.batcher.budget)
        self.micro_batches = self.batcher.cut(self._update.local_examples, self.batcher.max_rows)
        for micro_batch in self.micro_batches:
            micro_batch.collated = task.collate(micro_batch.examples)

    def update(self, step: int) -> Update:
        if self._update is not None and self._update.step == step:
            return self._update
        return self._fetch(step)

    def micro_batches_of(self, update: Update, most_on_any_rank: int) -> list[MicroBatch]:
        """The prepared ones if they still hold. Otherwise the update is cut now, for which the ranks may talk."""
        if update is self._update and self._budget == self.batcher.budget:
            return self.batcher.filled_up(self.micro_batches, most_on_any_rank, update.filler)
        return self.batcher.split_update(update)

    def _fetch(self, step: int) -> Update:
        rows = self.schedule.rows(step)
        rows_to_run = [row for row in rows if not self.examples.has_no_gradient[row]]
        return Update(
            step=step,
            local_examples=self.batcher.local_examples(self.examples, rows_to_run),
            global_num_rows=len(rows),
            global_num_targets=int(self.examples.units[rows].sum()),
            filler=self.batcher.filler,
            global_rows=rows,
            upcoming_examples=partial(self._examples_of, step + 1),
        )

    def _examples_of(self, step: int) -> list[Example]:
        rows = self.schedule.rows(step) if step <= self.schedule.total_steps else []
        return self.batcher.local_examples(self.examples, rows)
