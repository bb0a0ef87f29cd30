"""Moves training state between the engine and the output folder. All ranks call these together."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from trainloop import __version__
from trainloop.checkpoint.atomic import ASIDE, aside, explaining_write_errors, let_others_read, publishing
from trainloop.checkpoint.checkpoints import Checkpoints, Retention
from trainloop.checkpoint.exports import ExportFolder, write_record
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import Manifest, Ranking, TrainState, read_manifest, write_manifest
from trainloop.checkpoint.tensors import (
    Piece,
    as_piece,
    open_for,
    put_together,
    take_apart,
    trained_parameters,
    write_pieces,
)
from trainloop.errors import Diverged, Interrupted, TrainingError, UsageError, abridge
from trainloop.exports.card import CARD, model_card
from trainloop.models.device_setup import full_shape
from trainloop.models.memory.budget import Budget
from trainloop.monitor.events import MetricsFile
from trainloop.optim.optimizers import load_state
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World
from trainloop.tasks.base import Task
from trainloop.training.micro_batches import MicroBatcher

logger = logging.getLogger(__name__)


def _not_finite(key: str) -> Diverged:
    return Diverged(
        f"The weight {key} is no longer finite, so nothing more is saved or exported. Earlier checkpoints are "
        "whole. Go on from the last with --resume, --allow-changes and a lower --lr, or another --mx."
    )


@runtime_checkable
class HasCardSections(Protocol):
    def card_sections(self) -> dict[str, dict[str, Any]]:
        """Figures by title, for the model card and the end of the log."""


def card_sections(task: Task) -> dict[str, dict[str, Any]]:
    return task.card_sections() if isinstance(task, HasCardSections) else {}


def _deal_out(parameters: dict[str, nn.Parameter], ranks: int) -> dict[str, int]:
    """A rank for each whole parameter, so that all get about equally many elements."""
    loads, writers = [0] * ranks, {}
    for key in sorted(parameters, key=lambda key: -parameters[key].numel()):
        writers[key] = loads.index(min(loads))
        loads[writers[key]] += parameters[key].numel()
    return writers


class Checkpointer:
    def __init__(
        self,
        folder: OutputFolder,
        task: Task,
        ranking: Ranking,
        engine: Engine,
        batcher: MicroBatcher,
        description: dict[str, Any],
        folder_is_shared: bool,
    ) -> None:
        """`description` holds the manifest's entries that stay the same through the run."""
        self.folder_is_shared = folder_is_shared
        self.folder = folder
        self.task = task
        self.ranking = ranking
        self.engine = engine
        self.world = engine.world
        self.batcher = batcher
        self.description = description
        self.saved_step: int | None = None
        self._last_save = time.monotonic()

    @cached_property
    def _retention(self) -> Retention:
        return Retention(self.folder.checkpoints, self.task.config.run.num_checkpoints_to_keep, self.ranking)

    def is_overdue(self) -> bool:
        """By this rank's clock."""
        minutes = self.task.config.run.save_minutes
        return minutes > 0 and time.monotonic() - self._last_save > 60 * minutes

    def save(self, state: TrainState, timed: bool) -> None:
        path, optimizer = self.folder.checkpoints[state.step], self.engine.optimizer_spec
        manifest = self.description | {
            "trainloop_version": __version__,
            "timed": timed,
            "state": state.to_json(),
            "task": self.task.checkpoint_state(),
            "optimizer": {"name": optimizer.name, "state": list(optimizer.state_names)} | self._state_dict([]),
            "loss_scale": self.engine.loss_scale(),
            "layout": self._layout(),
            "budgets": self.world.gather_lists([vars(self.batcher.budget)]),
        }
        # It may have been resumed only to finish an evaluation.
        has_these_tensors = state.step == self.saved_step and not self.world.on_main(path.is_symlink)
        with explaining_write_errors(path):
            if self.world.is_main:
                self.folder.refuse_links([self.folder.checkpoints.path.name])
                MetricsFile(self.folder.metrics).sync()
            if not has_these_tensors:
                self._write(path, manifest)
            elif self.world.is_main:
                write_manifest(path, read_manifest(path) | manifest)
            if self.world.is_main:
                self._retention.add(state, timed)
        self.saved_step = state.step
        self.world.wait_for_everyone()
        self._last_save = time.monotonic()

    def has_unsaved_updates(self, state: TrainState) -> bool:
        return state.step > 0 and self.saved_step != state.step

    @contextmanager
    def saving_on_failure(self, state: TrainState) -> Iterator[None]:
        """A failure inside loses no training. Several ranks save ahead, since one that fails leaves the rest stuck."""
        has_unsaved_updates = self.has_unsaved_updates(state)
        if has_unsaved_updates and self.world.size > 1:
            self.save(state, timed=True)
        try:
            yield
        except Interrupted:
            raise
        except Exception:
            if has_unsaved_updates and self.world.size == 1:
                self.save(state, timed=True)
                self.say_how_to_go_on()
            raise

    def say_how_to_go_on(self) -> None:
        logger.info("Step %d is saved. Once the fault is mended, go on with --resume.", self.saved_step)

    def _write(self, path: Path, manifest: Manifest) -> None:
        """Rank 0 makes a draft, each rank writes its share into it, and rank 0 publishes it."""
        with publishing(path) if self.world.is_main else nullcontext():
            self.world.wait_for_everyone()
            files = self._write_share(path)
            if self.world.is_main:
                shapes = {key: list(full_shape(value)) for key, value in trained_parameters(self.task).items()}
                let_others_read(aside(path))
                write_manifest(aside(path), manifest | {"shapes": shapes, "files": files})

    def _write_share(self, path: Path) -> dict[str, Any]:
        """Returns the files of all ranks. If one rank fails, all do, but only once none is writing any more."""
        files, failure = {}, None
        try:
            with explaining_write_errors(path), self.world.deadline():
                files = write_pieces(aside(path), self._pieces(), self.world.rank)
        except TrainingError as error:
            if self.engine.shards_state and not self.folder_is_shared:  # the others are inside a collective
                raise
            failure = error
        self.world.wait_for_everyone()
        if failures := list(filter(None, self.world.gather_lists([failure]))):
            raise failures[0]
        return dict(self.world.gather_lists(list(files.items())))

    def _pieces(self) -> Iterator[Piece]:
        """What this rank saves."""
        engine, parameters = self.engine, trained_parameters(self.task)
        saves_own_shards = engine.shards_state and self.folder_is_shared
        writers = {} if saves_own_shards else _deal_out(parameters, self.world.size if self.folder_is_shared else 1)
        for key, parameter in parameters.items():
            kinds = ["weight", *engine.optimizer_spec.state_names_of(parameter)]
            if saves_own_shards:
                span = engine.span(parameter)
                tensors = {kind: engine.read_span(parameter, kind) for kind in kinds if span}
            else:
                span = range(full_shape(parameter).numel() if writers[key] == self.world.rank else 0)
                tensors = {kind: engine.read(parameter, kind) for kind in kinds}
            if not span:
                continue
            if not tensors["weight"].isfinite().all():  # such a checkpoint could push the last good one out
                raise _not_finite(key)
            yield Piece(key, span, {kind: tensor.cpu() for kind, tensor in tensors.items()})

        whole: list[Tensor] = []
        self._state_dict(whole)
        if self.world.is_main:
            yield from starmap(as_piece, enumerate(whole))

    def _state_dict(self, tensors: list[Tensor]) -> dict[str, Any]:
        if not self.engine.optimizer_spec.saves_state_dict:
            return {}
        return {"state_dict": take_apart(self.engine.optimizer.state_dict(), tensors)}

    def has_budget_in(self, manifest: Manifest | None) -> bool:
        """On the same layout a resume makes the same cuts, or the last bits would differ."""
        return manifest is not None and manifest["layout"] == self._layout()

    def restore_weights(self, manifest: Manifest, folder: Path) -> None:
        if self.has_budget_in(manifest):
            planned, self.batcher.budget = self.batcher.budget, Budget(**manifest["budgets"][self.world.rank])
            if self.batcher.budget.lean_above < planned.lean_above:  # memory has run out before
                self.batcher.model.save_memory_above(self.batcher.budget.lean_above)
        self._restore(folder, lambda _: ["weight"])

    def restore_optimizer(self, manifest: Manifest, folder: Path, state: TrainState) -> None:
        if (saved := manifest["optimizer"]["name"]) != self.engine.optimizer_spec.name:
            raise UsageError(f"The checkpoint holds the state of another optimiser, {saved}. Resume with that one.")
        if stored := manifest["optimizer"].get("state_dict"):
            load_state(self.engine.optimizer, put_together(stored, folder, list(manifest["files"])))
        else:
            self._restore(folder, self.engine.optimizer_spec.state_names_of)
            self.engine.set_step_count(state.step - state.skipped_updates)
        if manifest["loss_scale"]:
            self.engine.set_loss_scale(manifest["loss_scale"])
        if folder == self.folder.checkpoints[state.step]:
            self.saved_step = state.step

    @torch.no_grad()
    def _restore(self, folder: Path, kinds_of: Callable[[nn.Parameter], Sequence[str]]) -> None:
        saved = open_for(self.task, folder)
        for key, parameter in trained_parameters(self.task).items():
            if span := self.engine.span(parameter):
                for kind in kinds_of(parameter):
                    self.engine.write_span(parameter, kind, saved.read(kind, key, span))
        self.world.wait_for_everyone()  # reading may take one rank longer than a collective waits

    def export(self, record: dict[str, Any], from_step: int | None) -> None:
        """Exports the present weights, or those in the checkpoint of an earlier step."""
        earlier = None
        if from_step is not None and self.world.is_main:
            earlier = open_for(self.task, self.folder.checkpoints[from_step])
        keys = {parameter: key for key, parameter in trained_parameters(self.task).items()}
        weights = {}
        for parameter in self.task.exported_parameters():
            if from_step is None or parameter not in keys:
                whole = self.engine.read(parameter)
            elif earlier:
                whole = earlier.whole("weight", keys[parameter])
            else:
                continue
            if parameter in keys and not whole.isfinite().all():
                raise _not_finite(keys[parameter])
            if self.world.is_main:
                weights[parameter] = whole.to("cpu", torch.float32).contiguous()
        if self.world.is_main:
            with ExportFolder(self.folder.model).replacing() as draft:
                self.task.export(weights, draft)
                card = model_card(record, draft, card_sections(self.task))
                (draft / CARD).write_text(card, encoding="utf-8")
                write_record(draft, record)
        self.world.wait_for_everyone()

    def _layout(self) -> dict[str, Any]:
        return {
            "backend": self.engine.name,
            "world_size": self.world.size,
            "device_memory_gib": round(self.engine.setup.memory / 2**30),
            "token_budget": self.task.config.batch.token_budget,
        }


def is_shared(folder: OutputFolder, world: World) -> bool:
    """Whether the folder's path leads every rank to the same place."""
    if world.size == 1:
        return True
    probe = folder.path / world.on_main(lambda: _leave_probe(folder.path))
    unseen = world.any(not probe.exists())
    if world.is_main:
        probe.unlink()
    if unseen:
        logger.warning(
            "Not all ranks see %s, so rank 0 writes each checkpoint alone. That is slow, and resuming needs a copy "
            "of the folder on every node. Put --output-dir on a disk that the nodes share.",
            folder.path,
        )
    return not unseen


def _leave_probe(folder: Path) -> str:
    name = f"{ASIDE}probe-{uuid.uuid4().hex}"
    with explaining_write_errors(folder, then="run again"):
        (folder / name).touch()
    return name


def fault_in_checkpoint(checkpoints: Checkpoints, step: int, world: World, shared: bool) -> str | None:
    """The ranks divide the work, unless each has a copy of its own."""
    fault = checkpoints.fault_in(step, world.rank, world.size) if shared else checkpoints.fault_in(step)
    if fault and not shared:
        fault += f" in the copy of rank {world.rank}"
    world.wait_for_everyone()
    return next(filter(None, world.gather_lists([fault])), None)


def newest_whole_checkpoint(checkpoints: Checkpoints, world: World, shared: bool) -> Manifest | None:
    """None only if no checkpoint was ever published."""
    faults = []
    for step in reversed(world.on_main(checkpoints.steps)):
        fault = fault_in_checkpoint(checkpoints, step, world, shared)
        if fault is None:
            return read_manifest(checkpoints[step])
        faults.append(f"{checkpoints[step].name}: {fault}")
        logger.warning("The checkpoint %s is damaged: %s. Trying the one before.", checkpoints[step], fault)
    if faults:
        raise UsageError(
            f"Every checkpoint in {checkpoints.path} is damaged ({abridge(faults, separator='; ')}). "
            "Restore one from a backup, or start from step 0 with --overwrite instead of --resume."
        )
    return None
