"""Where the loop gets each update from: the rows of a table or a stream, or the episodes that are played on them."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.models.vision.model import VisionLanguageModel
from trainloop.tasks.base import Update
from trainloop.training.inference import EngineInference
from trainloop.training.replay import ReplayRows


class BadData(UsageError):
    """All ranks raise it together, between two updates. So the run can be saved."""


class BatchSource(ABC):
    """The rows of update k must depend only on the data, the seed and the global batch size."""

    def __init__(self, total_steps: int, inference: EngineInference) -> None:
        self.total_steps = total_steps
        self.inference = inference
        self.task = inference.task
        self.batcher = inference.batcher
        self.replay: ReplayRows | None = None
        self._step_read = 0

    def get(self, step: int) -> Update:
        """What to train on. All ranks call it together, and only once, whatever is retried afterwards."""
        if self._step_read != step:
            with self.inference.timer("data_time"):
                self._read_with_images(step)
        update = self._update()
        if self.replay:
            update = self.replay.added_to(update, self.inference)
        # GRPO and on-policy distillation play their episodes here. Most tasks train on the rows as they are.
        return self.task.make_examples(update, self.inference)

    def prepare(self, step: int) -> None:
        """Do now what `get` will need and no weight affects. It talks to no other rank."""
        if step > self.total_steps:
            return
        examples = self._read_with_images(step)
        if self.task.trains_on_stored_rows:
            self.batcher.prepare(examples)

    def _read_with_images(self, step: int) -> list[Example]:
        examples, model = self._read(step), self.batcher.model
        self._step_read = step
        if isinstance(model, VisionLanguageModel) and model.uses_images:
            model.prefetch([*examples, *self._peek(step + 1)])
        return examples

    @abstractmethod
    def _read(self, step: int) -> list[Example]:
        """This rank's part of the update."""

    @abstractmethod
    def _update(self) -> Update:
        """The one that was last read, with the counts of all ranks."""

    def _peek(self, step: int) -> list[Example]:
        """What `_read` will give, if that is known ahead."""
        return []

    def position(self) -> dict[str, Any]:
        """What a resume needs besides the step to go on after the last `get`, as JSON values."""
        return {}

    def epoch(self, step: int) -> int:
        return 1

    def ends_epoch(self, step: int) -> bool:
        return False


class TableSource(BatchSource):
    """Rows that are all tokenised before training starts."""

    def __init__(self, examples: Examples, schedule: Schedule, inference: EngineInference) -> None:
        super().__init__(schedule.total_steps, inference)
        self.examples = examples
        self.schedule = schedule

    def _read(self, step: int) -> list[Example]:
        rows = self.schedule.rows(step)
        self._last_read = Update(
            step=step,
            local_examples=self._local_examples(rows),
            global_num_rows=len(rows),
            global_num_targets=int(self.examples.units[rows].sum()),
            global_num_tokens=int(self.examples.tokens[rows].sum()),
            row_sources=partial(self._sources_of, rows),
        )
        return self._last_read.local_examples

    def _update(self) -> Update:
        return self._last_read

    def _peek(self, step: int) -> list[Example]:
        return self._local_examples(self.schedule.rows(step)) if step <= self.total_steps else []

    def _local_examples(self, rows: list[int]) -> list[Example]:
        rows_to_run = [row for row in rows if not self.examples.has_no_gradient[row]]
        return self.batcher.local_examples(self.examples, rows_to_run)

    def _sources_of(self, rows: list[int]) -> list[str]:
        return [example.source for example in self.examples.fetch(sorted(rows))]

    def epoch(self, step: int) -> int:
        return self.schedule.epoch(step)

    def ends_epoch(self, step: int) -> bool:
        return self.schedule.ends_epoch(step)
