"""Runs a task's model without gradients, under any engine. Evaluation uses it, and so may a task's hooks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch
from trainloop.errors import is_out_of_memory
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World
from trainloop.tasks.base import Sums, Task, Update
from trainloop.training.micro_batches import MicroBatcher
from trainloop.training.stopping import Interrupted, Stopping

BatchFunction = Callable[[list[list[int]]], Sequence[Any]]


@dataclass
class Inference:
    """All ranks must call its methods together. It leaves the task in training or evaluation mode, as it finds it."""

    task: Task
    engine: Engine
    batcher: MicroBatcher
    timer: PhaseTimer
    stopping: Stopping | None = None

    @property
    def world(self) -> World:
        return self.engine.world

    def micro_batches(self, update: Update) -> list[MicroBatch]:
        """The same ones that the loop will make of this update."""
        return self.batcher.split_update(update)

    @torch.no_grad()
    def forward(self, micro_batch: MicroBatch) -> Sums:
        """What the task's `collate` and `forward` make of it; zeros for a filler."""
        with self.timer("data_time"):
            batch = self.batcher.prepare_forward(micro_batch)
        with self.timer("fwd_time"):
            sums = self.engine.forward(batch)
        if micro_batch.is_filler:
            return {name: 0 * value for name, value in sums.items()}
        return sums

    def outputs_by_row(self, examples: Examples, count: int, name: str) -> list[tuple[Example, np.ndarray]]:
        """For each of the first `count` rows, its line of the tensor that the task's forward returns under `name`."""
        max_rows = self.task.config.batch.eval_batch_size_per_device
        rows_per_round = max_rows * self.world.num_replicas
        outputs: list[tuple[Example, np.ndarray]] = []
        for start in range(0, count, rows_per_round):
            self.raise_if_interrupted()
            local_examples = self.batcher.local_examples(examples, range(start, min(start + rows_per_round, count)))
            for attempt in self.batcher.attempts():
                with attempt:
                    local_outputs = self._outputs(local_examples, max_rows, name)
            outputs += self.world.gather_from_replicas(local_outputs)
        return sorted(outputs, key=lambda output: output[0].row)

    def _outputs(self, examples: list[Example], max_rows: int, name: str) -> list[tuple[Example, np.ndarray]]:
        outputs: list[tuple[Example, np.ndarray]] = []
        for micro_batch in self.batcher.split(examples, max_rows, self.batcher.filler):
            values = self.forward(micro_batch)[name].cpu().numpy()
            if not micro_batch.is_filler:
                outputs += zip(micro_batch.examples, values, strict=True)
        return outputs

    @torch.no_grad()
    def map_over_ranks(self, function: BatchFunction, sequences: list[list[int]]) -> list[Any]:
        """Apply `function` to batches of the sequences, shared out over the ranks. Every rank gets all results.

        `function` may call the task's submodules directly, and returns one result for each sequence in its batch.
        """
        longest_first = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        world = self.world
        per_replica = max(1, math.ceil(len(sequences) / world.num_replicas))
        batch_size = min(self.task.config.batch.eval_batch_size_per_device, per_replica)
        results: dict[int, Any] = {}
        for start in range(0, len(sequences), batch_size * world.num_replicas):
            self.raise_if_interrupted()
            local_start = start + batch_size * world.replica
            local_indices = longest_first[local_start : local_start + batch_size]
            # A rank with none left runs the shortest again, to keep in step.
            batch = [sequences[index] for index in local_indices or longest_first[-1:]]
            local_results = self.apply(function, batch)
            results |= world.gather_from_replicas(list(zip(local_indices, local_results, strict=False)))
        return [results[index] for index in range(len(sequences))]

    def raise_if_interrupted(self) -> None:
        if self.stopping and self.world.any(self.stopping.wants_to_leave()):
            raise Interrupted

    @torch.no_grad()
    def apply(self, function: Callable[[list[Any]], Sequence[Any]], batch: list[Any]) -> list[Any]:
        """On this rank's own batch; in halves, if memory runs out."""
        graphs = self.engine.setup.graphs
        try:
            with self.engine.outside_forward():
                return list(function(batch))
        except Exception as error:
            can_use_less = graphs.passes or len(batch) > 1
            runs_with_others = self.engine.lockstep or self.world.sequence_group
            if not is_out_of_memory(error) or runs_with_others or not can_use_less:
                raise
        if graphs.passes:
            graphs.give_up("memory has run out")
            return self.apply(function, batch)
        release_memory()  # outside the handler, whose traceback holds on to the activations
        middle = len(batch) // 2
        return self.apply(function, batch[:middle]) + self.apply(function, batch[middle:])
