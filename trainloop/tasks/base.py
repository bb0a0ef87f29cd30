"""The interface between the loop and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.packing import pack
from trainloop.data.readers import Row
from trainloop.model.memory import Budget
from trainloop.model.placement import Placement


class Task(nn.Module, ABC):
    """An objective: how a row is encoded, what it costs, and how the result is saved.

    The loop calls `encode` on every row, then `load`, and only then anything that needs weights.
    """

    headline: ClassVar[str] = "eval_loss"  # the metric that ranks checkpoints
    higher_is_better: ClassVar[bool] = False
    hidden_size: int = 1024  # the model's width, from which backends size their buffers

    def __init__(self, config: Config) -> None:
        """Check the settings, and load what `encode` needs. Load no weights yet."""
        super().__init__()
        self.config = config

    @abstractmethod
    def encode(self, row: Row) -> Example:
        """Raises BadRow for a row that the user must fix, and DropRow for one to leave out."""

    @abstractmethod
    def encoding_key(self) -> dict[str, Any]:
        """All that `encode` depends on besides the row, as JSON values. It keys the token cache."""

    def download(self) -> None:
        """Fetch what `load` will read. Rank 0 does this first, so that the others find it cached."""

    @abstractmethod
    def load(self, placement: Placement, data: Data) -> Budget:
        """Load the weights as submodules, and say how large a micro-batch may be."""

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """Cut a rank's rows into micro-batches."""
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        """How many positions the model runs for this micro-batch."""
        return sum(example.tokens for example in examples)

    def flops(self, examples: Sequence[Example]) -> float:
        """The arithmetic that training on this micro-batch needs, for the metrics; 0 if unknown."""
        return 0.0

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Any:
        """Make the argument of `forward`. Tensors in it are moved to the device."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return sums over the micro-batch, never means, always under the same names.

        The loop minimises ("loss" + "aux_loss", if there is one) / the units of the whole update.
        """

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        """Turn an evaluation's total sums into its metrics."""
        return {f"eval_{name}": total / units for name, total in sums.items()}

    def recompute_activations(self, share: float) -> None:
        """From now on, keep no activations for this share of the layers, and compute them again when needed."""

    def exported_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    @abstractmethod
    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        """Write the result, on one rank. `weights` holds the whole value of each of `exported_parameters`."""

    def facts(self) -> dict[str, Any]:
        """Anything to add to summary.json."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged besides settings, data and trained weights, as JSON values."""
        return {}

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."
