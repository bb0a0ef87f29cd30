"""Turns what the loop has done into the recorder's events."""

import logging
import math
import time
from dataclasses import asdict, dataclass

from trainloop.errors import abridge
from trainloop.monitor.events import Recorder, StepResult
from trainloop.monitor.timers import PhaseTimer
from trainloop.tasks.base import Task, Update
from trainloop.training.batches import BatchSource
from trainloop.training.evaluation import Evaluation

logger = logging.getLogger(__name__)

STEPS_BETWEEN_SAMPLES = 10


@dataclass
class EventLog:
    """`started` is always a reading of `time.perf_counter`."""

    recorder: Recorder
    task: Task
    batches: BatchSource
    timer: PhaseTimer

    def step(self, update: Update, sums: dict[str, float], grad_norm: float, lr: float, started: float) -> None:
        step, flops = update.step, sums.pop("model_flops")
        result = StepResult(
            metrics=self.task.update_metrics(sums, update.global_num_targets) | update.measurements,
            num_targets=update.global_num_targets,
            grad_norm=grad_norm,
            learning_rate=lr,
            tokens=update.global_num_tokens,
            flops=flops,
            phase_seconds=self.timer.collect(),
            seconds=time.perf_counter() - started,
        )
        if not math.isfinite(grad_norm):  # the engine has left the weights alone
            result.skipped_rows = update.row_sources()
            listing = abridge(result.skipped_rows)
            logger.warning("Update %d is skipped: its gradient is not finite. Its rows: %s.", step, listing)
        self.recorder.step(step, self.batches.epoch(step), result)
        if update.samples and (step % STEPS_BETWEEN_SAMPLES == 0 or step == self.batches.total_steps):
            self.recorder.training_samples(step, update.samples)

    def epoch(self, step: int) -> None:
        self.recorder.epoch(step, self.batches.epoch(step))

    def evaluation(self, step: int, result: Evaluation, started: float) -> None:
        self.recorder.evaluation(step, self.batches.epoch(step), result.metrics, time.perf_counter() - started)
        self.recorder.samples(step, result.worst_rows, result.generations, list(map(asdict, result.tables)))

    def save(self, step: int, started: float) -> None:
        self.recorder.save(step, time.perf_counter() - started)
