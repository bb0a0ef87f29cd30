"""A task that trains one pretrained model, and leaves loading, memory and saving to it."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import MemoryModel
from trainloop.models.pretrained import PretrainedModel
from trainloop.tasks.base import Task


class PretrainedTask(Task):
    @property
    @abstractmethod
    def _trained(self) -> PretrainedModel:
        """One of its submodules."""

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | self._trained.encoding_key()

    def download(self) -> None:
        self._trained.source.download()

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self._trained.load(placement, data)
        return self._trained.choose_budget(self, placement, data)

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return self._trained.split(examples, budget, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        return self._trained.computed_tokens(examples)

    def flops(self, examples: Sequence[Example]) -> float:
        return self._trained.flops(examples)

    def recompute_activations(self, share: float) -> None:
        self._trained.recompute_activations(share)

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._trained.identity()

    def exported_parameters(self) -> list[nn.Parameter]:
        return self._trained.exported_parameters()

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        self._trained.export(weights, folder)

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return self._trained.show(example)

    def describe(self) -> dict[str, str]:
        return {"What trains": self._trained.what_trains}

    def memory_model(self, placement: DeviceSetup, data: Data | None) -> MemoryModel | None:
        return self._trained.memory_model(placement, data)

    def facts(self) -> dict[str, Any]:
        return self._trained.facts()
