"""Moves training state between a backend and the output folder. All ranks call these together; rank 0 writes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainloop import __version__
from trainloop.checkpoints.card import model_card
from trainloop.checkpoints.folder import OutputFolder
from trainloop.checkpoints.format import Manifest, TensorReader, read_manifest, write_checkpoint, write_manifest
from trainloop.checkpoints.state import TrainState
from trainloop.errors import UsageError, abridge
from trainloop.model.memory import Budget
from trainloop.model.placement import full_shape
from trainloop.monitor.metrics import MetricsFile
from trainloop.optim import MOMENTS
from trainloop.update import Executor


class Saver:
    def __init__(self, folder: OutputFolder, executor: Executor, description: dict[str, Any]) -> None:
        """`description` holds the manifest's entries that stay the same through the run."""
        self.folder, self.executor, self.description = folder, executor, description
        self.task, self.backend, self.ranks = executor.task, executor.backend, executor.backend.ranks
        self.saved_step: int | None = None

    def save(self, state: TrainState, timed: bool) -> None:
        path = self.folder.checkpoint(state.step)
        manifest = self.description | {
            "trainloop_version": __version__,
            "timed": timed,
            "state": state.to_json(),
            "task": self.task.checkpoint_state(),
            "loss_scale": self.backend.loss_scale(),
            "layout": self._layout(),
            "budgets": self.backend.gather_lists([vars(self.executor.budget)]),
        }
        if self.ranks.is_main:
            MetricsFile(self.folder.metrics).sync()
            if state.step == self.saved_step:  # resumed to finish an evaluation; the tensors are the same
                write_manifest(path, read_manifest(path) | manifest)
            else:
                write_checkpoint(path, self._tensors(), manifest)
            scores = state.scores(self.task.headline, self.task.higher_is_better)
            self.folder.prune(scores, self.executor.config.num_checkpoints_to_keep)
        elif state.step != self.saved_step:
            deque(self._tensors(), maxlen=0)
        self.saved_step = state.step
        self.ranks.wait_for_everyone()

    @torch.no_grad()
    def restore(self, manifest: Manifest, state: TrainState) -> None:
        saved = self._open(state.step)
        if manifest["layout"] == self._layout():  # the same cuts too, or the last bits would differ
            self.executor.budget = Budget(**manifest["budgets"][self.ranks.rank])
        for name, parameter in self._trained().items():
            self.backend.write(parameter, None, saved[f"weight/{name}"])
        with torch.enable_grad():
            self.executor.create_optimizer_state()
        for name, parameter in self._trained().items():
            for moment in MOMENTS:
                self.backend.write(parameter, moment, saved[f"{moment}/{name}"])
        self.backend.restore_counters(state.step - state.skipped_updates, manifest["loss_scale"])
        self.saved_step = state.step

    def export(self, record: dict[str, Any]) -> None:
        """Exports the step that `record` names; an earlier one comes from its checkpoint."""
        earlier = self._open(record["step"]) if record["step"] != self.saved_step else None
        names = {parameter: name for name, parameter in self._trained().items()}
        weights = {}
        for parameter in self.task.exported_parameters():
            whole = (
                earlier[f"weight/{names[parameter]}"]
                if earlier and parameter in names
                else self.backend.read(parameter)
            )
            if self.ranks.is_main:
                weights[parameter] = whole.to("cpu", torch.float32).contiguous()
        if self.ranks.is_main:
            with self.folder.exporting(record) as draft:
                self.task.export(weights, draft)
                (draft / "README.md").write_text(model_card(record, draft), encoding="utf-8")
        self.ranks.wait_for_everyone()

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.task.named_parameters() if parameter.requires_grad}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """One whole tensor at a time, so that no rank ever holds all of the state."""
        for moment in (None, *MOMENTS):
            for name, parameter in self._trained().items():
                yield f"{moment or 'weight'}/{name}", self.backend.read(parameter, moment)

    def _open(self, step: int) -> TensorReader:
        saved = TensorReader(self.folder.checkpoint(step))
        found = {key.removeprefix("weight/"): shape for key, shape in saved.shapes.items() if key.startswith("weight/")}
        expected = {name: list(full_shape(parameter)) for name, parameter in self._trained().items()}
        differences = [
            f"{name} (saved: {found.get(name, 'none')}, needed: {expected.get(name, 'none')})"
            for name in sorted(found.keys() | expected.keys())
            if found.get(name) != expected.get(name)
        ]
        if differences:
            raise UsageError(
                f"{self.folder.checkpoint(step)} does not hold the parameters that this run trains: "
                f"{abridge(differences, 4)}. Use the model and the LoRA config that it was saved with."
            )
        return saved

    def _layout(self) -> dict[str, Any]:
        config = self.executor.config
        return {
            "backend": self.backend.name,
            "world_size": self.ranks.world_size,
            "device_memory_gib": round(self.backend.placement.memory / 2**30),
            "token_budget": config.token_budget,
        }
