"""The interface between the loop and an objective."""

import hashlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.defaults import Rules
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch
from trainloop.data.rows import Row
from trainloop.data.schedule import Schedule
from trainloop.grading.row_metrics import Answer, RowMetric, Table
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.model import Model, TrainedModel
from trainloop.monitor.rollouts import Rollout
from trainloop.parallel.world import World

Sums = dict[str, Tensor]
BatchFunction = Callable[[list[Any]], Sequence[Any]]  # one result for each item of its batch


@dataclass(frozen=True)
class Update:
    """What one rank runs for one optimiser step."""

    step: int
    local_examples: list[Example]
    global_num_rows: int
    global_num_targets: int  # what the summed loss is divided by: the `units` of all ranks' examples
    global_num_tokens: int = 0
    row_sources: Callable[[], list[str]] = list  # the files and lines of all ranks' rows
    measurements: dict[str, float] = field(default_factory=dict)  # of the whole update, for its event
    rollouts: list[Rollout] = field(default_factory=list)  # the episodes that all ranks have played for it

    def with_examples(self, examples: list[Example], inference: "Inference") -> Self:
        """With these in place of this rank's own. All ranks call it together, to add up their counts."""
        counts = {"targets": sum(each.units for each in examples), "tokens": sum(each.tokens for each in examples)}
        targets, tokens = map(int, inference.world.sum(counts).values())
        return replace(self, local_examples=examples, global_num_targets=targets, global_num_tokens=tokens)


class Inference(Protocol):
    """Runs a task's model without gradients, under any engine. All ranks must call its methods together."""

    @property
    def world(self) -> World: ...

    @property
    def budget(self) -> Budget: ...

    @property
    def total_steps(self) -> int: ...

    def micro_batches(self, update: Update) -> list[MicroBatch]:
        """The same ones that the loop will make of this update."""

    def forward(self, micro_batch: MicroBatch) -> Sums:
        """What the task's `collate` and `forward` make of it; zeros for a dummy."""

    def outputs_by_row(self, examples: Examples, count: int, name: str) -> list[tuple[Example, np.ndarray]]:
        """For each of the first `count` rows, its line of the tensor that the task's forward returns under `name`."""

    def map_over_ranks(self, function: BatchFunction, sequences: Sequence[Sized]) -> list[Any]:
        """Apply `function` to batches of the sequences, shared out over the ranks. Every rank gets all results.

        `function` may call the task's submodules directly.
        """

    def whole_weights(self, model: nn.Module) -> AbstractContextManager[bool]:
        """Gathers sharded weights once for many forwards, if they fit. It gives whether each rank has them all."""

    def map_on_this_rank(self, function: BatchFunction, batches: list[list[Any]], dummy: Any) -> list[Any]:
        """Each rank brings batches of its own. One that must keep in step with the others runs `dummy` meanwhile."""


@dataclass
class Grader:
    """Scores an answer to each test row. `trainloop compare` pairs those scores."""

    metrics: Sequence[RowMetric]
    answer: Callable[[str, Inference], list[Answer]]  # to the test set of this name; every rank gets all answers
    tables: Callable[[list[Answer]], list[Table]] = lambda answers: []  # for the report
    max_new_tokens: int | None = None  # if it has chosen that


class Task(nn.Module, ABC):
    """An objective: rows to examples, examples to sums, sums to metrics.

    `encode` runs on every row before `load`, so that bad data is found before any weights are read.
    """

    own_settings: type | None = None  # a dataclass, whose fields become flags
    rules_for_defaults: Rules | None = None  # for the rate and the batch, instead of those in the table of tasks
    columns: Collection[str] = ()  # those that `encode` reads; they tell a table's header from a title above it
    cache_key: str | None = None  # a version of `encode`; without one, a user's task is tokenised anew at each start
    headline: str = "eval_loss"  # the metric that ranks checkpoints
    higher_is_better: bool = False
    # Of its other metrics. One that is in neither is never called better or worse.
    metrics_to_maximise: Collection[str] = ()
    metrics_to_minimise: Collection[str] = ()
    sums_in_evaluation: bool = True  # False if all metrics come from `grader` and `corpus_metrics`
    split_seed: int | None = None  # fixes the rows that --test-size holds out, whatever --seed is
    # Whether the hooks leave an update's examples alone, and `split` and `collate` depend on nothing else.
    # Micro-batches are then made ahead, and a GPU's budget is measured on the longest rows.
    trains_on_stored_rows: bool = False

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

    # Rows

    def encoding_key(self) -> dict[str, Any]:
        """The settings and files that `encode` depends on, as JSON values. The token cache is keyed by them too."""
        return self.config.encoding_settings() | self.trained_model().encoding_key()

    def settings_for(self, train: Examples | None, tests: dict[str, Examples]) -> dict[str, Any]:
        """Settings that follow from the rows. A user's task is built again with them; a built-in one adopts them."""
        return {}

    def arrange_data(self, data: Data) -> Data:
        """Check, filter or add to the training rows as a whole."""
        return data

    def make_schedule(self, data: Data) -> Schedule:
        """Which rows form each update."""
        return Schedule.from_config(data.train.sizes, self.config)

    # Micro-batches

    def trained_model(self) -> TrainedModel:
        """Its first submodule that is one."""
        return next((child for child in self.children() if isinstance(child, TrainedModel)), TrainedModel())

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """Cut a rank's rows into micro-batches."""
        return self.trained_model().split(examples, budget, max_rows)

    # Hooks, for a loss that is no plain sum over stored rows.

    def make_examples(self, update: Update, inference: Inference) -> Update:
        """Once for each update. It may sample from the model, and return those samples to train on."""
        return update

    def prepare_step(self, update: Update, inference: Inference) -> Update:
        """Before the micro-batches, and again if memory runs out. It may run the model without gradients."""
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

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        """Further metrics that are no sums over rows, such as chrF or ranks. All ranks call it together."""
        return {}

    def grader(self, tests: dict[str, Examples]) -> Grader | None:
        """It is asked for before any weights are loaded."""
        return None

    def records_measurements(self) -> bool:
        """If not, no loss, token count or timing is written anywhere, and the export holds no test results."""
        return True

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """For people to read: pieces of text, each with whether it is scored."""
        return self.trained_model().show(example)

    def sample(self, example: Example) -> dict[str, str] | None:
        """Generate from a test row: "prompt", "generated" and "reference"."""
        return None

    # Saving

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged besides settings, data and trained weights, as JSON values."""
        name = self.config.model.task.rpartition(":")[2]  # as in --task, less the place of a user's file
        return {"task": name, "task_code": class_fingerprint(type(self))} | self.trained_model().identity()

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the trained weights, as JSON values."""
        return {}

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        """Called after `load`, with the checkpoint's `checkpoint_state` or, without one, None."""

    def exported_parameters(self) -> list[nn.Parameter]:
        model = self.trained_model()
        return model.exported_parameters() if isinstance(model, Model) else list(self.parameters())

    def facts(self) -> dict[str, Any]:
        """Anything to add to summary.json and to the export's record."""
        return self.trained_model().facts()


def class_fingerprint(task_class: type) -> str | None:
    """Of the user's classes behind a task, whatever they are called. None if there are none, or no source."""
    libraries = ("builtins", "abc", "torch", "trainloop")
    classes = [kind for kind in task_class.__mro__ if kind.__module__.partition(".")[0] not in libraries]
    try:
        source = "".join(map(inspect.getsource, classes))
    except (OSError, TypeError):
        return None
    for kind in classes:
        source = re.sub(rf"\b{kind.__name__}\b", "", source)
    return hashlib.sha256(source.encode()).hexdigest() if classes else None
