"""`trainloop compare`: finds each run's baseline, scores both, and slices the test rows."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from trainloop.config.expressions import value_as_text
from trainloop.config.files import announce_judge
from trainloop.config.flags import read_config
from trainloop.config.schema import typed
from trainloop.config.setting import names_in
from trainloop.config.stored import BASE
from trainloop.config.tasks import spec_of
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.config.tasks.shared import AnswerSettings
from trainloop.data.dataset import Examples
from trainloop.data.rows import column_name, peek
from trainloop.errors import UsageError
from trainloop.evaluation.common_rows import Caveats
from trainloop.evaluation.judging import Judged, judge_set
from trainloop.evaluation.scoring import HasGuesses, flags_by_task, prepare_evaluators, score, score_guesses
from trainloop.evaluation.settings import (
    Candidate,
    config_to_score,
    names_test_rows,
    own_test_rows,
    scored_like,
    task_to_score,
    way_to_run,
)
from trainloop.evaluation.verdicts import Scored, Slices
from trainloop.exports.exported import Export
from trainloop.exports.history import start_of
from trainloop.models.integrity import export_holding
from trainloop.models.memory.allocator import release_memory
from trainloop.parallel.devices import setup_to_generate
from trainloop.parallel.world import World
from trainloop.tasks.judge.judges import Judge, open_judge
from trainloop.tasks.snapshots import open_model
from trainloop.training.evaluation import Evaluator

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ["exact_match", "f1"]
MOST_SLICES = 100
TOKENS_FOR_A_JUDGE = 512  # the default limit of an answer. One that is cut off would lose for that alone.

Group = dict[str, Candidate]  # a baseline, and then the runs that are compared with it; named as --json lists them


@dataclass
class Results:
    """Of the runs that share a baseline, under one task."""

    base_name: str  # as --json lists it
    base_label: str
    base: Scored
    runs: dict[str, Scored]
    guesses: list[Scored]
    caveats: dict[str, Caveats]  # by test set
    slices: dict[str, Slices]  # by test set
    judged: dict[str, Judged] = field(default_factory=dict)  # by test set


def score_runs(
    names: list[str], baseline: str | None, slice_by: str | None, given: dict[str, Any], world: World
) -> list[Results]:
    base_model = given.pop("model_name", None)

    def opened(name: str) -> Export:
        return open_model(name, base_model, given.get("trust_remote_code", False), given.get("task"))

    runs = {name: opened(name) for name in names}
    named = opened(baseline) if baseline and baseline != BASE else None
    models = _lead_first(list(runs.values()), named)
    lead = models[0]
    if named:
        groups = [_add_runs({BASE: Candidate(named, named, named, reference_is_baseline=True)}, runs)]
    else:
        groups = _group_by_baseline(runs, baseline == BASE, lead, given)
    candidates = {name: candidate for group in groups for name, candidate in group.items()}
    judge, given = _with_judge(lead, {} if names_test_rows(given) else own_test_rows(models), given)

    prepared = []  # all of them first, so that a mistake shows before any model is scored
    needs_metrics = bool(given.get("metrics"))
    for flags in flags_by_task(lead, given, world):
        task = task_to_score(lead, flags)
        defaults = _default_metrics(models, task) | (scored_like(named, task) if named else {})
        prepared.append(prepare_evaluators(candidates, lead, defaults | flags, world, needs_metrics))
        needs_metrics = False  # the other sets may be plain text
    tests = {name: rows for evaluators, _ in prepared for name, rows in evaluators[BASE].tests.items()}
    slices = _find_slices(tests, slice_by, given.get("max_test_rows"))
    if judge:
        _check_can_be_judged([evaluators[BASE] for evaluators, _ in prepared])

    results = []
    for evaluators, caveats in prepared:
        for group in groups:
            base_name = next(iter(group))
            label = named.name if named else _label_of(group[base_name].model)
            guesses = score_guesses(evaluators[base_name])
            is_untrained = bool(guesses) and cast(HasGuesses, evaluators[base_name].task).has_new_head
            scored = _score_group(group, evaluators, world)
            base = scored.pop(base_name)
            if is_untrained:  # it is only one more guess, and a weak one
                guesses[label] = base
                label, base = next(iter(guesses.items()))
            results.append(Results(base_name, label, base, scored, list(guesses.values()), caveats, slices))
    if judge and world.is_main:
        judge.load(setup_to_generate(world.device))
        for each in results:
            for name in each.base.tests:
                if judged := judge_set(judge, name, each.base, each.runs, each.slices[name]):
                    each.judged[name] = judged
        for name, run in runs.items():
            if "judge" in (run.settings.get("reward") or []):
                for caveats_of_set in (of_set for _, caveats in prepared for of_set in caveats.values()):
                    caveats_of_set.notes.append(f"{name} was trained to please a judge. Only another one is fair.")
    return results


def _with_judge(lead: Export, own_rows: dict[str, Any], given: dict[str, Any]) -> tuple[Judge | None, dict[str, Any]]:
    """Any judge, and the flags for the tasks. Of those only GRPO takes the judge's, for its reward."""
    path, file = read_config(given.get("config"), start_from=None)
    named = {name: value for name, value in (file | given).items() if name in names_in(JudgeSettings)}
    settings = JudgeSettings(**typed({name: value for name, value in named.items() if value is not None}))
    if not settings.judge:
        return None, own_rows | given
    if path and settings.judge_url and "judge_url" not in given:
        announce_judge(path, settings.judge_url)

    task = task_to_score(lead, given)
    if AnswerSettings not in spec_of(task).groups:
        raise UsageError(f"--task {task} keeps no answers for a judge to read. Drop --judge.")
    flags = own_rows | given | (vars(settings) if JudgeSettings in spec_of(task).groups else dict.fromkeys(named))
    if "max_new_tokens" not in given and not file.get("max_new_tokens"):
        flags["max_new_tokens"] = max(TOKENS_FOR_A_JUDGE, own_rows.get("max_new_tokens") or 0)
    return open_judge(settings, config_to_score(Candidate.alone(lead), lead, flags)), flags


def _check_can_be_judged(evaluators: list[Evaluator]) -> None:
    if not any(evaluator.row_metrics for evaluator in evaluators):
        raise UsageError("--judge has no answers to read, since no test row has a prompt. Give such a --test-path.")
    for name, examples in (item for evaluator in evaluators for item in evaluator.tests.items()):
        if examples.parts[0].statistics.images:
            raise UsageError(f"The rows of {name} show images, which a judge cannot see. Drop --judge.")


def _lead_first(runs: list[Export], baseline: Export | None) -> list[Export]:
    """All models. The lead is the first that the last run's task has trained."""
    models = [*runs, baseline] if baseline else runs
    trained = [run for run in runs if run.record] or [model for model in models if model.record] or runs
    task = trained[-1].settings.get("task")
    return sorted(models, key=lambda model: model.settings.get("task") != task)


def _default_metrics(models: list[Export], task: str) -> dict[str, Any]:
    if AnswerSettings not in spec_of(task).groups:
        return {}
    names = [name for model in models for name in model.settings.get("metrics") or []] or DEFAULT_METRICS
    return {"metrics": list(dict.fromkeys([*names, "tool_call"]))}  # it drops out without tools


def _score_group(group: Group, evaluators: dict[str, Evaluator], world: World) -> dict[str, Scored]:
    scored = {}
    for name, candidate in group.items():
        logger.info("Scoring %s.", candidate.model.name)
        scored[name] = score(evaluators.pop(name), world, with_general_text=True)  # popped, to free its model
        release_memory()
    return scored


# Baselines


def _group_by_baseline(runs: dict[str, Export], wants_bare: bool, lead: Export, given: dict[str, Any]) -> list[Group]:
    """Runs share a baseline only if it is the same model, and they run it in the same way."""
    trained = [name for name, run in runs.items() if run.record or run.adapter] or list(runs)[:1]
    groups: dict[str, Group] = {}
    for name in trained:
        run = runs[name]
        base = _bare_model(run) if wants_bare else _model_at_start(run, given.get("task"))
        key = repr([base.history.checksum or base.name, way_to_run(run, lead, task_to_score(lead, given))])
        if key not in groups:
            base_name = f"start of {name}" if groups else BASE
            groups[key] = {
                base_name: Candidate(base, run, base if wants_bare else run, reference_is_baseline=wants_bare)
            }
        _add_runs(groups[key], {name: run})
    first, *others = groups.values()
    without_a_start = {name: model for name, model in runs.items() if name not in trained}
    return [_add_runs(first, without_a_start), *others]


def _add_runs(group: Group, runs: dict[str, Export]) -> Group:
    """They get the baseline's reference model."""
    baseline = next(iter(group.values()))
    group |= {name: replace(baseline, model=run, run=run) for name, run in runs.items()}
    return group


def _label_of(base: Export) -> str:
    if not base.history.stages:
        return BASE
    path = Path(base.name)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else base.name


def _model_at_start(run: Export, task: str | None) -> Export:
    """`task` is the user's own, if they name it."""
    name = start_of(run.start_paths | {"model_name": None})
    if name is None:
        start = _base_of(run)
    elif Path(name).is_absolute() and not Path(name).exists():
        raise UsageError(f"{run.name} started from {name}, which is gone. Give that model, or another, as --baseline.")
    else:
        base_if_moved = run.base_name if run.adapter else run.given_base
        start = open_model(str(export_holding(Path(name))), base_if_moved, run.trust_remote_code, task)
    checksum = run.history.stages[-1].start_checksum if run.history.stages else None
    if checksum not in (None, start.history.checksum):
        raise UsageError(
            f"{run.name} started from {run.history.stages[-1].started_from}, which has changed since or is not at "
            "hand. Give that model, or another, as --baseline."
        )
    return start


def _bare_model(run: Export) -> Export:
    """The one that its first stage started from."""
    model = _base_of(run)
    for _ in run.history.stages:  # each has merged at most once
        if model.record:
            model = _base_of(model)
    return model


def _base_of(run: Export) -> Export:
    base = Export(run.started_from(), None, run.trust_remote_code)
    if not base.folder.exists():
        base.own_revision = run.revision
    return base


# --slice-by: the test rows that share each value of a column


def _find_slices(tests: dict[str, Examples], column: str | None, max_rows: int | None) -> dict[str, Slices]:
    """By test set. One that lacks the column has none."""
    if column is None:
        return {name: {} for name in tests}
    slices = {name: _slices_of(examples, column, max_rows) for name, examples in tests.items()}
    if not any(slices.values()):
        raise UsageError(f"--slice-by names {column!r}, which no test row has. Correct the name.")
    return slices


def _slices_of(examples: Examples, column: str, max_rows: int | None) -> Slices:
    (part,) = examples.parts
    slices: Slices = {}
    without_value = set()
    for number, _, row in part.read_again(max_rows):
        if value := value_as_text(peek(row, column_name(column))):
            slices.setdefault(f"{column}={value}", set()).add(number)
        else:
            without_value.add(number)
        if len(slices) > MOST_SLICES:
            raise UsageError(f"{part.name} has over {MOST_SLICES} values of {column!r}. Slice by a column with fewer.")
    slices = dict(sorted(slices.items()))
    return slices | {f"no {column}": without_value} if slices and without_value else slices
