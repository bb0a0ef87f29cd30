"""What a run asks of the model that it trains, whatever the objective."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainloop.data.example import Example
from trainloop.data.packing import pack
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget


class TrainedModel:
    """These defaults serve for modules that a task has built itself. `PretrainedModel` knows better."""

    sampled_tokens = 0  # by how many tokens a stored row may grow before it is trained on
    hidden_size: int = 1024  # its width, from which engines size their buffers
    can_split_rows = False  # whether its forward shares a micro-batch with the ranks of `setup.sequence_group`

    # Micro-batches. None of this changes a result.

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        """How many positions it runs for this micro-batch."""
        return sum(example.tokens for example in examples)

    def flops(self, examples: Sequence[Example]) -> float:
        """The arithmetic that training on this micro-batch needs, for the metrics; 0 if unknown."""
        return 0.0

    def recompute_activations(self, share: float) -> None:
        """From now on, use gradient checkpointing in this share of the layers."""

    def save_memory_above(self, tokens: int) -> bool:
        """From now on, use tiles and offloading in micro-batches of more tokens. Returns whether it can."""
        return False

    def load_fake(self, model: Any, setup: DeviceSetup) -> None:
        """Instead of loading, for a dry run. `model` is its first layers, with fake weights."""
        self.model = model

    # What a task's methods of these names start from.

    def encoding_key(self) -> dict[str, Any]:
        return {}

    def identity(self) -> dict[str, Any]:
        return {}

    def facts(self) -> dict[str, Any]:
        return {}

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return [(f"{example.tokens} tokens", False)]

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."
