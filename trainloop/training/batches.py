"""Where the loop gets each update from."""

from functools import partial
from typing import Any, Protocol

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.tasks.base import Update
from trainloop.training.inference import EngineInference


class BadData(UsageError):
    """All ranks raise it together, between two updates. So the run can be saved."""


class BatchSource(Protocol):
    """Update k must depend only on the data, the seed and the global batch size."""

    total_steps: int

    def get(self, step: int) -> Update:
        """All ranks call it together."""

    def prepare(self, step: int) -> None:
        """Do now what `get` will need and no weight affects. It talks to no other rank."""

    def position(self) -> dict[str, Any]:
        """What a resume needs besides the step to go on after the last `get`, as JSON values."""

    def epoch(self, step: int) -> int: ...

    def ends_epoch(self, step: int) -> bool: ...


class TableSource:
    """Rows that are all tokenised before training starts."""

    def __init__(self, examples: Examples, schedule: Schedule, inference: EngineInference) -> None:
        self.examples = examples
        self.schedule = schedule
        self.total_steps = schedule.total_steps
        self.inference = inference
        self.task = inference.task
        self.batcher = inference.batcher
        self._prepared: Update | None = None

    def get(self, step: int) -> Update:
        update = self._prepared
        if update is None or update.step != step:
            with self.inference.timer("data_time"):
                update = self._fetch(step)
        return update

    def prepare(self, step: int) -> None:
        if step <= self.total_steps and self.task.trains_on_stored_rows:
            self._prepared = self._fetch(step)
            self.batcher.prepare(self._prepared.local_examples)

    def position(self) -> dict[str, Any]:
        return {}

    def epoch(self, step: int) -> int:
        return self.schedule.epoch(step)

    def ends_epoch(self, step: int) -> bool:
        return self.schedule.ends_epoch(step)

    def _fetch(self, step: int) -> Update:
        rows = self.schedule.rows(step)
        rows_to_run = [row for row in rows if not self.examples.has_no_gradient[row]]
        return Update(
            step=step,
            local_examples=self.batcher.local_examples(self.examples, rows_to_run),
            global_num_rows=len(rows),
            global_num_targets=int(self.examples.units[rows].sum()),
            global_num_tokens=int(self.examples.tokens[rows].sum()),
            row_sources=partial(self._sources_of, rows),
            upcoming_examples=partial(self._examples_of, step + 1),
        )

    def _sources_of(self, rows: list[int]) -> list[str]:
        return [example.source for example in self.examples.fetch(sorted(rows))]

    def _examples_of(self, step: int) -> list[Example]:
        rows = self.schedule.rows(step) if step <= self.total_steps else []
        return self.batcher.local_examples(self.examples, rows)
