"""What a sweep must know of its runs before any trial starts. Finding it tokenises the rows, once for all trials."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.resolve import Surroundings
from trainloop.data.dataset import Examples
from trainloop.errors import UsageError
from trainloop.evaluation.verdicts import LOSS, PERPLEXITY
from trainloop.parallel.environment import find_position
from trainloop.training.plan import Plan, make_plan

logger = logging.getLogger(__name__)

TestRows = dict[str, list[int]]  # by test set, the rows' numbers in the order in which they are scored


def plan_trial(config: Config, world_size: int = 1) -> Plan:
    if find_position() is not None:
        raise UsageError("Trials start their own processes. Use the `trainloop` command, without a launcher.")
    # The precision changes nothing of this, and asking a GPU for it would take up memory there.
    return make_plan(config, Surroundings(world_size, fastest_precision="bf16" if torch.cuda.is_available() else "no"))


def _test_targets(plan: Plan) -> dict[str, Counter[int]]:
    """By test set and row, what the row's loss is a mean over."""
    return {name: _targets_by_row(examples) for name, examples in plan.data.tests.items()}


def _test_rows(plan: Plan) -> TestRows:
    return {name: list(by_row) for name, by_row in _test_targets(plan).items()}


def _targets_by_row(examples: Examples) -> Counter[int]:
    targets = Counter[int]()
    for row, units in zip(examples.column("row").tolist(), examples.units.tolist(), strict=True):
        targets[row] += units
    return targets


def outline_trials(trials: Sequence[Config], scorings: Sequence[Config]) -> tuple[dict[str, Any], TestRows | None]:
    """The fingerprints of the data, and the rows to score if those are not simply all test rows."""
    found: dict[str, Plan] = {}

    def plan_once(config: Config) -> Plan:
        key = repr((config.model, config.task_groups))  # no other setting that may vary changes the rows
        if key not in found:
            found[key] = plan_trial(config)
        return found[key]

    of_trials = list(map(plan_once, trials))
    try:
        of_scorings = list(map(plan_once, scorings))
    except UsageError as error:
        raise UsageError(f"All trials are scored under the sweep's own flags, without --vary. There, {error}") from None
    rows = _common_rows([*of_scorings, *of_trials])
    _refuse_losses_on_other_tokens(of_scorings, rows)
    return of_trials[-1].data.fingerprints(), None if all(_test_rows(each) == rows for each in found.values()) else rows


def _common_rows(plans: Sequence[Plan]) -> TestRows:
    """A setting that drops a row also changes the split, and then one trial may train on another's test rows."""
    common, targets = {}, list(map(_test_targets, plans))
    for name, rows in _test_rows(plans[0]).items():
        common[name] = [row for row in rows if all(row in each.get(name, ()) for each in targets)]
        if not common[name]:
            raise UsageError(f"The varied values leave no row of {name} that all trials hold out. Give a --test-path.")
        if len(common[name]) < len(rows):
            logger.warning(
                "%s: the varied values change which rows are test rows. Only the %d of %d that all trials share are "
                "scored. With a --test-path, no split can change.",
                *(name, len(common[name]), len(rows)),
            )
    return common


def _refuse_losses_on_other_tokens(plans: Sequence[Plan], rows: TestRows) -> None:
    """Each model is run as it was trained, as in its own --prompt-format."""
    metric = plans[0].ranking.metric
    targets = {tuple(each[name][row] for name in rows for row in rows[name]) for each in map(_test_targets, plans)}
    if len(targets) > 1 and metric.rpartition("/")[2] in (LOSS.name, PERPLEXITY.name):
        raise UsageError(f"The trials' {metric} would be over other tokens. Name a --best-metric of their answers.")
