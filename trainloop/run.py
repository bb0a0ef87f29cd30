"""Wires a run together: settings, data, model, backend and loop, in the order that finds mistakes soonest."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch

from trainloop.backends.base import Backend, resolve_precision
from trainloop.backends.choice import choose_backend
from trainloop.backends.ds_config import adopt_ds_config
from trainloop.backends.environment import adopt_launcher_settings, find_position
from trainloop.backends.ranks import Ranks, join_ranks
from trainloop.checkpoints.card import export_record
from trainloop.checkpoints.compatibility import check_identity, check_settings, inherit_settings
from trainloop.checkpoints.folder import FINISHED, OutputFolder
from trainloop.checkpoints.format import Manifest
from trainloop.checkpoints.state import TrainState
from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.errors import TrainingError, describe
from trainloop.loop import Loop, best_step, stops_early
from trainloop.model.lora_guard import get_number_of_params
from trainloop.model.memory import release_memory
from trainloop.monitor.progress import configure_logging, log_summary
from trainloop.monitor.recorder import PrivateRecorder, Recorder, Sink
from trainloop.monitor.timers import peak_memory
from trainloop.monitor.trackers import check_trackers
from trainloop.outputs import Outputs
from trainloop.saving import Saver
from trainloop.signals import StopSignal, handling
from trainloop.tasks import prepare_task
from trainloop.tasks.base import Task
from trainloop.update import Executor

logger = logging.getLogger(__name__)


class Run:
    """One process's part in a run. `sinks` get every event, on every rank.

    `run_id` is for a supervisor that restarts failed ranks: a folder that carries the same id is resumed.
    """

    def __init__(self, config: Config, started: float, sinks: Sequence[Sink] = (), run_id: str | None = None) -> None:
        self.config, self.started, self.sinks, self.run_id = config, started, list(sinks), run_id
        self.folder = OutputFolder(config.output_dir)
        self.outputs: Outputs | None = None  # on rank 0
        self.loop: Loop | None = None  # set once the folder is this run's

    def execute(self) -> dict[str, Any]:
        """Returns the content of summary.json."""
        config, position = self.config, find_position()
        configure_logging(is_main=position is None or position.rank == 0)
        adopt_launcher_settings(config)
        adopt_ds_config(config, position.world_size if position else 1)
        ranks = join_ranks(config.collective_timeout, needs_group=bool(config.ds_config or config.fsdp))
        with ExitStack() as cleanup:
            cleanup.enter_context(ranks.failing_together(supervised=self.run_id is not None))
            if ranks.is_main:
                cleanup.enter_context(self.folder.locked())
                ranks.on_failure = self._record_failure
            try:
                return self._train(ranks, cleanup)
            except BaseException as error:
                ranks.on_failure(error)
                raise

    def _train(self, ranks: Ranks, cleanup: ExitStack) -> dict[str, Any]:
        config, folder = self.config, self.folder
        manifest, earlier = ranks.on_main(self._inspect_folder)
        if manifest:
            inherit_settings(config, manifest)
        elif earlier.get("status") in FINISHED:
            return _already_finished(earlier)
        config.mx = resolve_precision(config.mx, ranks.device)
        config.settle_global_batch_size(ranks.world_size)
        check_trackers(config.report_to or [])
        backend_class = choose_backend(config, ranks.world_size)

        with ranks.main_first():
            task, data = prepare_task(config)
        schedule = task.make_schedule(data)
        state = TrainState(**manifest["state"]) if manifest else TrainState(settled=not config.eval_at_start)
        if manifest:
            check_settings(config, manifest, schedule.total_steps, data.fingerprints())
            at_the_end = state.step >= schedule.total_steps or stops_early(config, state, task)
            if at_the_end and earlier.get("status") in FINISHED and earlier["steps"] == state.step:
                return _already_finished(earlier)
        task.restore_state(manifest.get("task", {}) if manifest else None, max(0, schedule.total_steps - state.step))

        backend = backend_class(config, ranks, schedule.total_steps, task.hidden_size)
        with ranks.main_first():
            task.download()
        cleanup.enter_context(backend.session())
        saver = self._load(task, backend, data, manifest, state)

        # From here on the folder is this run's, and a signal means "save and stop".
        stop_signal = StopSignal()
        cleanup.enter_context(handling(stop_signal))
        ranks.on_main(lambda: folder.start(config, state if manifest else None, self.run_id, backend.files()))
        _announce(saver.executor)
        if ranks.is_main:
            self.outputs = cleanup.enter_context(closing(Outputs(config, folder, state.step, schedule.total_steps)))
            self.sinks.insert(0, self.outputs)
        recorder = (PrivateRecorder if task.is_private else Recorder)(self.sinks, state.totals)
        deadline = self.started + config.max_seconds
        self.loop = Loop(config, data, schedule, state, saver.executor, saver, recorder, stop_signal, deadline)
        loop_started = time.perf_counter()
        return self._finish(self.loop, self.loop.run(), loop_started)

    def _load(self, task: Task, backend: Backend, data: Data, manifest: Manifest | None, state: TrainState) -> Saver:
        """Load the weights, hand them to the backend, and restore the checkpoint if there is one."""
        config = self.config
        torch.manual_seed(config.seed)
        budget = task.load(backend.placement, data)
        identity = task.identity() | backend.identity()
        if manifest:
            check_identity(config, manifest, identity)
        backend.prepare(task)
        backend.tune_process()
        description = {"settings": config.run_shaping_settings(), "total_steps": backend.total_steps}
        description |= {"data": data.fingerprints(), "identity": identity}
        saver = Saver(self.folder, Executor(config, task, backend, budget, data), description)
        if manifest:
            saver.restore(manifest, state)
            logger.info("Resuming after step %d.", state.step)
        return saver

    def _inspect_folder(self) -> tuple[Manifest | None, dict[str, Any]]:
        """The checkpoint to resume, and the summary of the run that wrote it."""
        if self.run_id is not None and self.run_id == self.folder.run_id():
            self.config.resume, self.config.overwrite = True, False
        self.folder.check_usable(self.config)
        if not self.config.resume:
            return None, {}
        manifest = self.folder.newest_whole_checkpoint()
        summary = self.folder.summary() if self.folder.model.exists() else {}
        if manifest is None and summary.get("status") not in FINISHED:
            logger.info("%s has no checkpoint, so the run starts from step 0.", self.folder.path)
        return manifest, summary

    def _finish(self, loop: Loop, status: str, loop_started: float) -> dict[str, Any]:
        task, backend, loop_time = loop.executor.task, loop.executor.backend, time.perf_counter() - loop_started
        exported = self._export(loop) if status in FINISHED else None
        peaks = backend.gather({"peak": peak_memory(backend.device)})["peak"]
        summary = self._summary(loop, status) | {"exported_step": exported}
        if not task.is_private:
            summary |= {"loop_time": loop_time, "peak_memory_bytes": int(max(peaks))}
        summary = backend.ranks.on_main(lambda: self.outputs.finish(summary) if self.outputs else {})
        log_summary(summary)
        if status in FINISHED:
            logger.info("%s", task.how_to_load(self.folder.model))
        else:
            logger.info(
                "To go on from step %d, run the same command with --resume (and no --overwrite).", loop.state.step
            )
        return summary

    def _export(self, loop: Loop) -> int:
        release_memory()
        state, task = loop.state, loop.executor.task
        step = (best_step(state, task) if self.config.export_best else None) or state.step
        if step != state.step:
            if fault := loop.executor.backend.ranks.on_main(lambda: self.folder.fault_in(step)):
                raise TrainingError(
                    f"The best checkpoint, of step {step}, cannot be exported: {fault}. "
                    "Run again with --resume and without --export-best."
                )
            logger.info("Exporting step %d, which evaluated best.", step)
        record = export_record(self.config, loop.data, step, state.evaluation_at(step), task.facts())
        # A privacy guarantee does not cover the test rows.
        loop.saver.export(record | ({"test_data": [], "results": {}} if task.is_private else {}))
        return step

    def _summary(self, loop: Loop, status: str) -> dict[str, Any]:
        state, task, backend = loop.state, loop.executor.task, loop.executor.backend
        evaluation = dict(state.evaluations[-1]) if state.evaluations else {}
        if evaluation:
            evaluation["eval_step"] = evaluation.pop("step")
        return {
            "status": status,
            "steps": state.step,
            "world_size": backend.ranks.world_size,
            "backend": backend.name,
            "threads": torch.get_num_threads(),
            "trainable_parameters": get_number_of_params(task),
            "expected_lora_parameters": None,
            "skipped_updates": state.skipped_updates,
            "token_budget": None if task.is_private else loop.executor.budget.tokens,
            **evaluation,
            **task.facts(),
            **loop.recorder.summary(),
        }

    def _record_failure(self, error: BaseException) -> None:
        with suppress(TrainingError):  # the disk may be full, and that error is the one to report
            if self.loop is None:
                self.folder.note_failure_to_start(describe(error))
            else:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                assert self.outputs is not None
                self.outputs.finish(self._summary(self.loop, status) | {"error": describe(error)})


def _announce(executor: Executor) -> None:
    config, backend, budget = executor.config, executor.backend, executor.budget
    recomputes = not config.no_grad_ckpt and budget.tokens_kept < max(budget.tokens, executor.longest_row)
    work = f"{get_number_of_params(executor.task):,} parameters for {backend.total_steps} updates"
    hardware = f"{backend.name} on {backend.ranks.world_size} x {backend.device.type}"
    precision = "fp32" if config.mx == "no" else config.mx
    memory = f"{budget.tokens} tokens at a time" + ", recomputing activations as memory requires" * recomputes
    logger.info("Training %s of %d rows: %s, %s, %s.", work, config.global_batch_size, hardware, precision, memory)


def _already_finished(summary: dict[str, Any]) -> dict[str, Any]:
    logger.info("This run has already finished, after %d updates. There is nothing to do.", summary["steps"])
    return summary
