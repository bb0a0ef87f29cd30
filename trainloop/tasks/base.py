"""The interface between the loop and an objective."""

import hashlib
import inspect
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainloop.config import ENCODING_SETTINGS, Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.files import Row
from trainloop.data.packing import pack
from trainloop.model.estimate import ModelShape
from trainloop.model.memory import Budget
from trainloop.model.placement import Placement


class Task(nn.Module, ABC):
    """An objective: how a row is encoded, what it costs, and how the result is saved.

    The loop calls `encode` on every row, then `load`, and only then anything that needs weights.
    """

    headline: ClassVar[str] = "eval_loss"  # the metric that ranks checkpoints
    higher_is_better: ClassVar[bool] = False
    columns: Collection[str] = ()  # those that `encode` reads; they tell a table's header from a title above it
    hidden_size: int = 1024  # the model's width, from which backends size their buffers

    def __init__(self, config: Config) -> None:
        """Check the settings, and load what `encode` needs. Load no weights yet."""
        super().__init__()
        self.config = config

    @abstractmethod
    def encode(self, row: Row) -> Example:
        """Raises BadRow for a row that the user must fix, and DropRow for one to leave out."""

    def encoding_key(self) -> dict[str, Any]:
        """All that `encode` depends on besides the row, as JSON values. It keys the token cache."""
        try:
            code = hashlib.sha256(Path(inspect.getfile(type(self))).read_bytes()).hexdigest()
        except (OSError, TypeError):  # defined in a notebook, where it may change at any time
            code = uuid.uuid4().hex
        return {name: getattr(self.config, name) for name in ENCODING_SETTINGS} | {"task": [type(self).__name__, code]}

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
        In evaluation, "sequence_losses" may hold one sum per sequence, from which the report picks the worst rows.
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

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """The example as pieces of text, each with whether it is scored."""
        return [(f"{example.tokens} tokens", False)]

    def sample(self, example: Example) -> dict[str, str] | None:
        """Generate from a test row: "prompt", "generated" and "reference"."""
        return None

    def describe(self) -> dict[str, str]:
        """Further sections for `trainloop check`, by title."""
        return {}

    def shape(self) -> ModelShape | None:
        """What `trainloop check` estimates memory from."""
        return None

    def facts(self) -> dict[str, Any]:
        """Anything to add to summary.json and to the export's record."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged besides settings, data and trained weights, as JSON values."""
        return {"the task": type(self).__name__}

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."
