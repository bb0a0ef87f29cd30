"""The training loop. Read it from top to bottom: rows, micro-batches, forward, backward, clip, step, evaluate, save.

The task says what a row costs, and the engine hides how the model is spread over processes. Which rows form an update
depends on neither, so every way to run gives the same result.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from trainloop.checkpoint.state import TrainState
from trainloop.config.config import Config
from trainloop.data.dataset import Data
from trainloop.data.schedule import Schedule
from trainloop.errors import TrainingError, abridge
from trainloop.monitor.recorder import Recorder, StepResult
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World
from trainloop.tasks.base import Task, Update
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.evaluation import evaluate
from trainloop.training.inference import Inference
from trainloop.training.lookahead import Lookahead
from trainloop.training.micro_batches import MicroBatcher, Totals
from trainloop.training.stopping import Interrupted, Stopping, Votes, check_metric_names

logger = logging.getLogger(__name__)

STEPS_BETWEEN_SAMPLES = 10


@dataclass
class Trainer:
    """Every rank has one. run.py builds it."""

    config: Config
    task: Task
    data: Data
    schedule: Schedule
    state: TrainState
    world: World
    engine: Engine
    batcher: MicroBatcher
    lookahead: Lookahead
    inference: Inference
    timer: PhaseTimer
    recorder: Recorder
    checkpointer: Checkpointer
    stopping: Stopping
    votes: Votes = field(default_factory=Votes)  # as last gathered

    def train(self) -> str:
        """Train from wherever `state` stands to the end, and return the status."""
        state = self.state
        self.task.train()
        try:
            if not state.settled:  # an evaluation was interrupted, or is wanted before the first update
                self.evaluate_and_save()
            self.gather_votes()
            while state.step < self.schedule.total_steps and not self.should_stop_early():
                if self.votes.leave:
                    raise Interrupted
                self.train_step(state.step + 1)
                self.evaluate_and_save()
        except Interrupted:  # by a signal, the STOP file or --max-time; all ranks agree
            if state.step > 0:
                self.save()
            return "interrupted"
        return "early_stopped" if self.should_stop_early() else "completed"

    def train_step(self, step: int) -> None:
        started = time.perf_counter()
        with self.timer("data_time"):
            update = self.lookahead.update(step)
        update = self.task.make_examples(update, self.inference)  # most tasks train on the rows as they are

        lr = self.engine.learning_rate(step)
        loss_scale = self.engine.loss_scale()  # only fp16 has one
        prepared, totals = self.update_weights(update, lr)
        while self.engine.overflowed():  # a loss scale that was too high is no reason to lose these rows
            prepared, totals = self.update_weights(update, lr)
        if loss_scale and not math.isfinite(self.engine.grad_norm):  # the scale was not to blame
            self.engine.set_loss_scale(loss_scale)
        self.state.step = step
        self.state.settled = False

        with self.timer("data_time"):
            self.lookahead.prepare(step + 1)  # while a GPU still works on this update
        # Only here does the host wait, for the device and for the other ranks.
        own_sums = totals.sums | {"model_flops": totals.flops}
        sums, grad_norm = self.gather_sums_and_votes(own_sums, self.engine.grad_norm)
        self.log_step(prepared, sums, grad_norm, lr, started)
        self.raise_if_diverged()
        if self.stopping.any_rank_has_callbacks:  # they have only now seen the step
            self.gather_votes()

    def gather_sums_and_votes(self, sums: Mapping[str, Any], grad_norm: Any) -> tuple[dict[str, float], float]:
        """One collective. It sets `votes`, and returns the sums over all ranks and the norm, as numbers."""
        own = Votes(
            leave=self.stopping.wants_to_leave(),
            stop=self.stopping.callbacks.asked_to_stop,
            save=self.checkpointer.is_overdue(),
            micro_batches=len(self.lookahead.micro_batches),
        )
        totals, highest = self.world.sum_and_max(sums, vars(own) | {"grad_norm": grad_norm})
        norm = highest.pop("grad_norm")
        self.votes = Votes(**{name: int(vote) for name, vote in highest.items()})
        return totals, norm

    def gather_votes(self) -> None:
        self.gather_sums_and_votes({}, grad_norm=0.0)

    def should_stop_early(self) -> bool:
        """The run then counts as finished, and is exported."""
        return bool(self.votes.stop) or self.stopping.evaluation_ends_run()

    def update_weights(self, update: Update, lr: float) -> tuple[Update, Totals]:
        # It takes milliseconds to visit every module, so only where an evaluation or a hook may have changed the mode.
        if not (self.task.training and self.task.trains_on_stored_rows):
            self.task.train()
        # If memory runs out, the next attempt has smaller micro-batches. That changes no result.
        for attempt in self.batcher.attempts():
            with attempt:
                self.seed_dropout(update.step)
                prepared = self.task.prepare_step(update, self.inference)
                totals = self.accumulate(prepared)

        with self.timer("bwd_time"):
            self.engine.reduce_gradients()
        with self.timer("optim_step_time"):
            self.engine.clip_gradients()
            self.engine.step(lr)
        return prepared, totals

    def accumulate(self, update: Update) -> Totals:
        """Leave the update's gradient in the model, and return this rank's sums."""
        totals = Totals()
        with self.timer("data_time"):
            micro_batches = self.lookahead.micro_batches_of(update, self.votes.micro_batches)

        for micro_batch in micro_batches:
            with self.timer("data_time"):
                batch = self.batcher.prepare_forward(micro_batch)  # calls task.collate, unless that was done ahead
            with self.timer("fwd_time"):
                sums = self.engine.forward(batch)  # calls task.forward
            if micro_batch.is_filler:
                sums = {name: 0 * value for name, value in sums.items()}
            with self.timer("bwd_time"):
                # Divide by the whole update's count, so that the split into ranks and micro-batches cannot matter.
                loss = (sums["loss"] + sums.get("aux_loss", 0)) / max(update.global_num_targets, 1)
                self.engine.backward(loss, is_last=micro_batch is micro_batches[-1])
                self.task.after_backward()
            totals.add(sums)
            if not micro_batch.is_filler:
                totals.flops += self.task.flops(micro_batch.examples)

        with self.timer("bwd_time"):
            self.task.after_micro_batches()
        return totals

    def evaluate_and_save(self) -> None:
        """Do what is due at this step. The run's last step, and the one at which it stops early, end an epoch."""
        step, settings = self.state.step, self.config.run
        if step == 0:
            self.evaluate()
            self.state.settled = True
            return

        ends_epoch = self.schedule.ends_epoch(step) or step == self.schedule.total_steps
        if ends_epoch or is_due(step, settings.eval_steps) or self.should_stop_early():
            self.evaluate()
        ends_epoch = ends_epoch or self.should_stop_early()  # the evaluation may have decided it
        if ends_epoch:
            self.recorder.epoch(step, self.schedule.epoch(step))
        self.state.settled = True

        is_best_to_export = settings.export_best and self.stopping.best_step() == step
        if ends_epoch or is_due(step, settings.save_steps) or is_best_to_export:
            self.save()
        elif self.votes.save:
            self.save(timed=True)

    def evaluate(self) -> None:
        if not self.data.tests:
            return
        started, step = time.perf_counter(), self.state.step
        with self.keeping_updates():
            result = evaluate(self.task, self.data.tests, self.inference)
            check_metric_names(self.config, self.task, result.metrics)
            self.recorder.evaluation(step, self.schedule.epoch(step), result.metrics, time.perf_counter() - started)
            self.recorder.samples(step, result.worst_rows, result.generations, list(map(asdict, result.tables)))
        self.state.add_evaluation(result.metrics, self.task.headline, self.task.higher_is_better)
        self.gather_votes()

    @contextmanager
    def keeping_updates(self) -> Iterator[None]:
        """A failure inside loses no training. Several ranks save ahead, since one that fails leaves the rest stuck."""
        if self.world.size > 1 and self.has_unsaved_updates():
            self.checkpointer.save(self.state, timed=True)
        try:
            yield
        except Interrupted:
            raise
        except Exception:
            if self.has_unsaved_updates():
                self.checkpointer.save(self.state, timed=True)
                logger.info("Step %d is saved. Once the fault is mended, go on with --resume.", self.state.step)
            raise

    def has_unsaved_updates(self) -> bool:
        return self.state.step > 0 and self.checkpointer.saved_step != self.state.step

    def save(self, timed: bool = False) -> None:
        started = time.perf_counter()
        self.checkpointer.save(self.state, timed)
        self.recorder.save(self.state.step, time.perf_counter() - started)
        self.gather_votes()

    def seed_dropout(self, step: int) -> None:
        """By position, so that a resume needs no saved random state."""
        seed = np.random.SeedSequence([self.config.optim.seed, step, self.world.rank]).generate_state(1)[0]
        torch.manual_seed(int(seed))

    def log_step(self, update: Update, sums: dict[str, float], grad_norm: float, lr: float, started: float) -> None:
        state, rows = self.state, list(update.global_rows)
        flops = sums.pop("model_flops")
        result = StepResult(
            metrics=self.task.update_metrics(sums, update.global_num_targets) | update.measurements,
            num_targets=update.global_num_targets,
            grad_norm=grad_norm,
            learning_rate=lr,
            tokens=update.global_num_tokens or int(self.data.train.tokens[rows].sum()),
            flops=flops,
            phase_seconds=self.timer.collect(),
            seconds=time.perf_counter() - started,
        )
        if math.isfinite(result.grad_norm):
            state.skipped_in_a_row = 0
        else:  # the engine has left the weights alone
            state.skipped_updates += 1
            state.skipped_in_a_row += 1
            result.skipped_rows = [example.source for example in self.data.train.fetch(sorted(rows))]
            listing = abridge(result.skipped_rows)
            logger.warning("Update %d is skipped: its gradient is not finite. Its rows: %s.", state.step, listing)
        self.recorder.step(state.step, self.schedule.epoch(state.step), result)
        if update.samples and (is_due(state.step, STEPS_BETWEEN_SAMPLES) or state.step == self.schedule.total_steps):
            self.recorder.training_samples(state.step, update.samples)

    def raise_if_diverged(self) -> None:
        """A short run must not pass as finished either, having learned nothing."""
        state = self.state
        if state.skipped_in_a_row >= min(self.config.optim.max_skipped_updates, self.schedule.total_steps):
            raise TrainingError(
                f"{state.skipped_in_a_row} updates in a row had a gradient that is not finite. Lower --lr, try another "
                "--mx, or look at the rows that metrics.jsonl lists for them."
            )

    def create_optimizer_state(self) -> None:
        """For a resume to write into. Optimisers make it at their first step, so take one without rows, at rate 0."""
        self.task.train()
        empty = Update(step=0, local_examples=[], global_num_rows=1, global_num_targets=1, filler=self.batcher.filler)
        self.accumulate(self.task.prepare_step(empty, self.inference))
        self.engine.reduce_gradients()
        self.engine.clip_gradients()
        self.engine.step(0.0)
        self.timer.collect()


def is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
