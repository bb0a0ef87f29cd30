"""Scores models on the same test rows. For `evaluate` and `compare`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch

from trainloop.config.config import Config
from trainloop.config.files import HELD_OUT
from trainloop.config.groups import HardwareSettings
from trainloop.config.resolve import Surroundings, resolve
from trainloop.data.dataset import Data, Examples, load_part, name_test_sets, open_reader
from trainloop.data.encoding import encode_chunk
from trainloop.data.splits import as_held_out
from trainloop.evaluation.common_rows import Caveats, choose_rows
from trainloop.evaluation.settings import Candidate, config_to_score, for_task
from trainloop.evaluation.verdicts import Scored
from trainloop.exports.exported import Export
from trainloop.grading.row_metrics import Answer, RowMetric, measure, ratio
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.devices import check_precision, fastest_precision
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World, join_world
from trainloop.tasks.base import Task
from trainloop.tasks.causal import CausalTask, encoder_of
from trainloop.tasks.classes import build_unloaded
from trainloop.tasks.find import declared_directions, find_grader, fitted_to_rows
from trainloop.tasks.metrics import overall_and_by_set
from trainloop.training.evaluation import Evaluation, Evaluator
from trainloop.training.forgetting import GeneralText
from trainloop.training.inference import EngineInference
from trainloop.training.micro_batches import MicroBatcher
from trainloop.user_code import supervised

logger = logging.getLogger(__name__)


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


def flags_by_task(lead: Export, given: dict[str, Any], world: World) -> list[dict[str, Any]]:
    """The flags, once for each task that scores some of the test sets.

    Unless --task is given, a language model is scored as under lm on a set of which its own task can read no row.
    """
    if given.get("task") or lead.settings.get("task", "lm") == "lm":
        return [given]
    task = _build(config_to_score(Candidate.alone(lead), lead, given), world)
    if not isinstance(task, CausalTask):
        return [given]
    specs = task.config.data.test_path or []
    unread = [spec for spec in specs if not any(_readable_rows(task, spec))]
    if unread:
        as_lm = for_task("lm", given)
        other_task = _build(config_to_score(Candidate.alone(lead), lead, as_lm), world)
        unread = [spec for spec in unread if any(_readable_rows(other_task, spec))]
    if not unread:
        return [given]
    logger.info(
        "--task %s can read no row of %s, so --task lm scores those.", task.config.model.task, ", ".join(unread)
    )
    others = [spec for spec in specs if spec not in unread]
    return [given | {"test_path": others}, as_lm | {"test_path": unread}] if others else [as_lm]


def _readable_rows(task: Task, spec: str) -> Iterator[bool]:
    _, reader = open_reader(spec, "test", task.config, task.columns)
    encode = encoder_of(task).encode
    for number, (file, record) in enumerate(reader):
        batch, _ = encode_chunk([(number, file, reader.folder_of(file), record)], encode)
        yield len(batch) > 0


def _build(config: Config, world: World) -> Task:
    config = resolve(config, Surroundings(world.size, fastest_precision=fastest_precision(world.device)))
    check_precision(config.hardware.mx, world.device)
    return build_unloaded(config)


def prepare_evaluators(
    candidates: dict[str, Candidate], lead: Export, given: dict[str, Any], world: World, needs_metrics: bool
) -> tuple[dict[str, Evaluator], dict[str, Caveats]]:
    """One for each candidate, all on the same rows, and each test set's caveats. No weights are loaded."""
    tasks, tests = {}, {}
    for name, candidate in candidates.items():
        tasks[name], tests[name] = _open_tests(config_to_score(candidate, lead, given), world)
    histories = {candidate.run.name: candidate.run.history for candidate in candidates.values()}
    caveats = choose_rows(tests, histories, list(tasks.values())[-1].config.data)
    evaluators = {}
    for name, task in tasks.items():
        required = task.config.settings()["metrics"] if needs_metrics else None
        evaluators[name] = Evaluator(task, tests[name], find_grader(task, tests[name], required))
    return evaluators, caveats


def _open_tests(config: Config, world: World) -> tuple[Task, dict[str, Examples]]:
    task = _build(config, world)
    parts = []
    for spec in config.data.test_path or []:
        part = load_part(spec, "test", task.config, encoder_of(task))
        parts += as_held_out(part) if [file.name for file in part.files] == [HELD_OUT] else [part]
    tests = name_test_sets(parts)
    task, _ = fitted_to_rows(task, task.config, None, tests)
    return task, tests


def metrics_of(by_task: list[Scored]) -> dict[str, Any]:
    """One model's. Those without the name of a test set are over the sets of the first task."""
    metrics = dict(by_task[0].evaluation.metrics)
    if len(by_task) == 1:
        return metrics
    for scored in by_task:
        prefix = "" if len(scored.tests) > 1 else f"{next(iter(scored.tests))}/"
        of_sets = {prefix + name: value for name, value in scored.evaluation.metrics.items()}
        metrics |= {name: value for name, value in of_sets.items() if "/" in name}
    return metrics


@contextmanager
def loaded(task: Task, data: Data, world: World, total_steps: int = 0) -> Iterator[EngineInference]:
    """The task with its weights, whole on each rank. The token budget is for the training rows of `data`."""
    engine = Engine(task.config, world, total_steps, task.trained_model().hidden_size)
    with supervised(task.config.run.code_timeout), engine.session():
        torch.manual_seed(task.config.optim.seed)
        budget = task.load(engine.setup, data)
        engine.prepare(task)
        engine.tune_process(budget.is_tight)
        batcher = MicroBatcher(task, engine, budget, data.train.shortest(), int(data.train.tokens.max()))
        yield EngineInference(task, engine, batcher, PhaseTimer(world.device))


def score(evaluator: Evaluator, world: World, with_general_text: bool = False) -> Scored:
    tests = evaluator.tests
    rows = Examples([examples.parts[0] for examples in tests.values()])
    with loaded(evaluator.task, Data(rows, tests), world) as inference:
        result = evaluator.run(inference, with_losses=True)
        text = GeneralText.of(evaluator.task) if with_general_text else None
        general_loss = text.loss(inference) if text else None
    ratios = [name for losses in result.losses.values() for loss in losses[:1] for name in loss.ratios]
    return Scored(result, _metrics(evaluator, ratios), tests, general_loss, text.token_ids if text else ())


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
        scored[name] = Scored(Evaluation(values, [], [], [], by_set, {}), metrics, evaluator.tests)
    return scored


def _metrics(evaluator: Evaluator, ratios: Iterable[str]) -> list[RowMetric]:
    """The task's own and, for those that it lacks, plain ratios. They no longer count, so they hold on to no model."""
    directions = declared_directions(evaluator.task, evaluator.grader)
    metrics = {metric.name: replace(metric, count=lambda _: None) for metric in evaluator.row_metrics}
    for name in ratios:
        metrics.setdefault(name, RowMetric(name, lambda _: None, ratio, directions.get(name, True), name in directions))
    return list(metrics.values())
