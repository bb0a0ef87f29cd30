"""Scores all trials alike: on the same rows, and in a task that is built from the settings that they share."""

import logging
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainloop.checkpoint.format import Ranking, read_manifest
from trainloop.checkpoint.tensors import open_for, trained_parameters
from trainloop.config.config import Config
from trainloop.config.flags import not_overruled
from trainloop.config.groups import ModelSettings
from trainloop.config.resolve import Surroundings
from trainloop.config.setting import names_in
from trainloop.config.tasks import settings_with, spec_of
from trainloop.config.tasks.shared import ReferenceSettings
from trainloop.data.dataset import Data, Examples
from trainloop.errors import UsageError
from trainloop.evaluation.bootstrap import Interval, groups_of, resampled
from trainloop.evaluation.scoring import loaded
from trainloop.evaluation.verdicts import LOSS, PERPLEXITY, Scored
from trainloop.exports.history import history_of
from trainloop.grading.row_metrics import METRICS_VERSION, CountTable, RowMetric
from trainloop.parallel.devices import fastest_precision
from trainloop.parallel.environment import find_position
from trainloop.parallel.world import join_world
from trainloop.tasks.find import find_grader
from trainloop.tasks.tools import ending_tool_processes
from trainloop.training.evaluation import Evaluation, Evaluator
from trainloop.training.plan import Plan, make_plan

logger = logging.getLogger(__name__)


TestRows = dict[str, list[int]]  # by test set, the rows' numbers in the order in which they are scored
# Besides those that define the score. A user's task may weigh its loss by its options.
_ALWAYS_SHARED = ("task_options", "reference_has_adapter")


# Before any trial starts: the rows that all are scored on


def plan_trial(config: Config, world_size: int = 1) -> Plan:
    if find_position() is not None:
        raise UsageError("Trials start their own processes. Use the `trainloop` command, without a launcher.")
    # The precision changes nothing of this, and asking a GPU for it would take up memory there.
    return make_plan(config, Surroundings(world_size, fastest_precision="bf16" if torch.cuda.is_available() else "no"))


def _test_targets(plan: Plan) -> dict[str, Counter[int]]:
    """By test set and row, what the row's loss is a mean over."""
    targets = {name: Counter[int]() for name in plan.data.tests}
    for name, examples in plan.data.tests.items():
        for row, units in zip(examples.column("row").tolist(), examples.units.tolist(), strict=True):
            targets[name][row] += units
    return targets


def _test_rows(plan: Plan) -> TestRows:
    return {name: list(by_row) for name, by_row in _test_targets(plan).items()}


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


# Scoring a trial's checkpoint


def scoring_settings(shared: dict[str, Any], varied: dict[str, Any]) -> dict[str, Any]:
    """Of the varied values it takes only those that say what the model is or how it is run, as lora_r and pooling."""
    spec = spec_of(shared.get("task", "lm"))
    of_the_model = set(names_in(ModelSettings, *spec.groups)) - set(names_in(*spec.training_only))
    of_the_model -= {*settings_with("defines_score"), *_ALWAYS_SHARED}
    own = {name: value for name, value in varied.items() if name in of_the_model}
    settings = not_overruled(shared, by=own) | own | {"num_samples": 0}
    if "init_adapter" in own and ReferenceSettings in spec.groups:  # or each trial's own start would be its reference
        reference = shared.get("reference_model") or shared.get("init_adapter")
        settings |= {"reference_model": reference, "reference_has_adapter": False}
    return settings


def evaluate_checkpoint(
    checkpoint: Path, config: Config, trained_on: Examples, rows: TestRows | None
) -> tuple[Ranking, Evaluator, Evaluation]:
    """`trained_on` are the trial's own rows, since those decide which tokens its adapter holds."""
    manifest = read_manifest(checkpoint)
    saved = manifest["settings"]
    config = config.replace(chat_date=saved["chat_date"], revision=saved["commits"].get(config.model.model_name))
    with closing(join_world(config.hardware, needs_group=False)) as world, ending_tool_processes():
        # Unless the trials differ in their rows, each knows the history that led to the split, even without its parent.
        history = None if rows else history_of(str(checkpoint))
        plan = make_plan(config, Surroundings(fastest_precision=fastest_precision(world.device)), history=history)
        task, tests, grader = plan.task, plan.data.tests, plan.grader
        if rows:
            tests = {name: _only(tests[name], rows[name]) for name in rows}
            grader = find_grader(task, tests, config.settings()["metrics"])
        evaluator = Evaluator(task, tests, grader)
        with loaded(task, Data(trained_on, tests), world, plan.schedule.total_steps) as inference:
            task.restore_state(manifest["task"], steps_left=0)
            weights = open_for(task, checkpoint)
            for key, parameter in trained_parameters(task).items():
                inference.engine.write_span(parameter, "weight", weights.whole("weight", key))
            return plan.ranking, evaluator, evaluator.run(inference, with_losses=True)


def _only(examples: Examples, rows: list[int]) -> Examples:
    """In the order of `rows`, since --max-test-rows takes the first."""
    (part,) = examples.parts
    part.positions = part.positions[np.isin(part.column("row"), rows)]
    places = {row: place for place, row in enumerate(rows)}
    part.positions = part.positions[np.argsort([places[row] for row in part.column("row")], kind="stable")]
    return Examples([part])


@dataclass
class Score:
    """All that is needed to set one trial against another, in a form that a file can hold."""

    steps: int
    is_finished: bool = False
    has_diverged: bool = False
    metric: str = ""
    value: float | None = None
    higher_is_better: bool = False
    # Empty for a metric that has no score for each row:
    rows: int = 0  # a checksum of the rows that were scored
    by_input: list[int] = field(default_factory=list)  # a checksum of the results of the rows that share each input
    resampled: list[float] = field(default_factory=list)  # its values on draws of rows that are the same for all trials
    definition: int = 1  # the first, which no file names

    @property
    def badness(self) -> float:
        if self.has_diverged or self.value is None:
            return math.inf
        return -self.value if self.higher_is_better else self.value

    def minus(self, other: "Score") -> Interval | None:
        """The paired 95% interval of the difference."""
        if not (self.resampled and other.resampled and self.rows == other.rows):
            return None
        differing = sum(own != theirs for own, theirs in zip(self.by_input, other.by_input, strict=True))
        return Interval.of(np.subtract(self.resampled, other.resampled), differing)


def score_of(steps: int, ranking: Ranking, evaluator: Evaluator, evaluation: Evaluation, prefers_loss: bool) -> Score:
    if prefers_loss and not evaluator.task.config.run.best_metric and LOSS.name in evaluation.metrics:
        ranking = Ranking(LOSS.name, higher_is_better=False)
    name = ranking.metric
    if not isinstance(value := evaluation.metrics.get(name), int | float):
        raise UsageError(f"The evaluation does not measure {name}. Name what ranks the trials with --best-metric.")
    if not math.isfinite(value):
        return Score(steps, has_diverged=True, metric=name)
    score = Score(
        steps, metric=name, value=value, higher_is_better=ranking.higher_is_better, definition=METRICS_VERSION
    )

    set_name, _, own_name = name.rpartition("/")
    scored, counts, inputs = Scored(evaluation, evaluator.row_metrics, evaluator.tests), [], []
    for each in [set_name] if set_name else evaluator.tests:
        by_row, inputs_by_row = scored.counts(each, own_name), scored.inputs(each)
        counts += [by_row[row] for row in sorted(by_row)]
        inputs += [inputs_by_row[row] for row in sorted(by_row)]
    if counts:
        known = {metric.name: metric for metric in (*evaluator.row_metrics, PERPLEXITY)}
        metric = known.get(own_name, RowMetric(own_name, LOSS.count))
        by_input: dict[int, list[object]] = {}
        for group, count in zip(groups_of(inputs), counts, strict=True):
            by_input.setdefault(group, []).append(count)
        score.rows, score.by_input = _checksum(inputs), list(map(_checksum, by_input.values()))
        score.resampled = resampled(metric, CountTable(counts), inputs).tolist()
    return score


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())
