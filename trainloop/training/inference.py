"""Runs a task's model without gradients, under any engine. Evaluation uses it, and so may a task's hooks."""

import math
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch
from trainloop.errors import Interrupted, TrainingError
from trainloop.models.device_setup import full_shape
from trainloop.models.memory.budget import Budget
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World
from trainloop.tasks.base import BatchFunction, Sums, Task, Update
from trainloop.training.micro_batches import MicroBatcher, retry_with_less_memory
from trainloop.training.stopping import Stopping

MEMORY_FOR_WHOLE_WEIGHTS = 0.25  # of a rank's; no activations are held meanwhile


@dataclass
class EngineInference:
    """tasks/base.py says what each method does. It leaves the task in the mode in which it finds it."""

    task: Task
    engine: Engine
    batcher: MicroBatcher
    timer: PhaseTimer
    stopping: Stopping | None = None

    @property
    def world(self) -> World:
        return self.engine.world

    @property
    def budget(self) -> Budget:
        return self.batcher.budget

    @property
    def total_steps(self) -> int:
        return self.engine.total_steps

    def micro_batches(self, update: Update) -> list[MicroBatch]:
        return self.batcher.split_update(update)

    @torch.no_grad()
    def forward(self, micro_batch: MicroBatch) -> Sums:
        with self.timer("data_time"):
            batch = self.batcher.prepare_forward(micro_batch)
        with self.timer("fwd_time"):
            return micro_batch.weighted(self.engine.forward(batch))

    def outputs_by_row(self, examples: Examples, count: int, name: str) -> list[tuple[Example, np.ndarray]]:
        max_rows = self.task.config.batch.eval_batch_size_per_device
        rows_per_round = max_rows * self.world.num_replicas
        outputs: list[tuple[Example, np.ndarray]] = []
        for start in range(0, count, rows_per_round):
            self.raise_if_interrupted()
            local_examples = self.batcher.local_examples(examples, range(start, min(start + rows_per_round, count)))
            local_outputs = self.batcher.retry_if_out_of_memory(self._outputs, local_examples, max_rows, name)
            outputs += self.world.gather_from_replicas(local_outputs)
        return sorted(outputs, key=lambda output: output[0].row)

    def _outputs(self, examples: list[Example], max_rows: int, name: str) -> list[tuple[Example, np.ndarray]]:
        outputs: list[tuple[Example, np.ndarray]] = []
        for micro_batch in self.batcher.split(examples, max_rows):
            values = self.forward(micro_batch)[name].cpu().numpy()
            if not micro_batch.is_dummy:
                outputs += zip(micro_batch.examples, values, strict=True)
        return outputs

    @torch.no_grad()
    def map_over_ranks(self, function: BatchFunction, sequences: Sequence[Sized]) -> list[Any]:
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

    @contextmanager
    def whole_weights(self, model: nn.Module) -> Iterator[bool]:
        setup = self.engine.setup
        if not setup.sharded:
            yield True
            return
        size = setup.compute_dtype.itemsize * sum(full_shape(weight).numel() for weight in model.parameters())
        if self.world.any(size > MEMORY_FOR_WHOLE_WEIGHTS * setup.memory):
            yield False
            return
        with self.engine.whole_weights(model):
            yield True

    def map_on_this_rank(self, function: BatchFunction, batches: list[list[Any]], dummy: Any) -> list[Any]:
        count = len(batches)
        if self.engine.setup.sharded:  # outside a forward, only gathering weights needs the other ranks
            count = self.engine.passes_to_run(count)
        results = [result for batch in batches for result in self.apply(function, batch)]
        for _ in range(count - len(batches)):
            self.apply(function, [dummy])
        return results

    def raise_if_interrupted(self) -> None:
        if self.stopping and self.world.any(self.stopping.wants_to_leave()):
            raise Interrupted

    @torch.no_grad()
    def apply(self, function: BatchFunction, batch: list[Any]) -> list[Any]:
        """On this rank's own batch; in halves, if memory runs out."""
        parts, results = [batch], []

        def run_first_part() -> list[Any]:
            with self.engine.outside_forward():
                return list(function(parts[0]))

        def halve_first_part() -> None:
            middle = len(parts[0]) // 2
            if middle == 0:
                raise TrainingError("Out of memory on a single row. Lower --ctx-len, or the length of the answers.")
            parts[:1] = parts[0][:middle], parts[0][middle:]

        def advice() -> str:
            return "Run again with --resume and a lower --token-budget or --eval-batch-size-per-device."

        while parts:
            results += retry_with_less_memory(run_first_part, self.engine, halve_first_part, advice)
            del parts[0]
        return results
