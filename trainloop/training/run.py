"""Sets a run up, in the order that finds mistakes soonest, hands it to the loop, and finishes it."""

import datetime
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainloop.checkpoint.compatibility import check_identity, check_settings
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import Manifest
from trainloop.checkpoint.lock import locked
from trainloop.checkpoint.state import TrainState
from trainloop.config.config import Config
from trainloop.config.outputs import HELD_OUT
from trainloop.config.resolve import Surroundings, fitting_warmup, resolve
from trainloop.data.cache import ENCODING_VERSION
from trainloop.data.dataset import Data
from trainloop.data.held_out import held_out_lines, holds_out_whole_rows
from trainloop.data.schedule import Schedule
from trainloop.data.streams.streamed import StreamedData
from trainloop.errors import TrainingError, UsageError, describe
from trainloop.export.history import History, history_of, history_of_new_run
from trainloop.models.fast.compiling import restoring_the_compiler
from trainloop.models.flops import peak_flops
from trainloop.models.given import usable_afterwards
from trainloop.models.loading import Source
from trainloop.models.lora.guard import get_number_of_params
from trainloop.monitor.metrics import to_json
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.recorder import Recorder, RedactingRecorder, Sink
from trainloop.monitor.timers import PhaseTimer
from trainloop.monitor.trackers import check_trackers
from trainloop.parallel.devices import check_precision, fastest_precision
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.engines.choice import choose_engine
from trainloop.parallel.environment import find_position
from trainloop.parallel.failures import failing_together
from trainloop.parallel.launch_settings import read_launch_settings
from trainloop.parallel.signals import StopSignal, handling
from trainloop.parallel.world import World, join_world
from trainloop.tasks.base import Grader, Task
from trainloop.tasks.find import find_grader, prepare_task
from trainloop.tasks.snapshots import describe_origin
from trainloop.training.batches import BatchSource, TableSource
from trainloop.training.branch import Parent
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.compile_choice import should_compile
from trainloop.training.evaluation import Evaluator
from trainloop.training.event_log import EventLog
from trainloop.training.finish import finish, summarise
from trainloop.training.inference import EngineInference
from trainloop.training.loop import Trainer
from trainloop.training.measured_budget import can_measure, measure_budget
from trainloop.training.micro_batches import MicroBatcher
from trainloop.training.outputs import Outputs
from trainloop.training.ranking import follow_best_metric, keep_scores_comparable
from trainloop.training.resume import restore
from trainloop.training.shared_folder import is_shared, newest_whole_checkpoint
from trainloop.training.stopping import Callbacks, Stopping, evaluation_ends_run
from trainloop.training.stream_source import StreamSource
from trainloop.training.votes import Votes

logger = logging.getLogger(__name__)

TOKENS_THAT_KEEP_A_GPU_BUSY = 2000  # in an update. With fewer, it waits for the host to launch its kernels.


class Run:
    """One process's part in a run."""

    world: World
    data: Data
    history: History
    parent: Parent | None = None  # of a branch that has no checkpoint of its own yet

    def __init__(self, config: Config, started: float, sinks: Sequence[Sink] = (), run_id: str | None = None) -> None:
        """`sinks` get every event, on every rank. `run_id` comes from a supervisor that restarts failed ranks."""
        self.requested = config  # as the user gave it, before `resolve`
        self.started = started
        self.sinks = sinks
        self.run_id = run_id
        self.folder = OutputFolder(config.run.output_dir)
        self.cleanup = ExitStack()
        self.last_cleanup = ExitStack()  # after a failure has been recorded
        self.has_lock = False
        self.outputs: Outputs | None = None  # on rank 0
        self.trainer: Trainer | None = None  # set once the folder is this run's

    def execute(self) -> dict[str, Any]:
        """Returns the content of summary.json."""
        if self.requested.optim.find_lr:
            raise UsageError("--lr auto starts its own trials. Use `trainloop finetune` or trainloop.train for it.")
        position, hardware = find_position(), self.requested.hardware
        configure_logging(is_main=position is None or position.rank == 0)
        launch = read_launch_settings(hardware)
        is_sharded = hardware.fsdp or launch.launcher_wants_fsdp or launch.deepspeed_file is not None
        self.world = join_world(hardware, needs_group=is_sharded)

        with closing(self.world), self.last_cleanup, self.cleanup:
            if self.run_id is None:  # a supervisor ends the other ranks itself
                self.cleanup.enter_context(failing_together(self.world, self._record_failure))
            if self.world.is_main:
                self.last_cleanup.enter_context(locked(self.folder.path))
                self.has_lock = True
            try:
                trainer = self._set_up(launch)
                if trainer is None:
                    return self._report_finished()
                loop_started = time.perf_counter()
                status = self.train(trainer)
                return finish(trainer, self.data, status, self.outputs, time.perf_counter() - loop_started)
            except BaseException as error:
                if self.run_id or self.world.size == 1:  # or `failing_together` does, once it knows the first error
                    self._record_failure(error)
                raise

    def train(self, trainer: Trainer) -> str:
        return trainer.train()

    def pause_at(self, total_steps: int) -> int:
        """A sweep's trial overrides this, and `train`."""
        return total_steps

    def _set_up(self, launch: Surroundings) -> Trainer | None:
        """None if the folder holds this very run, finished."""
        world = self.world
        manifest, finished_at = self._inspect_folder()
        if manifest is None and finished_at is not None:
            return None
        if manifest is None and self.requested.run.start_from:
            self.parent = Parent(self.requested)
            manifest = self.parent.manifest
        parent = self.parent
        saved_settings = manifest["settings"] if manifest else {}

        surroundings = replace(
            launch,
            world_size=world.size,
            fastest_precision=fastest_precision(world.device),
            today=world.on_main(lambda: datetime.date.today().isoformat()),
            checkpoint_settings=parent.settings_to_keep if parent else saved_settings,
        )
        config = resolve(self.requested, surroundings)
        check_precision(config.hardware.mx, world.device)
        check_trackers(config.run.report_to or [])
        engine_class = choose_engine(config.hardware, world.size)

        history = self._history_so_far(config, None if parent else manifest)
        with world.main_first():
            task, data = prepare_task(config, history.inputs)
            grader = find_grader(task, data.tests, config.settings()["metrics"])
        schedule = task.make_schedule(data)
        follow_best_metric(task, grader, None if parent else saved_settings.get("best_metric"))
        config = complete_config(task, grader, schedule, is_new=manifest is None)
        self.data = data
        self.history = history.with_rows(data, task.records_measurements() and not isinstance(data, StreamedData))
        if data.tests:
            for gap in History(history.stages[:-1]).describe_unknown_rows("the run's start", config.data.group_by):
                logger.warning("%s", gap)
        state = TrainState(settled=not config.run.eval_at_start)
        if parent:
            state = parent.first_state(config, data, schedule.total_steps)
        elif manifest:
            check_settings(config, manifest, schedule.total_steps, data.fingerprints())
            state = TrainState(**manifest["state"])
            is_at_end = state.step >= schedule.total_steps or evaluation_ends_run(config, task, state)
            if is_at_end and finished_at == state.step:
                return None

        engine = engine_class(config, world, schedule.total_steps, task.trained_model().hidden_size)
        row_tokens = float(data.train.tokens.mean())
        engine.setup.compiles = should_compile(
            config,
            world.device,
            world.num_replicas,
            schedule.total_steps,
            row_tokens,
            manifest,
            task.trained_model().sampled_tokens,
        )
        if engine.setup.compiles:
            self.cleanup.enter_context(restoring_the_compiler())
        with world.main_first():
            for source in _sources(task):
                source.download()
        self.cleanup.enter_context(usable_afterwards(config.objects.model))
        self.cleanup.enter_context(engine.session())
        trainer = self._build_trainer(Evaluator(task, data.tests, grader), schedule, state, engine, manifest)
        keeps_budget = trainer.checkpointer.has_budget_in(manifest)
        can_measure_here = world.device.type == "cuda" and can_measure(trainer)
        if world.any(not keeps_budget) and not world.any(not can_measure_here):  # devices may differ in memory
            measure_budget(trainer, data.train, schedule)
        keep_scores_comparable(trainer, manifest)
        if manifest:
            restore(trainer, manifest, parent.checkpoint if parent else self.folder.checkpoints[state.step])
        _check_best_metric(trainer)
        self._take_over_folder(trainer, manifest is not None and parent is None)
        return trainer

    def _history_so_far(self, config: Config, resumed: Manifest | None) -> History:
        """Rank 0 reads it for all, since the others may not see an earlier run's folder."""
        found = []
        if self.world.is_main and resumed:
            found = [history_of(str(self.folder.checkpoints[resumed["state"]["step"]]))]
        elif self.world.is_main:
            found = [history_of_new_run(config)]
        return self.world.gather_lists(found)[0]

    def _inspect_folder(self) -> tuple[Manifest | None, int | None]:
        """The checkpoint to resume and, if the folder's run has finished, at which step."""
        self.world.on_main(lambda: self.folder.check_usable(self.requested))
        self.folder_is_shared = is_shared(self.folder, self.world)
        if not self.requested.run.resume:
            return None, None
        manifest = newest_whole_checkpoint(self.folder.checkpoints, self.world, self.folder_is_shared)
        finished_at = self.world.on_main(lambda: self.folder.finished_step(has_checkpoint=manifest is not None))
        if manifest is None and finished_at is None:
            logger.info("%s has no checkpoint, so the run starts from step 0.", self.folder.path)
        return manifest, finished_at

    def _build_trainer(
        self, evaluator: Evaluator, schedule: Schedule, state: TrainState, engine: Engine, manifest: Manifest | None
    ) -> Trainer:
        """Load the weights, and hand them to the engine."""
        task, data, world = evaluator.task, self.data, self.world
        config = task.config
        torch.manual_seed(config.optim.seed)
        budget = task.load(engine.setup, data)
        task.restore_state(manifest.get("task", {}) if manifest else None, max(0, schedule.total_steps - state.step))
        settled = {
            "chat_date": config.data.chat_date,
            "ctx_len": config.data.ctx_len,
            "compile": engine.setup.compiles,
            "deterministic": config.hardware.deterministic,
            "commits": {source.name: source.revision for source in _sources(task) if source.revision},
        }
        description: dict[str, Any] = {
            "settings": config.run_shaping_settings() | settled,
            "encoding_version": ENCODING_VERSION,
            "total_steps": schedule.total_steps,
            "data": data.fingerprints(),
            "identity": task.identity() | engine.identity() | data.identity(),
            "origin": describe_origin(task, data),
            **self.history.to_json(),
        }
        if self.parent:
            self.parent.check_identity(description["identity"])
        elif manifest:
            check_identity(config, manifest, description["identity"])
        if config.objects.given():
            _check_ranks_agree(world, data.fingerprints() | task.identity())
        engine.prepare(task)
        world.limit_collectives()  # the engine may have made groups of its own
        engine.check_prepared(task)
        engine.tune_process(budget.is_tight)

        timer = PhaseTimer(world.device)
        batcher = MicroBatcher(task, engine, budget, data.train.shortest(), int(data.train.tokens.max()))
        recorder_class = Recorder if task.records_measurements() else RedactingRecorder
        stopping = Stopping(
            config=config,
            task=task,
            state=state,
            callbacks=Callbacks(config.objects.callbacks or []),
            any_rank_has_callbacks=world.any(bool(config.objects.callbacks)),
            signal=StopSignal(),
            stop_file=self.folder.stop_file,
            deadline=self.started + config.run.max_seconds,
            pause_at=self.pause_at(schedule.total_steps),
        )
        inference = EngineInference(task, engine, batcher, timer, stopping)
        batches: BatchSource = TableSource(data.train, schedule, inference)
        if isinstance(data, StreamedData):
            batches = StreamSource(data, schedule.total_steps, inference, state.position)
        checkpointer = Checkpointer(self.folder, task, engine, batcher, description, self.folder_is_shared)
        recorder = recorder_class(state.totals, peak_flops(world.device) * world.size)
        return Trainer(
            config=config,
            task=task,
            batches=batches,
            batcher=batcher,
            engine=engine,
            inference=inference,
            evaluator=evaluator,
            checkpointer=checkpointer,
            state=state,
            stopping=stopping,
            votes=Votes(world, stopping, checkpointer, batcher),
            timer=timer,
            log=EventLog(recorder, task, batches, timer),
        )

    def _take_over_folder(self, trainer: Trainer, is_resumed: bool) -> None:
        """Until now, a failure has left the folder as it was. From now on, a signal means "save and stop"."""
        config, state = trainer.config, trainer.state
        self.cleanup.enter_context(handling(trainer.stopping.signal))
        resumed_state = state if is_resumed else None
        files = partial(_further_files, trainer, self.data, self.history)
        inherited = self.parent.events(state) if self.parent and self.world.is_main else []
        self.world.on_main(lambda: self.folder.start(config, resumed_state, self.run_id, files(), inherited))
        _announce(trainer)
        _warn_of_idle_ranks(trainer, float(self.data.train.tokens.mean()))
        if self.world.is_main:
            outputs = Outputs(config, self.folder, state, trainer.batches.total_steps)
            self.outputs = self.last_cleanup.enter_context(closing(outputs))
            trainer.log.recorder.sinks += [outputs, trainer.stopping.callbacks]
        trainer.log.recorder.sinks += self.sinks
        self.trainer = trainer

    def _report_finished(self) -> dict[str, Any]:
        summary = self.world.on_main(self.folder.summary)
        logger.info("This run has already finished, after %d updates. There is nothing to do.", summary["steps"])
        return summary

    def _record_failure(self, error: BaseException) -> None:
        if not self.has_lock:
            return
        with suppress(TrainingError):  # the disk may be full, and that error is the one to report
            if self.trainer is None or self.outputs is None:
                self.folder.note_failure_to_start(describe(error))
            else:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                self.outputs.finish(summarise(self.trainer, status) | {"error": describe(error)})


def complete_config(task: Task, grader: Grader | None, schedule: Schedule, is_new: bool) -> Config:
    """The last step in resolving the settings: two defaults that need the run's length and its test answers."""
    config = task.config
    task.config = config.replace(
        warmup_steps=fitting_warmup(config, schedule.total_steps) if is_new else config.optim.warmup_steps,
        max_new_tokens=grader.max_new_tokens if grader and grader.max_new_tokens else config.run.max_new_tokens,
    )
    return task.config


def _sources(task: Task) -> list[Source]:
    """Of all its pretrained models. That of the trained one comes last, so its commit counts if two share a name."""
    sources = [getattr(module, "source", None) for module in task.modules()]
    return [source for source in reversed(sources) if isinstance(source, Source)]


def _check_best_metric(trainer: Trainer) -> None:
    """Only an evaluation shows all names. A mistyped one must not wait for the first, which may be hours away."""
    task = trainer.task
    name = task.headline if trainer.config.run.best_metric else None
    known = [None, type(task).headline, *(metric.name for metric in trainer.evaluator.row_metrics)]
    if name not in known and not any(name in evaluation for evaluation in trainer.state.evaluations):
        result = trainer.evaluator.run(replace(trainer.inference, stopping=None))
        trainer.stopping.check_metric_names(result.metrics)


def _further_files(trainer: Trainer, data: Data, history: History) -> dict[str, bytes]:
    """What the output folder keeps beside the usual, by name."""
    files = history.files()
    for name, content in trainer.engine.files().items():
        files[name] = (to_json(content, indent=2) + "\n").encode()
    if data.held_out and trainer.task.records_measurements() and holds_out_whole_rows(data):
        files[HELD_OUT] = "".join(held_out_lines(data)).encode(errors="replace")
    return files


def _check_ranks_agree(world: World, fingerprints: dict[str, Any]) -> None:
    """Each rank has built its own objects, perhaps from an unseeded shuffle or initialisation."""
    by_rank = world.gather_lists([fingerprints])
    for rank, theirs in enumerate(by_rank):
        for name, fingerprint in by_rank[0].items():
            if theirs[name] != fingerprint:
                raise UsageError(
                    f"Ranks 0 and {rank} differ in the {name.replace('_', ' ')}. Give every rank the same model, "
                    "and all of the rows in the same order; trainloop divides them itself."
                )


def _announce(trainer: Trainer) -> None:
    config, batcher, budget = trainer.config, trainer.batcher, trainer.batcher.budget
    work = f"{get_number_of_params(trainer.task):,} parameters for {trainer.batches.total_steps} updates"
    hardware = f"{trainer.engine.name} on {trainer.engine.world.size} x {trainer.engine.world.device.type}"
    precision = "fp32" if config.hardware.mx == "no" else config.hardware.mx
    memory = f"{budget.tokens} tokens at a time"
    if batcher.may_recompute and budget.share_to_recompute(max(budget.tokens, batcher.longest_row)):
        memory += ", recomputing activations as memory requires"
    if budget.lean_above < batcher.longest_row:
        memory += f", and saving more on rows above {budget.lean_above} tokens"
    if group := trainer.engine.world.sequence_group:
        memory += f", each micro-batch split over {group.size} ranks"
    rows = config.batch.global_batch_size
    logger.info("Training %s of %d rows: %s, %s, %s.", work, rows, hardware, precision, memory)


def _warn_of_idle_ranks(trainer: Trainer, row_tokens: float) -> None:
    world, rows = trainer.engine.world, trainer.config.batch.global_batch_size
    tokens_per_rank = rows * row_tokens / world.size
    has_several_gpus = world.device.type == "cuda" and world.size > 1
    if rows < world.num_replicas:
        logger.warning("An update of %d rows leaves some ranks idle. Raise --global-batch-size to use them all.", rows)
    elif has_several_gpus and trainer.task.trains_on_stored_rows and tokens_per_rank < TOKENS_THAT_KEEP_A_GPU_BUSY:
        logger.warning(
            "Each GPU gets about %d tokens of an update. Under about %d, more GPUs add memory but no speed. Use fewer, "
            "or raise --global-batch-size to %d.",
            tokens_per_rank,
            TOKENS_THAT_KEEP_A_GPU_BUSY,
            math.ceil(TOKENS_THAT_KEEP_A_GPU_BUSY * world.size / row_tokens),
        )
