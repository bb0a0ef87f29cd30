"""What a sweep must know of its runs before any trial starts. Finding it tokenises the rows, once for all trials."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.data.dataset import Examples
from trainloop.errors import UsageError
from trainloop.evaluation.comparison import LOSS, PERPLEXITY
from trainloop.parallel.environment import find_position
from trainloop.tasks.find import find_grader, prepare_task
from trainloop.training.run import complete_config

logger = logging.getLogger(__name__)

TestRows = dict[str, list[int]]  # by test set, the rows' numbers in the order in which they are scored


@dataclass
class Outline:
    config: Config  # with the defaults that the task, the model and the rows settle
    total_steps: int
    training_rows: int
    fingerprints: dict[str, Any]
    headline: str
    test_targets: dict[str, Counter[int]]  # by test set and row, what the row's loss is a mean over

    @property
    def test_rows(self) -> TestRows:
        return {name: list(by_row) for name, by_row in self.test_targets.items()}


def outline(config: Config, world_size: int = 1) -> Outline:
    if find_position() is not None:
        raise UsageError("Trials start their own processes. Use the `trainloop` command, without a launcher.")
    # The precision changes nothing of this, and asking a GPU for it would take up memory there.
    task, data = prepare_task(resolve(config, Surroundings(world_size, "bf16" if torch.cuda.is_available() else "no")))
    grader, schedule = find_grader(task, data.tests, config.settings()["metrics"]), task.make_schedule(data)
    config = complete_config(task, grader, schedule, is_new=True)
    targets = {name: _targets_by_row(examples) for name, examples in data.tests.items()}
    return Outline(config, schedule.total_steps, len(data.train), data.fingerprints(), task.headline, targets)


def _targets_by_row(examples: Examples) -> Counter[int]:
    targets = Counter[int]()
    for row, units in zip(examples.column("row").tolist(), examples.units.tolist(), strict=True):
        targets[row] += units
    return targets


def outline_trials(trials: Sequence[Config], scorings: Sequence[Config]) -> tuple[dict[str, Any], TestRows | None]:
    """The fingerprints of the data, and the rows to score if those are not simply all test rows."""
    found: dict[str, Outline] = {}

    def outline_once(config: Config) -> Outline:
        key = repr((config.model, config.task_groups))  # no other setting that may vary changes the rows
        if key not in found:
            found[key] = outline(config)
        return found[key]

    of_trials = list(map(outline_once, trials))
    try:
        of_scorings = list(map(outline_once, scorings))
    except UsageError as error:
        raise UsageError(f"All trials are scored under the sweep's own flags, without --vary. There, {error}") from None
    rows = _common_rows([*of_scorings, *of_trials])
    _refuse_losses_on_other_tokens(of_scorings, rows)
    return of_trials[-1].fingerprints, None if all(each.test_rows == rows for each in found.values()) else rows


def _common_rows(outlines: Sequence[Outline]) -> TestRows:
    """A setting that drops a row also changes the split, and then one trial may train on another's test rows."""
    common = {}
    for name, rows in outlines[0].test_rows.items():
        common[name] = [row for row in rows if all(row in each.test_targets.get(name, ()) for each in outlines)]
        if not common[name]:
            raise UsageError(f"The varied values leave no row of {name} that all trials hold out. Give a --test-path.")
        if len(common[name]) < len(rows):
            logger.warning(
                "%s: the varied values change which rows are test rows. Only the %d of %d that all trials share are "
                "scored. With a --test-path, no split can change.",
                *(name, len(common[name]), len(rows)),
            )
    return common


def _refuse_losses_on_other_tokens(outlines: Sequence[Outline], rows: TestRows) -> None:
    """Each model is run as it was trained, as in its own --prompt-format."""
    metric = outlines[0].headline
    targets = {tuple(each.test_targets[name][row] for name in rows for row in rows[name]) for each in outlines}
    if len(targets) > 1 and metric.rpartition("/")[2] in (LOSS.name, PERPLEXITY.name):
        raise UsageError(f"The trials' {metric} would be over other tokens. Name a --best-metric of their answers.")
