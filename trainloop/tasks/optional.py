"""What a task may change but mostly leaves alone, grouped by who asks for it."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from trainloop.config.config import Config
from trainloop.data.code_version import class_fingerprint, code_version
from trainloop.data.dataset import Data, Examples, Part
from trainloop.data.example import Example
from trainloop.data.io.files import Row
from trainloop.data.packing import pack
from trainloop.data.schedule import Schedule
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import MemoryModel
from trainloop.tasks.row_metrics import Answer, RowMetric, Table

if TYPE_CHECKING:
    from trainloop.training.inference import Inference


class DataOptions:
    """Asked while the data is loaded."""

    config: Config
    split_seed: int | None = None  # fixes the rows that --test-size holds out, whatever --seed is

    def encode_with_input(self, row: Row) -> Example | list[Example]:
        """`encode`, after which a kind of task may fill in `given`. Without it, only equal rows are alike."""
        return self.encode(row)  # type: ignore[attr-defined]

    def encoding_key(self) -> dict[str, Any]:
        """All that `encode` depends on besides the row, as JSON values. It keys the token cache."""
        return self.config.encoding_settings() | {"task": [type(self).__name__, code_version(type(self))]}

    def strata(self, part: Part) -> np.ndarray | None:
        """A class for each row, if --test-size is to keep the classes' shares."""
        return None

    def arrange_data(self, data: Data) -> Data:
        """Check, filter or add to the training rows as a whole."""
        return data

    def make_schedule(self, data: Data) -> Schedule:
        """Which rows form each update."""
        return Schedule.from_config(data.train.sizes, self.config)

    def download(self) -> None:
        """Fetch what `load` will read. Rank 0 does this first, so that the others find it cached."""


class MicroBatchOptions:
    """Asked while an update is cut to fit into memory. None of it changes the result."""

    hidden_size: int = 1024  # the model's width, from which engines size their buffers
    can_split_rows: bool = False  # whether its forward shares a micro-batch with the ranks of `setup.sequence_group`
    # Whether the hooks leave an update's examples alone, and `split` and `collate` depend on nothing else.
    # Micro-batches are then made ahead, and a GPU's budget is measured on the longest rows.
    trains_on_stored_rows: bool = False

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """Cut a rank's rows into micro-batches."""
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        """How many positions the model runs for this micro-batch."""
        return sum(example.tokens for example in examples)

    def flops(self, examples: Sequence[Example]) -> float:
        """The arithmetic that training on this micro-batch needs, for the metrics; 0 if unknown."""
        return 0.0

    def recompute_activations(self, share: float) -> None:
        """From now on, keep no activations for this share of the layers, and compute them again when needed."""


class ScoringOptions:
    """Asked by an evaluation that scores an answer to each test row. `trainloop compare` pairs those scores."""

    headline: str
    higher_is_better: bool
    row_metrics: Sequence[RowMetric] = ()
    unjudged_metrics: Collection[str] = ()  # neither more nor less of these is better

    @property
    def has_new_head(self) -> bool:
        """If so, the untrained model is no baseline, and the first of `guesses` takes its place."""
        return False

    def guesses(self, test_set: Examples) -> dict[str, list[Answer]]:
        """By name, ways to answer without reading the rows, with their `counts`. No weights are loaded."""
        return {}

    def prepare_tests(self, tests: dict[str, Examples]) -> None:
        """Before any weights are loaded. It may set `row_metrics`."""

    def answer_test_set(self, name: str, inference: "Inference") -> list[Answer]:
        """All ranks call it together, and all get every answer."""
        return []

    def prefers_higher(self, metric: str) -> bool:
        """`metric` may be that of one test set, as in NAME/METRIC."""
        name = metric.rpartition("/")[2]
        known = {row_metric.name: row_metric.higher_is_better for row_metric in self.row_metrics}
        known[self.headline.rpartition("/")[2]] = self.higher_is_better
        return known.get(name, "loss" not in name and name not in ("perplexity", "kl", "best_nll"))


class SavingOptions:
    """Asked for checkpoints and for the export."""

    config: Config

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged besides settings, data and trained weights, as JSON values."""
        name = self.config.model.task.rpartition(":")[2]  # as in --task, less the place of a user's file
        return {"task": name, "task_code": class_fingerprint(type(self))}

    def checkpoint_state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the trained weights, as JSON values."""
        return {}

    def restore_state(self, saved: dict[str, Any] | None, steps_left: int) -> None:
        """Called before training starts, with the checkpoint's `checkpoint_state` or, without one, None."""

    def exported_parameters(self) -> list[nn.Parameter]:
        assert isinstance(self, nn.Module)
        return list(self.parameters())

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """The settings under which `trainloop evaluate` loads what this task exported."""
        if export.adapter is None:
            return {"model_name": export.base_name, "init_adapter": None}
        return {"model_name": export.base_name, "revision": export.revision, "init_adapter": str(export.folder)}


class DisplayOptions:
    """Asked by `trainloop check`, the report, the summary and the model card."""

    def show(self, example: Example) -> list[tuple[str, bool]]:
        """The example as pieces of text, each with whether it is scored."""
        return [(f"{example.tokens} tokens", False)]

    def sample(self, example: Example) -> dict[str, str] | None:
        """Generate from a test row: "prompt", "generated" and "reference"."""
        return None

    def report_tables(self, answers: list[Answer]) -> list[Table]:
        """For the report, from the answers to all test sets."""
        return []

    def describe(self) -> dict[str, str]:
        """Further sections for `trainloop check`, by title."""
        return {}

    def memory_model(self, placement: DeviceSetup, data: Data | None) -> MemoryModel | None:
        """What `trainloop check` plans with. No weights are loaded."""
        return None

    def facts(self) -> dict[str, Any]:
        """Anything to add to summary.json and to the export's record."""
        return {}

    def card_sections(self) -> dict[str, dict[str, Any]]:
        """Figures by title, for the model card and the end of the log."""
        return {}

    def how_to_load(self, folder: Path) -> str:
        return f"The result is in {folder}."


class ReleasedNames:
    """Names that users' tasks were written against. Each is the default behind the name that the loop asks for."""

    is_private: bool = False

    def records_measurements(self) -> bool:
        """If not, no loss, token count or timing is written anywhere, and the export holds no test results."""
        return not self.is_private

    def assess_test_sets(self, tests: dict[str, Examples], spread: Callable[..., list[Any]]) -> dict[str, Any]:
        """As `corpus_metrics`, with `inference.map_over_ranks` as `spread`."""
        return {}

    def shape(self) -> None:
        """Nothing asks for this: `memory_model` needs no description of the model's shape."""
