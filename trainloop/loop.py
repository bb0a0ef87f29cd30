"""The training loop: update, evaluate, save, stop. It knows no task and no backend."""

import logging
import math
import time
from dataclasses import dataclass, field

from trainloop.checkpoints.state import TrainState
from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.data.schedule import Schedule
from trainloop.errors import TrainingError, abridge
from trainloop.evaluation import evaluate
from trainloop.monitor.recorder import Recorder
from trainloop.saving import Saver
from trainloop.signals import StopSignal
from trainloop.tasks.base import Task
from trainloop.update import Executor

logger = logging.getLogger(__name__)


class Interrupted(Exception):
    """All ranks have agreed to stop."""


def stops_early(config: Config, state: TrainState, task: Task) -> bool:
    evaluation = state.evaluation_at(state.step)
    if state.step == 0 or not evaluation:
        return False
    best = best_step(state, task) or 0
    since_best = sum(later["step"] > best for later in state.evaluations)
    return evaluation.get("perplexity", math.inf) < config.stop_perplexity or since_best >= (
        config.patience or math.inf
    )


def best_step(state: TrainState, task: Task) -> int | None:
    """The earliest of the best evaluated steps, the untrained start aside."""
    scores = state.scores(task.headline, task.higher_is_better)
    return min(sorted(scores.keys() - {0}), key=scores.__getitem__, default=None)


@dataclass
class Loop:
    config: Config
    data: Data
    schedule: Schedule
    state: TrainState
    executor: Executor
    saver: Saver
    recorder: Recorder
    stop_signal: StopSignal
    deadline: float  # on the monotonic clock
    last_save: float = field(default_factory=time.monotonic)

    def run(self) -> str:
        """Train to the end, and return the status."""
        state, task = self.state, self.executor.task
        try:
            if not state.settled:  # an evaluation was interrupted, or is wanted before the first update
                self.settle()
            while state.step < self.schedule.total_steps and not stops_early(self.config, state, task):
                self.heed_requests()
                self.update()
                self.settle()
        except Interrupted:
            if state.step > 0 and self.saver.saved_step != state.step:
                self.save()
            return "interrupted"
        return "early_stopped" if stops_early(self.config, state, task) else "completed"

    def update(self) -> None:
        state, step = self.state, self.state.step + 1
        rows = self.schedule.rows(step)
        result = self.executor.update(step, self.data.train, rows)
        state.step, state.settled = step, False
        state.skipped_updates += result["skipped"]
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if result["skipped"] else 0
        if result["skipped"]:
            result["rows"] = [example.source for example in self.data.train.fetch(sorted(rows))]
            logger.warning(
                "Update %d is skipped: its gradient is not finite. Its rows: %s.", step, abridge(result["rows"])
            )
        self.recorder.step(step, self.schedule.epoch(step), result, int(self.data.train.units[rows].sum()))
        # A short run must not pass as finished, having learned nothing.
        if state.skipped_in_a_row >= min(self.config.max_skipped_updates, self.schedule.total_steps):
            raise TrainingError(
                f"{state.skipped_in_a_row} updates in a row had a gradient that is not finite. Lower --lr, try another "
                "--mx, or look at the rows that metrics.jsonl lists for them."
            )

    def settle(self) -> None:
        """Do what is due after an update: evaluate, close the epoch, save."""
        state, config, step, task = self.state, self.config, self.state.step, self.executor.task
        ends_epoch = step > 0 and (self.schedule.ends_epoch(step) or step == self.schedule.total_steps)
        if self.data.tests and (ends_epoch or step == 0 or _is_due(step, config.eval_steps)):
            self.evaluate()
        ends_epoch = ends_epoch or stops_early(config, state, task)
        if ends_epoch:
            self.recorder.epoch(step, self.schedule.epoch(step))
        state.settled = True
        if ends_epoch or _is_due(step, config.save_steps) or (config.export_best and best_step(state, task) == step):
            self.save()

    def evaluate(self) -> None:
        started, step = time.perf_counter(), self.state.step
        result = evaluate(self.executor, self.data.tests, self.heed_requests_to_stop)
        self.state.evaluations.append({"step": step} | result.metrics)
        self.recorder.evaluation(step, self.schedule.epoch(step), result.metrics, time.perf_counter() - started)
        self.recorder.samples(step, result.worst_rows, result.generations)

    def save(self, timed: bool = False) -> None:
        started = time.perf_counter()
        self.saver.save(self.state, timed)
        self.recorder.save(self.state.step, time.perf_counter() - started)
        self.last_save = time.monotonic()

    def heed_requests(self) -> None:
        """Signals and clocks differ from rank to rank, so the ranks vote, and one vote is enough."""
        overdue = 0 < 60 * self.config.save_minutes < time.monotonic() - self.last_save
        votes = self.executor.backend.gather({"stop": self._wants_to_stop(), "save": overdue})
        if any(votes["stop"]):
            raise Interrupted
        if any(votes["save"]) and self.state.step not in (0, self.saver.saved_step):
            self.save(timed=True)

    def heed_requests_to_stop(self) -> None:
        if any(self.executor.backend.gather({"stop": self._wants_to_stop()})["stop"]):
            raise Interrupted

    def _wants_to_stop(self) -> bool:
        return (
            bool(self.stop_signal.received) or time.monotonic() > self.deadline or self.saver.folder.stop_file.exists()
        )


def _is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step > 0 and step % interval == 0
