"""The interface between the loop and an objective."""

import hashlib
import inspect
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainloop.checkpoints.exported import Export
from trainloop.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.files import Row
from trainloop.data.packing import pack
from trainloop.data.schedule import Schedule
from trainloop.model.estimate import ModelShape
from trainloop.model.memory import Budget
from trainloop.model.placement import Placement
from trainloop.tasks.gradient_rules import Batches, Passes, Sums, summed

# Applies a function to token sequences, in batches shared out over all ranks, and gives every rank all results.
Spread = Callable[[Callable[[list[list[int]]], Sequence[Any]], list[list[int]]], list[Any]]


class Task(nn.Module, ABC):
    """An objective: how a row is encoded, what it costs, and how the result is saved.

    The loop calls `encode` on every row, then `load`, and only then anything that needs weights.
    """

    headline: str = "eval_loss"  # the metric that ranks checkpoints
    higher_is_better: bool = False
    columns: Collection[str] = ()  # those that `encode` reads; they tell a table's header from a title above it
    hidden_size: int = 1024  # the model's width, from which backends size their buffers
    split_seed: int | None = None  # fixes the rows that --test-size holds out, whatever --seed is
    sums_in_evaluation: bool = True  # False if all metrics come from `assess_test_sets`
    is_private: bool = False  # if so, nothing measured on the training rows is recorded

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
            files = [Path(inspect.getfile(kind)) for kind in type(self).__mro__ if issubclass(kind, Task)]
            code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        except (OSError, TypeError):  # defined in a notebook, where it may change at any time
            code = uuid.uuid4().hex
        return self.config.encoding_settings() | {"task": [type(self).__name__, code]}

    def arrange_data(self, data: Data) -> Data:
        """Check, filter or add to the training rows as a whole."""
        return data

    def make_schedule(self, data: Data) -> Schedule:
        """Which rows form each update."""
        return Schedule(data.train.sizes, self.config)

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

    def accumulate_gradients(self, batches: Batches, passes: Passes) -> Sums:
        """Run this rank's micro-batches by one of `gradient_rules`."""
        return summed(batches, passes, lambda sums: sums["loss"] + sums.get("aux_loss", 0))

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        """Turn an update's total sums into what is logged, "loss" among it."""
        return {name: total / max(units, 1) for name, total in sums.items()}

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        """Turn an evaluation's total sums into its metrics."""
        return {f"eval_{name}": total / units for name, total in sums.items()}

    def assess_test_sets(self, tests: dict[str, Examples], spread: Spread) -> dict[str, Any]:
        """Further metrics that are no sums over rows, such as chrF or ranks. All ranks call it together."""
        return {}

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

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the trained weights, as JSON values."""
        return {}

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        """Called before training starts, with the checkpoint's `checkpoint_state` or, without one, None."""

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """The settings under which `trainloop evaluate` loads what this task exported."""
        return {"model_name": export.base_name, "init_adapter": export.adapter and str(export.folder)}

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."


def overall_and_by_set(measure: Callable[[list[Any]], dict[str, Any]], results: dict[str, list[Any]]) -> dict[str, Any]:
    """Metrics over all test sets' results and, if there are several sets, each one's as NAME/METRIC."""
    metrics = measure([result for each in results.values() for result in each])
    for name, each in results.items() if len(results) > 1 else []:
        metrics |= {f"{name}/{metric}": value for metric, value in measure(each).items()}
    return metrics
