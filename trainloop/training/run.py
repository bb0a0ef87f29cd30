"""A run from start to end: join the other ranks, make the plan, build the trainer, train, and finish."""

import datetime
import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import TrainState
from trainloop.checkpoint.owned import locked
from trainloop.config.config import Config
from trainloop.config.files import HELD_OUT, START_PATHS
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.tasks.grpo import ROLLOUTS
from trainloop.data.dataset import Data
from trainloop.data.splits import held_out_lines, holds_out_whole_rows
from trainloop.errors import TrainingError, UsageError, describe
from trainloop.exports.history import History, history_of, history_of_new_run, start_paths_of_object
from trainloop.models.lora.guard import get_number_of_params
from trainloop.monitor.events import Sink, to_json
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.trackers import check_trackers
from trainloop.parallel.devices import check_precision, fastest_precision
from trainloop.parallel.engines.choice import choose_engine
from trainloop.parallel.environment import find_position
from trainloop.parallel.failures import failing_together
from trainloop.parallel.launch_settings import read_launch_settings
from trainloop.parallel.world import World, join_world
from trainloop.processes import StopSignal, handling
from trainloop.tasks.tools import ending_tool_processes
from trainloop.training.build import build
from trainloop.training.checkpointer import is_shared, newest_whole_checkpoint
from trainloop.training.finish import finish, summarise
from trainloop.training.in_place import ModelObject
from trainloop.training.loop import Trainer
from trainloop.training.outputs import Outputs
from trainloop.training.plan import Plan, make_plan
from trainloop.training.resume import Checkpoint, Parent
from trainloop.training.stopping import Callbacks, Stopping

logger = logging.getLogger(__name__)

TOKENS_THAT_KEEP_A_GPU_BUSY = 2000  # in an update. With fewer, it waits for the host to launch its kernels.


class Run:
    """One process's part in a run."""

    world: World
    plan: Plan
    model_object: ModelObject

    def __init__(
        self,
        config: Config,
        started: float,
        sinks: Sequence[Sink] = (),
        run_id: str | None = None,
        stop_file: Path | None = None,
    ) -> None:
        """`sinks` get every event, on every rank. `run_id` comes from a supervisor that restarts failed ranks."""
        self.given = config
        self.started = started
        self.sinks = sinks
        self.run_id = run_id
        self.folder = OutputFolder(config.run.output_dir)
        self.stop_file = stop_file or self.folder.stop_file
        self.cleanup = ExitStack()
        self.last_cleanup = ExitStack()  # after a failure has been recorded
        self.has_lock = False
        self.outputs: Outputs | None = None  # on rank 0
        self.trainer: Trainer | None = None  # set once the folder is this run's

    def execute(self, train: Callable[[Trainer], str] | None = None) -> dict[str, Any]:
        """Returns the content of summary.json. `train` drives the trainer instead of its own method of that name."""
        if self.given.optim.find_lr:
            raise UsageError("--lr auto starts its own trials. Use `trainloop finetune` or trainloop.train for it.")
        position, hardware = find_position(), self.given.hardware
        configure_logging(is_main=position is None or position.rank == 0)
        launch = read_launch_settings(hardware)
        is_sharded = hardware.fsdp or launch.launcher_wants_fsdp or launch.deepspeed_file is not None
        self.world = join_world(hardware, needs_group=is_sharded)

        with closing(self.world), self.last_cleanup, ending_tool_processes(), self.cleanup:
            if self.run_id is None:  # a supervisor ends the other ranks itself
                self.cleanup.enter_context(failing_together(self.world, self._record_failure))
            if self.world.is_main:
                self.last_cleanup.enter_context(locked(self.folder.path))
                self.has_lock = True
            try:
                self.model_object = self.cleanup.enter_context(
                    ModelObject(self.given, self.folder.path, can_rewind=not is_sharded)
                )
                self.given = self.model_object.config
                return self._run(launch, train or Trainer.train)
            except BaseException as error:
                if self.run_id or self.world.size == 1:  # or `failing_together` does, once it knows the first error
                    self._record_failure(error)
                raise

    @property
    def got_ctrl_c(self) -> bool:
        return self.trainer is not None and signal.SIGINT in self.trainer.stopping.signal.received

    def _run(self, launch: Surroundings, train: Callable[[Trainer], str]) -> dict[str, Any]:
        world, folder = self.world, self.folder
        world.on_main(lambda: folder.check_usable(self.given))
        folder_is_shared = is_shared(folder, world)
        checkpoint, finished_at = self._find_checkpoint(folder_is_shared)
        trains_in_place = self.given.objects.model is not None
        if checkpoint is None and finished_at is not None:
            if trains_in_place:
                raise UsageError(
                    f"The run in {folder.path} has finished, and has no checkpoint for model=. Load its export."
                )
            return self._report_finished()

        self.model_object.name_base()
        self.plan = plan = self._make_plan(launch, checkpoint)
        state = TrainState(evaluation_done=not plan.config.run.eval_at_start)
        if checkpoint:
            state = checkpoint.first_state(plan.config, plan.to_json())
        stopping = self._stopping(plan, state)
        is_at_end = state.step >= plan.schedule.total_steps or stopping.evaluation_ends_run()
        has_finished = is_at_end and finished_at == state.step
        if has_finished and not trains_in_place:  # which must get the run's weights all the same
            return self._report_finished()

        trainer = self.cleanup.enter_context(build(plan, state, world, folder, folder_is_shared, stopping))
        self.model_object.begins(trainer.task.trained_model(), plan.history, trainer.engine.setup.sharded)
        if has_finished:
            return self._report_finished()
        self._take_over_folder(trainer)
        loop_started = time.perf_counter()
        status = train(trainer)
        return finish(trainer, plan.data, status, self.outputs, time.perf_counter() - loop_started)

    def _find_checkpoint(self, folder_is_shared: bool) -> tuple[Checkpoint | None, int | None]:
        """The one to go on from and, if the folder's run has finished, at which step."""
        if self.given.run.resume:
            manifest = newest_whole_checkpoint(self.folder.checkpoints, self.world, folder_is_shared)
            finished_at = self.world.on_main(lambda: self.folder.finished_step(has_checkpoint=manifest is not None))
            if manifest:
                return Checkpoint(self.folder.checkpoints[manifest["state"]["step"]], manifest), finished_at
            if finished_at is not None:
                return None, finished_at
            logger.info("%s has no checkpoint, so the run starts from step 0.", self.folder.path)
        return Parent.of(self.given) if self.given.run.start_from else None, None

    def _make_plan(self, launch: Surroundings, checkpoint: Checkpoint | None) -> Plan:
        world = self.world
        surroundings = replace(
            launch,
            world_size=world.size,
            device_type=world.device.type,
            fastest_precision=fastest_precision(world.device),
            today=world.on_main(lambda: datetime.date.today().isoformat()),
        )
        # What this machine lacks is found before the rows are read, which may take long.
        config = resolve(self.given, surroundings, checkpoint.settings_to_keep(self.given) if checkpoint else None)
        check_precision(config.hardware.mx, world.device)
        check_trackers(config.run.report_to or [])
        choose_engine(config.hardware, world.size)

        history = self._history_so_far(config, checkpoint)
        with world.main_first():  # the others then find the tokens in the cache
            return make_plan(self.given, surroundings, checkpoint, history)

    def _stopping(self, plan: Plan, state: TrainState) -> Stopping:
        callbacks = plan.config.objects.callbacks or []
        return Stopping(
            config=plan.config,
            ranking=plan.ranking,
            state=state,
            callbacks=Callbacks(callbacks),
            any_rank_has_callbacks=self.world.any(bool(callbacks)),
            signal=StopSignal(),
            stop_file=self.stop_file,
            deadline=self.started + plan.config.run.max_seconds,
        )

    def _history_so_far(self, config: Config, checkpoint: Checkpoint | None) -> History:
        """Rank 0 reads it for all, since the others may not see an earlier run's folder."""
        found = []
        if self.world.is_main and checkpoint and not checkpoint.is_parent:
            found = [history_of(str(checkpoint.folder))]
        elif self.world.is_main:
            found = [history_of_new_run(config)]
        return self.world.gather_lists(found)[0]

    def _take_over_folder(self, trainer: Trainer) -> None:
        """Until now, a failure has left the folder as it was. From now on, a signal means "save and stop"."""
        config, checkpoint, state = self.plan.config, self.plan.checkpoint, trainer.state
        self.cleanup.enter_context(handling(trainer.stopping.signal))
        resumed_state = state if checkpoint and not checkpoint.is_parent else None
        files = partial(_further_files, trainer, self.plan.data, self.plan.history)
        inherited = checkpoint.inherited_events(state) if checkpoint and self.world.is_main else []
        self.world.on_main(lambda: self.folder.start(config, resumed_state, self.run_id, files(), inherited))
        _announce(trainer)
        _warn_of_idle_ranks(trainer, float(self.plan.data.train.tokens.mean()))
        if self.world.is_main:
            outputs = Outputs(config, self.folder, state, trainer.batches.total_steps)
            self.outputs = self.last_cleanup.enter_context(closing(outputs))
            trainer.log.recorder.sinks += [outputs, trainer.stopping.callbacks]
            if ROLLOUTS in config.optional_outputs():
                trainer.log.write_rollouts = self.folder.write_rollouts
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


def _further_files(trainer: Trainer, data: Data, history: History) -> dict[str, bytes]:
    """What the output folder keeps beside the usual, by name."""
    files = history.files()
    if trainer.config.objects.model is not None:
        files[START_PATHS] = to_json(start_paths_of_object(trainer.config)).encode()
    for name, content in trainer.engine.files().items():
        files[name] = (to_json(content, indent=2) + "\n").encode()
    if data.held_out and trainer.task.records_measurements() and holds_out_whole_rows(data):
        files[HELD_OUT] = "".join(held_out_lines(data)).encode(errors="replace")
    return files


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
