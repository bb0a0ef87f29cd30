"""Turns what the loop has done into events, and writes those to the output folder, the log and the trackers."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from trainloop.checkpoint.atomic import explaining_write_errors, write_file
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import TrainState
from trainloop.config.config import Config
from trainloop.errors import abridge, describe
from trainloop.monitor.events import Event, MetricsFile, Recorder, StepResult
from trainloop.monitor.progress import Progress
from trainloop.monitor.report import read_run, render_run
from trainloop.monitor.rollouts import Rollout, best_and_worst
from trainloop.monitor.timers import PhaseTimer, Profiler
from trainloop.monitor.trackers import Trackers
from trainloop.tasks.base import Task, Update
from trainloop.training.batches import BatchSource
from trainloop.training.evaluation import Evaluation

logger = logging.getLogger(__name__)

STEPS_BETWEEN_SAMPLES = 10

REPORT_SHARE = 0.02  # of the run's time, at most
SECONDS_BETWEEN_REPORTS = 15  # at least, but for one after an evaluation


@dataclass
class EventLog:
    """`started` is always a reading of `time.perf_counter`."""

    recorder: Recorder
    task: Task
    batches: BatchSource
    timer: PhaseTimer
    write_rollouts: Callable[[int, list[Rollout]], None] | None = None  # on rank 0, if they are kept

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
        if self.write_rollouts:
            self.write_rollouts(step, update.rollouts)
        self.recorder.step(step, self.batches.epoch(step), result)
        if update.rollouts and (step % STEPS_BETWEEN_SAMPLES == 0 or step == self.batches.total_steps):
            self.recorder.training_samples(step, best_and_worst(update.rollouts))

    def epoch(self, step: int) -> None:
        self.recorder.epoch(step, self.batches.epoch(step))

    def evaluation(self, step: int, result: Evaluation, started: float) -> None:
        self.recorder.evaluation(step, self.batches.epoch(step), result.metrics, time.perf_counter() - started)
        self.recorder.samples(step, result.worst_rows, result.generations, list(map(asdict, result.tables)))

    def save(self, step: int, started: float) -> None:
        self.recorder.save(step, time.perf_counter() - started)


class Outputs:
    def __init__(self, config: Config, folder: OutputFolder, state: TrainState, total_steps: int) -> None:
        first_step = state.step
        self.folder = folder
        self.metrics = MetricsFile(folder.metrics)
        self._next_report = self._last_report = 0.0
        earlier_files = folder.tensorboard_files()
        self.trackers = Trackers(config, folder.path, first_step, state.tracker_runs)
        if new_files := folder.tensorboard_files() - earlier_files:  # it chooses their names itself
            folder.claim(dict.fromkeys(new_files))
        self.progress = Progress(first_step, total_steps)
        self.displays: list[Any] = [self.progress]
        self.profiler = None
        if config.run.profile:
            self.profiler = Profiler(folder.path / "profile.json", first_step, total_steps)
            self.displays.append(self.profiler)
        self._write_report()

    def __call__(self, event: Event) -> None:
        with explaining_write_errors(self.folder.metrics):
            self.metrics(event)
        self.trackers(event)
        with explaining_write_errors(self.folder.path):
            for display in self.displays:
                display(event)
        ends_evaluation = event["event"] == "samples"
        is_stale = event["event"] == "step" and time.monotonic() > self._last_report + SECONDS_BETWEEN_REPORTS
        if (ends_evaluation or is_stale) and time.monotonic() > self._next_report:
            self._write_report()

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        self._close_displays()
        if self.profiler:
            summary = summary | {"costliest_operators": self.profiler.operators}
        if warning := replace(read_run(self.folder.path), summary=summary).warning():
            logger.warning("%s", warning)
            summary = summary | {"warning": warning}
        self.folder.write_summary(summary)
        self._write_report()
        self.trackers.close(summary["status"])
        return summary

    def close(self) -> None:
        """For a run that could not even `finish`."""
        self._close_displays()
        self.trackers.close("failed")

    def _close_displays(self) -> None:
        while self.displays:
            self.displays.pop().close()

    def _write_report(self) -> None:
        """It reads all events so far, so it is rewritten more rarely as the run grows."""
        started = time.monotonic()
        try:
            write_file(self.folder.path / "report.html", render_run(self.folder.path, self.progress))
        except Exception as error:  # `trainloop report` can make it again, so it is not worth a run
            logger.warning("report.html is not up to date: %s", describe(error))
        self._last_report = started
        self._next_report = started + (time.monotonic() - started) / REPORT_SHARE
