"""Scores models on test rows, encoded as their training rows were. For `evaluate` and `compare`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import ENCODING_SETTINGS, DataSettings, HardwareSettings
from trainloop.config.migrations import with_implied_settings
from trainloop.config.outputs import HELD_OUT
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag, names_in
from trainloop.config.stored import run_settings
from trainloop.config.tasks import TASKS, settings_with, spec_of
from trainloop.data.dataset import Data, Examples, load_part, name_test_sets
from trainloop.data.seen import stored_inputs
from trainloop.errors import UsageError
from trainloop.evaluation.common_rows import Account, agree_on_rows
from trainloop.evaluation.comparison import Scored
from trainloop.export.exported import Export
from trainloop.grading.row_metrics import Answer, RowMetric, measure, ratio
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.devices import check_precision, fastest_precision
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World, join_world
from trainloop.tasks.base import Task
from trainloop.tasks.causal import encoder_of
from trainloop.tasks.classes import build_unloaded, find_task
from trainloop.tasks.find import declared_directions, fitted_to_rows
from trainloop.tasks.metrics import overall_and_by_set
from trainloop.tasks.reference import reference_to_evaluate
from trainloop.tasks.shared_settings import ReferenceSettings
from trainloop.training import evaluation
from trainloop.training.evaluation import Evaluator
from trainloop.training.inference import EngineInference
from trainloop.training.micro_batches import MicroBatcher

logger = logging.getLogger(__name__)


@runtime_checkable
class OpensItsExport(Protocol):
    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """What the task needs to load its export, besides the model's name and its adapter."""


@runtime_checkable
class HasGuesses(Protocol):
    """A task whose untrained model may be no baseline."""

    @property
    def has_new_head(self) -> bool:
        """If so, the first of `guesses` takes that model's place."""

    def guesses(self, test_set: Examples) -> dict[str, list[Answer]]:
        """By name, ways to answer without reading the rows, with their `counts`. No weights are loaded."""


def join_ranks(given: dict[str, Any]) -> World:
    """Each rank holds a whole model, and scores a share of the rows."""
    hardware = {name: given[name] for name in ("sequence_parallel", "collective_timeout") if name in given}
    world = join_world(HardwareSettings(**hardware), needs_group=False)
    configure_logging(world.is_main)
    return world


def own_test_rows(export: Export) -> dict[str, Any]:
    """The settings with which its run was evaluated."""
    folder = export.run_folder
    settings = run_settings(folder) if folder else {}
    names = ["max_test_rows", "test_sample"]
    if settings.get("metrics"):
        names.append("max_new_tokens")
    settings = with_implied_settings(settings)
    if folder and settings.get("test_size") and (folder / HELD_OUT).is_file():
        return {name: settings.get(name) for name in names} | {"test_path": [str(folder / HELD_OUT)]}
    if settings.get("test_path") and not settings["test_path"][0].startswith("<"):  # or they were a Python object
        return {name: settings.get(name) for name in (*names, "test_path", "sheet", "encoding", "skip_bad_rows")}
    raise UsageError(f"{export.name} has no test rows of its own. Give the rows to score with --test-path.")


def config_to_score(export: Export, given: dict[str, Any], model: Export | None = None) -> Config:
    """What is not `given` comes from the run that wrote the export. `model` is scored in its place."""
    model = model or export
    task_name = given.get("task") or export.settings.get("task") or "lm"
    if task_name not in TASKS and not given.get("task"):  # a downloaded model must not choose the code that runs
        raise UsageError(f"This model was trained with a task of its own, {task_name}. Name it with --task.")
    spec = spec_of(task_name)
    inherited = [*ENCODING_SETTINGS, "mx"]
    if model.adapter:
        inherited.append("load_in_4bit")
    if task_name == export.settings.get("task"):
        inherited += names_in(*(group for group in spec.groups if group not in spec.training_only))
    task_class = find_task(spec.class_path or task_name)
    to_load: dict[str, Any] = {}
    for each in (export, model):
        to_load |= each.settings_to_load()
        if ReferenceSettings in spec.groups:
            to_load |= reference_to_evaluate(each)
        if issubclass(task_class, OpensItsExport):
            to_load |= task_class.settings_to_evaluate(each)
    trained = export.settings | {"long_rows": with_implied_settings(export.settings).get("long_rows")}
    fallback = {name: trained.get(name) for name in inherited if name not in (*spec.refuses, *to_load)}
    if fallback.get("load_in_4bit"):
        fallback["quantize_experts"] = with_implied_settings(export.settings)["quantize_experts"]
    template = export.folder / "chat_template.jinja"
    has_one_template = template.is_file() and not (export.folder / "additional_chat_templates").exists()
    if model is not export and export.record.get("chat") and has_one_template:
        fallback["chat_template"] = str(template)
    config = config_from_dict(to_load | given | {"task": task_name}, fallback, required=())
    for name, value in config.settings_with("defines_score").items():
        if name in settings_with("names_code") and export.record.get("settings", {}).get(name) and not value:
            raise UsageError(f"{export.name} was trained with a {flag(name)}. No export brings code, so name it again.")
    return config


def open_tests(config: Config, world: World) -> tuple[Task, dict[str, Examples]]:
    """No weights are loaded."""
    config = resolve(config, Surroundings(world.size, fastest_precision(world.device)))
    check_precision(config.hardware.mx, world.device)
    task = build_unloaded(config)
    key, specs = task.encoding_key(), config.data.test_path or []
    parts = [load_part(spec, "test", config, encoder_of(task), key, task.columns) for spec in specs]
    tests = name_test_sets(parts)
    return fitted_to_rows(task, None, tests, build_unloaded), tests


def choose_rows(
    tests: dict[str, dict[str, Examples]], exports: dict[str, Export], settings: DataSettings
) -> dict[str, Account]:
    """`tests` holds each model's test sets, which this narrows down. `exports` are those models that were trained."""
    training_inputs = {}
    for name, export in exports.items():
        if (inputs := stored_inputs(export.run_folder)) is not None:
            training_inputs[name] = inputs
        elif export.record:
            logger.warning("%s comes without hashes of its training rows, so test rows among those are scored.", name)
    accounts = {}
    for set_name in next(iter(tests.values())):
        parts = {name: sets[set_name].parts[0] for name, sets in tests.items()}
        accounts[set_name] = agree_on_rows(parts, training_inputs, settings)
        for name, part in parts.items():
            tests[name][set_name] = Examples([part])
    return accounts


def score(evaluator: Evaluator, world: World) -> Scored:
    task, tests = evaluator.task, evaluator.tests
    rows = Examples([examples.parts[0] for examples in tests.values()])
    engine = Engine(task.config, world, total_steps=0, hidden_size=task.trained_model().hidden_size)
    with engine.session():
        budget = task.load(engine.setup, Data(rows, tests))  # the budget is for these rows
        engine.prepare(task)
        engine.tune_process(budget.is_tight)
        batcher = MicroBatcher(task, engine, budget, rows.shortest(), int(rows.tokens.max()))
        result = evaluator.run(EngineInference(task, engine, batcher, PhaseTimer(world.device)), with_losses=True)
    ratios = [name for losses in result.losses.values() for loss in losses[:1] for name in loss.ratios]
    return Scored(result, _metrics(evaluator, ratios), tests)


def score_guesses(evaluator: Evaluator) -> dict[str, Scored]:
    """By name, how the task's ways to answer without a model do. Most tasks have none."""
    if not isinstance(evaluator.task, HasGuesses):
        return {}
    answers: dict[str, dict[str, list[Answer]]] = {}
    for set_name, examples in evaluator.tests.items():
        for name, of_set in evaluator.task.guesses(examples).items():
            answers.setdefault(name, {})[set_name] = of_set
    scored = {}
    for name, by_set in answers.items():
        metrics = _metrics(evaluator, next(iter(by_set.values()))[0].counts)
        values = overall_and_by_set(partial(measure, metrics), by_set)
        scored[name] = Scored(evaluation.Evaluation(values, [], [], [], by_set, {}), metrics, evaluator.tests)
    return scored


def _metrics(evaluator: Evaluator, ratios: Iterable[str]) -> list[RowMetric]:
    """The task's own and, for those that it lacks, plain ratios. They no longer count, so they hold on to no model."""
    directions = declared_directions(evaluator.task, evaluator.grader)
    metrics = {metric.name: replace(metric, count=_no_counts) for metric in evaluator.row_metrics}
    for name in ratios:
        metrics.setdefault(name, RowMetric(name, _no_counts, ratio, directions.get(name, True), name in directions))
    return list(metrics.values())


def _no_counts(answer: Answer) -> None:
    return None
