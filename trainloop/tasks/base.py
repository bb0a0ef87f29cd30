"""The interface between the loop and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.io.files import Row
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.tasks.optional import (
    DataOptions,
    DisplayOptions,
    MicroBatchOptions,
    ReleasedNames,
    SavingOptions,
    ScoringOptions,
)

if TYPE_CHECKING:
    from trainloop.training.inference import Inference

Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Update:
    """What one rank runs for one optimiser step."""

    step: int
    local_examples: list[Example]
    global_num_rows: int
    global_num_targets: int  # what the summed loss is divided by: the `units` of all ranks' rows
    filler: Example  # a short row, run at weight 0 whenever this rank has to keep in step with the others
    global_rows: Sequence[int] = ()  # their places in the training data
    upcoming_examples: Callable[[], list[Example]] = list  # this rank's in the next update, to prepare them ahead
    # For a task that makes its own examples:
    global_num_tokens: int | None = None  # if they are not those of the stored rows
    measurements: dict[str, float] = field(default_factory=dict)  # of the whole update, for its event
    samples: list[dict[str, Any]] = field(default_factory=list)  # for the report: "prompt", "generated" and "reward"


class Task(
    DataOptions, MicroBatchOptions, ScoringOptions, SavingOptions, DisplayOptions, ReleasedNames, nn.Module, ABC
):
    """An objective: rows to examples, examples to sums, sums to metrics. optional.py has what else it may change.

    `encode` runs on every row before `load`, so that bad data is found before any weights are read.
    """

    columns: Collection[str] = ()  # those that `encode` reads; they tell a table's header from a title above it
    headline: str = "eval_loss"  # the metric that ranks checkpoints
    higher_is_better: bool = False
    sums_in_evaluation: bool = True  # False if all metrics come from `corpus_metrics`

    def __init__(self, config: Config) -> None:
        """Load what `encode` needs, such as a tokenizer, but no weights."""
        super().__init__()
        self.config = config

    # Every task writes these.

    @abstractmethod
    def encode(self, row: Row) -> Example | list[Example]:
        """Raises BadRow for a row that the user must fix, and DropRow for one to leave out.

        A column that it does not read is reported as unused.
        """

    @abstractmethod
    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        """Load the weights as submodules, and say how large a micro-batch may be."""

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Any:
        """Make the argument of `forward`. Tensors in it are moved to the device."""

    @abstractmethod
    def forward(self, batch: Any) -> Sums:
        """Return sums over the micro-batch, never means, always under the same names.

        The loop minimises ("loss" + "aux_loss", if there is one) / the units of the whole update.
        In evaluation, "sequence_losses" may hold one sum per sequence, from which the report picks the worst rows.
        """

    @abstractmethod
    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        """Write the result, on one rank. `weights` holds the whole value of each of `exported_parameters`."""

    # Hooks, for a loss that is no plain sum over stored rows.

    def make_examples(self, update: Update, inference: "Inference") -> Update:
        """Once for each update. It may sample from the model, and return those samples to train on."""
        return update

    # If memory runs out, the update starts again here.

    def prepare_step(self, update: Update, inference: "Inference") -> Update:
        """Before the micro-batches. It may run the model on them without gradients, and add to their examples."""
        return update

    def after_backward(self) -> None:
        """After each micro-batch's backward pass."""

    def after_micro_batches(self) -> None:
        """After the last of them, before the gradients are reduced and clipped."""

    # Metrics

    def update_metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        """Turn an update's total sums into what is logged, "loss" among it."""
        return {name: total / max(units, 1) for name, total in sums.items()}

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        """Turn an evaluation's total sums into its metrics."""
        return {f"eval_{name}": total / units for name, total in sums.items()}

    def corpus_metrics(self, tests: dict[str, Examples], inference: "Inference") -> dict[str, Any]:
        """Further metrics that are no sums over rows, such as chrF or ranks. All ranks call it together."""
        return self.assess_test_sets(tests, inference.map_over_ranks)
