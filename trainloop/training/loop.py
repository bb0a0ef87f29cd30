"""The training loop. Read it from top to bottom: batch, forward, backward, clip, step, evaluate, save.

The batch source says what an update holds, the task what that costs, and the engine hides how the model is spread over
processes. An update does not depend on the engine, so every way to run gives the same result.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from trainloop.checkpoint.format import TrainState
from trainloop.config.config import Config
from trainloop.errors import CodeFailed, Diverged, Interrupted
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.base import Task, Update
from trainloop.training.batches import BadData, BatchSource
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.evaluation import Evaluator
from trainloop.training.forgetting import Forgetting
from trainloop.training.inference import EngineInference
from trainloop.training.micro_batches import MicroBatcher, Totals
from trainloop.training.outputs import EventLog
from trainloop.training.stopping import Stopping, Votes


@dataclass
class Trainer:
    """Every rank has one. build.py builds it."""

    config: Config
    task: Task
    batches: BatchSource
    batcher: MicroBatcher
    engine: Engine
    inference: EngineInference
    evaluator: Evaluator
    forgetting: Forgetting
    checkpointer: Checkpointer
    state: TrainState
    stopping: Stopping
    votes: Votes
    timer: PhaseTimer
    log: EventLog

    def train(self, pause_at: int | None = None) -> str:
        """Train from wherever `state` stands to the end, and return the status."""
        state = self.state
        self.task.train()
        try:
            if not state.evaluation_done:  # an evaluation was interrupted, or is wanted before the first update
                self.evaluate_and_save()
            self.votes.all_gather()
            while state.step < self.batches.total_steps and not self.should_stop_early():
                if self.votes.leave:
                    raise Interrupted
                if pause_at is not None and state.step >= pause_at:  # a sweep compares its trials here
                    self.save()
                    return "paused"
                self.train_step(state.step + 1)
                self.raise_if_diverged()
                self.evaluate_and_save()
        except Interrupted:  # by a signal, the STOP file or --max-time; all ranks agree
            if state.step > 0:
                self.save()
            return "interrupted"
        except (BadData, CodeFailed):
            if self.checkpointer.has_unsaved_updates(state):
                self.save()
                self.checkpointer.say_how_to_go_on()
            raise
        return "early_stopped" if self.should_stop_early() else "completed"

    def train_step(self, step: int) -> None:
        started = time.perf_counter()
        batch = self.batches.get(step)
        lr = self.engine.learning_rate(step)

        loss_scale = self.engine.loss_scale()  # None, except in fp16
        while True:
            update, totals = self.batcher.retry_if_out_of_memory(self.compute_gradients, batch)
            with self.timer("bwd_time"):
                self.engine.reduce_gradients()
            with self.timer("optim_step_time"):
                self.engine.clip_gradients()
                self.engine.step(lr)
            if not self.engine.retry_after_overflow(loss_scale):
                break

        with self.timer("data_time"):
            self.batches.prepare(step + 1)  # while a GPU still works on this update
        # Only here does the host wait, for the device and for the other ranks.
        sums, grad_norm = self.votes.all_gather(totals.sums | {"model_flops": totals.flops}, self.engine.grad_norm)
        self.state.count_update(was_applied=math.isfinite(grad_norm))
        self.state.position = self.batches.position()
        self.log.step(update, sums, grad_norm, lr, started)
        if self.stopping.any_rank_has_callbacks:  # they have only now seen the step
            self.votes.all_gather()

    def compute_gradients(self, update: Update) -> tuple[Update, Totals]:
        """Leave the update's gradient in the model. Returns the update as it was trained on, and this rank's sums."""
        # It takes milliseconds to visit every module, so only where an evaluation or a hook may have changed the mode.
        if not (self.task.training and self.task.trains_on_stored_rows):
            self.task.train()
        self.seed_dropout(update.step)
        update = self.task.prepare_step(update, self.inference)
        with self.timer("data_time"):
            micro_batches = self.batcher.split_update(update, self.votes.micro_batches)

        totals = Totals()
        for micro_batch in micro_batches:
            with self.timer("data_time"):
                inputs = self.batcher.prepare_forward(micro_batch)  # calls task.collate, unless that was done ahead
            with self.timer("fwd_time"):
                sums = micro_batch.weighted(self.engine.forward(inputs))  # calls task.forward
            with self.timer("bwd_time"):
                # Divide by the whole update's count, so that the split into ranks and micro-batches cannot matter.
                loss = (sums["loss"] + sums.get("aux_loss", 0)) / max(update.global_num_targets, 1)
                self.engine.backward(loss, is_last=micro_batch is micro_batches[-1])
                self.task.after_backward()
            totals.add(sums, self.batcher.flops(micro_batch))

        with self.timer("bwd_time"):
            self.task.after_micro_batches()
        return update, totals

    def seed_dropout(self, step: int) -> None:
        """By position, so that a resume needs no saved random state."""
        seed = np.random.SeedSequence([self.config.optim.seed, step, self.engine.world.rank]).generate_state(1)[0]
        torch.manual_seed(int(seed))

    def evaluate_and_save(self) -> None:
        """Do what is due at this step. The run's last step, and the one at which it stops early, end an epoch."""
        step, settings = self.state.step, self.config.run
        if step == 0:
            self.evaluate()
            self.state.evaluation_done = True
            return

        ends_epoch = self.batches.ends_epoch(step) or step == self.batches.total_steps
        if ends_epoch or is_due(step, settings.eval_steps) or self.should_stop_early():
            self.evaluate()
        ends_epoch = ends_epoch or self.should_stop_early()  # the evaluation may have decided it
        if ends_epoch:
            self.log.epoch(step)
        self.state.evaluation_done = True

        is_best_to_export = settings.export_best and self.stopping.best_step() == step
        if is_best_to_export:
            self.forgetting.measure(self.state)
        if ends_epoch or is_due(step, settings.save_steps) or is_best_to_export:
            self.save()
        elif self.votes.save:
            self.save(timed=True)

    def evaluate(self) -> None:
        if not self.evaluator.tests:
            return
        started = time.perf_counter()
        with self.checkpointer.saving_on_failure(self.state):
            result = self.evaluator.run(self.inference)
            self.stopping.check_metric_names(result.metrics)
            self.log.evaluation(self.state.step, result, started)
        self.state.add_evaluation(result.metrics, self.stopping.ranking)
        self.votes.all_gather()

    def save(self, timed: bool = False) -> None:
        started = time.perf_counter()
        self.checkpointer.save(self.state, timed)
        self.log.save(self.state.step, started)
        self.votes.all_gather()

    def should_stop_early(self) -> bool:
        """The run then counts as finished, and is exported."""
        return self.votes.stop or self.stopping.evaluation_ends_run()

    def raise_if_diverged(self) -> None:
        """A short run must not pass as finished either, having learned nothing."""
        skipped = self.state.skipped_in_a_row
        if skipped >= min(self.config.optim.max_skipped_updates, self.batches.total_steps):
            raise Diverged(
                f"{skipped} updates in a row had a gradient that is not finite. Lower --lr, try another "
                "--mx, or look at the rows that metrics.jsonl lists for them."
            )


def is_due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
