"""Scores runs and their baselines for `trainloop compare`."""

import logging
from dataclasses import dataclass
from typing import Any, cast

from trainloop.config.tasks import spec_of
from trainloop.config.tasks.shared import AnswerSettings
from trainloop.evaluation.baselines import Group, group_by_baseline
from trainloop.evaluation.common_rows import Account
from trainloop.evaluation.comparison import Scored, Slices
from trainloop.evaluation.flags import BASE
from trainloop.evaluation.scoring import HasGuesses, flags_by_task, prepare_evaluators, score, score_guesses
from trainloop.evaluation.settings import own_test_rows, scored_like, task_to_score
from trainloop.evaluation.slices import find_slices
from trainloop.export.exported import Export
from trainloop.models.memory.allocator import release_memory
from trainloop.parallel.world import World
from trainloop.tasks.snapshots import open_model
from trainloop.training.evaluation import Evaluator

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ["exact_match", "f1"]


@dataclass
class Results:
    """Of the runs that share a baseline, under one task."""

    base_name: str  # as --json lists it
    base_label: str
    base: Scored
    runs: dict[str, Scored]
    guesses: list[Scored]
    accounts: dict[str, Account]  # by test set
    slices: dict[str, Slices]  # by test set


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
    groups = group_by_baseline(runs, named, baseline == BASE, lead, given)
    candidates = {name: candidate for group in groups for name, candidate in group.candidates.items()}
    if not given.get("test_path"):
        given = own_test_rows(models) | given

    prepared = []  # all of them first, so that a mistake shows before any model is scored
    required = given.get("metrics")
    for flags in flags_by_task(lead, given, world):
        task = task_to_score(lead, flags)
        defaults = _default_metrics(models, task) | (scored_like(named, task) if named else {})
        prepared.append(prepare_evaluators(candidates, lead, defaults | flags, world, required))
        required = None  # the other sets may be plain text
    tests = {name: rows for evaluators, _ in prepared for name, rows in evaluators[BASE].tests.items()}
    slices = find_slices(tests, slice_by, given.get("max_test_rows"))
    return [
        _score_group(group, evaluators, accounts, slices, world)
        for evaluators, accounts in prepared
        for group in groups
    ]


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


def _score_group(
    group: Group,
    evaluators: dict[str, Evaluator],
    accounts: dict[str, Account],
    slices: dict[str, Slices],
    world: World,
) -> Results:
    guesses = score_guesses(evaluators[group.base_name])
    is_untrained = bool(guesses) and cast(HasGuesses, evaluators[group.base_name].task).has_new_head
    scored = {}
    for name, candidate in group.candidates.items():
        logger.info("Scoring %s.", candidate.model.name)
        scored[name] = score(evaluators.pop(name), world)  # taken out, so that its model is freed
        release_memory()
    label, base = group.base_label, scored.pop(group.base_name)
    if is_untrained:  # it is only one more guess, and a weak one
        guesses[label] = base
        label, base = next(iter(guesses.items()))
    return Results(group.base_name, label, base, scored, list(guesses.values()), accounts, slices)
