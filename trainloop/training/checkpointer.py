"""Moves training state between the engine and the output folder. All ranks call these together; rank 0 writes."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainloop import __version__
from trainloop.checkpoint.atomic import explaining_write_errors
from trainloop.checkpoint.exports import replacing_export
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import Manifest, TensorReader, read_manifest, write_checkpoint, write_manifest
from trainloop.checkpoint.retention import Retention
from trainloop.checkpoint.state import TrainState
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.export.card import model_card
from trainloop.models.device_setup import full_shape
from trainloop.models.memory.budget import Budget
from trainloop.models.pretrained import PretrainedModel
from trainloop.monitor.metrics import MetricsFile
from trainloop.optim.adamw import MOMENTS
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.base import Task
from trainloop.training.micro_batches import MicroBatcher


def trained_parameters(task: Task) -> dict[str, nn.Parameter]:
    """By their keys in a checkpoint: a pretrained model's are `model.…`, under whatever name the task keeps it."""
    owners = [name for name, child in task.named_children() if isinstance(child, PretrainedModel)]
    names = {name: parameter for name, parameter in task.named_parameters() if parameter.requires_grad}
    keys: dict[str, nn.Parameter] = {}
    for name, parameter in names.items():
        owner, _, rest = name.partition(".")
        is_taken = rest in names or rest in keys
        keys[rest if owner in owners and not is_taken else name] = parameter
    return keys


def _refuse_if_not_finite(key: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise TrainingError(
            f"The weight {key} is no longer finite, so nothing more is saved or exported. Earlier checkpoints are "
            "whole. Go on from the last with --resume, --allow-changes and a lower --lr, or another --mx."
        )


class Checkpointer:
    def __init__(
        self, folder: OutputFolder, task: Task, engine: Engine, batcher: MicroBatcher, description: dict[str, Any]
    ) -> None:
        """`description` holds the manifest's entries that stay the same through the run."""
        self.folder = folder
        self.task = task
        self.engine = engine
        self.world = engine.world
        self.batcher = batcher
        self.description = description
        self.saved_step: int | None = None
        self._last_save = time.monotonic()

    @cached_property
    def _retention(self) -> Retention:
        limit = self.task.config.run.num_checkpoints_to_keep
        return Retention(self.folder.checkpoints, limit, self.task.headline, self.task.higher_is_better)

    def is_overdue(self) -> bool:
        """By the clock of any rank."""
        minutes = self.task.config.run.save_minutes
        return minutes > 0 and self.world.any(time.monotonic() - self._last_save > 60 * minutes)

    def save(self, state: TrainState, timed: bool) -> None:
        path = self.folder.checkpoints[state.step]
        manifest = self.description | {
            "trainloop_version": __version__,
            "timed": timed,
            "state": state.to_json(),
            "task": self.task.checkpoint_state(),
            "loss_scale": self.engine.loss_scale(),
            "layout": self._layout(),
            "budgets": self.world.gather_lists([vars(self.batcher.budget)]),
        }
        # It may have been resumed only to finish an evaluation.
        has_these_tensors = state.step == self.saved_step and not self.world.on_main(path.is_symlink)
        if self.world.is_main:
            self.folder.refuse_links([self.folder.checkpoints.path.name])
            with explaining_write_errors(path):
                MetricsFile(self.folder.metrics).sync()
                if has_these_tensors:
                    write_manifest(path, read_manifest(path) | manifest)
                else:
                    write_checkpoint(path, self._tensors(), manifest)
                self._retention.add(state, timed)
        elif not has_these_tensors:
            for _ in self._tensors():  # this rank only gives its shards
                pass
        self.saved_step = state.step
        self.world.wait_for_everyone()
        self._last_save = time.monotonic()

    @torch.no_grad()
    def restore_weights(self, manifest: Manifest, state: TrainState) -> None:
        saved = self._open(state.step)
        if manifest["layout"] == self._layout():  # the same cuts too, or the last bits would differ
            self.batcher.budget = Budget(**manifest["budgets"][self.world.rank])
        for key, parameter in trained_parameters(self.task).items():
            self.engine.write(parameter, None, saved[f"weight/{key}"])

    @torch.no_grad()
    def restore_optimizer(self, manifest: Manifest, state: TrainState) -> None:
        saved = self._open(state.step)
        for key, parameter in trained_parameters(self.task).items():
            for moment in MOMENTS:
                self.engine.write(parameter, moment, saved[f"{moment}/{key}"])
        self.engine.restore_counters(state.step - state.skipped_updates, manifest["loss_scale"])
        self.saved_step = state.step

    def export(self, record: dict[str, Any], from_step: int | None) -> None:
        """Exports the present weights, or those in the checkpoint of an earlier step."""
        earlier = None if from_step is None else self._open(from_step)
        keys = {parameter: key for key, parameter in trained_parameters(self.task).items()}
        weights = {}
        for parameter in self.task.exported_parameters():
            if earlier and parameter in keys:
                whole = earlier[f"weight/{keys[parameter]}"]
            else:
                whole = self.engine.read(parameter)
            if parameter in keys:
                _refuse_if_not_finite(keys[parameter], whole)
            if self.world.is_main:
                weights[parameter] = whole.to("cpu", torch.float32).contiguous()
        if self.world.is_main:
            with replacing_export(self.folder.model, record) as draft:
                self.task.export(weights, draft)
                card = model_card(record, draft, self.task.card_sections())
                (draft / "README.md").write_text(card, encoding="utf-8")
        self.world.wait_for_everyone()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """One whole tensor at a time, so that no rank ever holds all of the state."""
        for moment in (None, *MOMENTS):
            for key, parameter in trained_parameters(self.task).items():
                whole = self.engine.read(parameter, moment)
                if moment is None:  # such a checkpoint is of no use, and could push the last good one out
                    _refuse_if_not_finite(key, whole)
                yield f"{moment or 'weight'}/{key}", whole

    def _open(self, step: int) -> TensorReader:
        saved = TensorReader(self.folder.checkpoints[step])
        found = {key.removeprefix("weight/"): shape for key, shape in saved.shapes.items() if key.startswith("weight/")}
        expected = {key: list(full_shape(parameter)) for key, parameter in trained_parameters(self.task).items()}
        differences = [
            f"{key} (saved: {found.get(key, 'none')}, needed: {expected.get(key, 'none')})"
            for key in sorted(found.keys() | expected.keys())
            if found.get(key) != expected.get(key)
        ]
        if differences:
            raise UsageError(
                f"{self.folder.checkpoints[step]} does not hold the parameters that this run trains: "
                f"{abridge(differences, 4)}. Use the model and the LoRA config that it was saved with."
            )
        return saved

    def _layout(self) -> dict[str, Any]:
        return {
            "backend": self.engine.name,
            "world_size": self.world.size,
            "device_memory_gib": round(self.engine.setup.memory / 2**30),
            "token_budget": self.task.config.batch.token_budget,
        }
