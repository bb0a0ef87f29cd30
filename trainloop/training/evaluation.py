"""Evaluation: sums over every test row, each counted once, gathered from all ranks."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.seen import count_seen
from trainloop.grading.row_metrics import Answer, RowMetric, Table, measure
from trainloop.tasks.base import Grader, Sums, Task
from trainloop.tasks.metrics import SEQUENCE_RATIOS, overall_and_by_set
from trainloop.training.inference import EngineInference
from trainloop.training.micro_batches import Totals

WORST_ROWS = 8
SHOWN_CHARACTERS = 1200
MICRO_BATCHES_BETWEEN_CHECKS = 8  # so that a request to stop is heard within seconds

Ratios = dict[str, list[float]]  # by metric, a numerator and a denominator
RowLosses = list[tuple[float, Example, Ratios]]


class RowLoss(NamedTuple):
    """Of one example. A row that was split has several."""

    row: int
    total: float
    units: int
    labels: int  # a hash of the scored tokens; only losses on the same ones compare
    ratios: Ratios


@dataclass
class Evaluation:
    metrics: dict[str, Any]  # over all test rows; with several test sets, also each one's as NAME/METRIC
    worst_rows: list[dict[str, Any]]
    generations: list[dict[str, str]]
    tables: list[Table]
    answers: dict[str, list[Answer]]  # by test set, if the task has metrics that score them
    losses: dict[str, list[RowLoss]]  # by test set, if they were asked for


@dataclass
class _SetResult:
    sums: dict[str, float]
    num_targets: int
    local_worst_rows: RowLosses
    local_losses: list[RowLoss]


@dataclass
class Evaluator:
    task: Task
    tests: dict[str, Examples]
    grader: Grader | None

    @property
    def row_metrics(self) -> Sequence[RowMetric]:
        return self.grader.metrics if self.grader else ()

    @torch.no_grad()
    def run(self, inference: EngineInference, with_losses: bool = False) -> Evaluation:
        task, tests, grader, world = self.task, self.tests, self.grader, inference.world
        task.eval()
        metrics: dict[str, Any] = {}
        worst_rows, losses = [], {}
        if task.sums_in_evaluation:
            by_set = {name: _score_set(task, examples, inference, with_losses) for name, examples in tests.items()}
            metrics = overall_and_by_set(partial(_summed_metrics, task), {name: [by_set[name]] for name in tests})
            local_worst = [row for result in by_set.values() for row in result.local_worst_rows]
            for loss, example, _ in _worst(world.gather_from_replicas(local_worst)):
                worst_rows.append({"loss": loss, "source": example.source, "pieces": _shortened(task.show(example))})
            if with_losses:
                losses = {name: world.gather_from_replicas(result.local_losses) for name, result in by_set.items()}

        answers, tables = {}, []
        if grader and grader.metrics:
            answers = {name: _scored_answers(grader, name, inference) for name in tests}
            metrics |= overall_and_by_set(partial(measure, grader.metrics), answers)
            tables = grader.tables([answer for of_set in answers.values() for answer in of_set])
        metrics |= task.corpus_metrics(tests, inference)
        metrics |= overall_and_by_set(count_seen, {name: [examples] for name, examples in tests.items()})
        generations = _generate(task, tests, inference)
        inference.timer.collect()  # or these forwards would count towards the next update
        return Evaluation(metrics, worst_rows, generations, tables, answers, losses)


def _scored_answers(grader: Grader, set_name: str, inference: EngineInference) -> list[Answer]:
    """Each is scored on one rank, since a user's metric may be slow, or may not give the same score twice."""
    world = inference.world
    answers = grader.answer(set_name, inference)
    local_answers = answers[world.rank :: world.size]
    with world.sharing_failures():
        for answer in local_answers:
            counts = {metric.name: metric.count(answer) for metric in grader.metrics}
            answer.counts = {name: values for name, values in counts.items() if values is not None}
    return sorted(world.gather_lists(local_answers), key=attrgetter("row"))


def _summed_metrics(task: Task, results: list[_SetResult]) -> dict[str, Any]:
    sums: Any = Counter()
    for result in results:
        sums.update(result.sums)
    return dict(task.metrics(dict(sums), sum(result.num_targets for result in results)))


def _score_set(task: Task, examples: Examples, inference: EngineInference, with_losses: bool) -> _SetResult:
    world, batcher = inference.world, inference.batcher
    max_rows = task.config.batch.eval_batch_size_per_device
    rows = range(task.config.rows_to_evaluate(len(examples)))
    tokens_per_round = MICRO_BATCHES_BETWEEN_CHECKS * world.min(batcher.budget.tokens)
    rows_per_rank = min(max_rows, max(1, tokens_per_round // int(examples.tokens.mean() + 1)))
    rows_per_round = rows_per_rank * world.num_replicas

    sums: Any = Counter()
    worst_rows: RowLosses = []
    losses: list[RowLoss] = []
    for start in range(0, len(rows), rows_per_round):
        inference.raise_if_interrupted()
        local_examples = batcher.local_examples(examples, rows[start : start + rows_per_round])
        totals, row_losses = batcher.retry_if_out_of_memory(_score_examples, local_examples, max_rows, inference)
        sums.update(world.sum(totals.sums))
        worst_rows = _worst(worst_rows + row_losses)
        if with_losses:
            losses += [_row_loss(*of_row) for of_row in row_losses]
    return _SetResult(dict(sums), int(examples.units[: len(rows)].sum()), worst_rows, losses)


def _row_loss(mean: float, example: Example, ratios: Ratios) -> RowLoss:
    labels = tuple(token for sequence in example.sequences for token in compress(sequence.ids, sequence.scored))
    return RowLoss(example.row, mean * max(example.units, 1), example.units, hash(labels), ratios)


def _score_examples(examples: list[Example], max_rows: int, inference: EngineInference) -> tuple[Totals, RowLosses]:
    totals = Totals()
    row_losses: RowLosses = []
    for micro_batch in inference.batcher.split(examples, max_rows):
        sums = inference.forward(micro_batch)
        totals.add(sums)
        if "sequence_losses" in sums and not micro_batch.is_dummy:
            row_losses += _by_row(sums, micro_batch.examples)
    return totals, row_losses


def _by_row(sums: Sums, examples: list[Example]) -> RowLosses:
    def summed(name: str) -> list[Any]:
        by_example = sums[name].cpu().split([len(example.sequences) for example in examples])
        return [of_sequences.sum(0).tolist() for of_sequences in by_example]

    ratios = {name.removeprefix(SEQUENCE_RATIOS): summed(name) for name in sums if name.startswith(SEQUENCE_RATIOS)}
    return [
        (loss / max(example.units, 1), example, {name: of_rows[index] for name, of_rows in ratios.items()})
        for index, (loss, example) in enumerate(zip(summed("sequence_losses"), examples, strict=True))
    ]


def _worst(row_losses: RowLosses) -> RowLosses:
    return heapq.nlargest(WORST_ROWS, row_losses, key=itemgetter(0))


def _generate(task: Task, tests: dict[str, Examples], inference: EngineInference) -> list[dict[str, str]]:
    """Every rank answers the same prompts, since a sharded model needs them all for each token."""
    generations = []
    for examples in tests.values():
        for example in examples.fetch(range(min(task.config.run.num_samples, len(examples)))):
            inference.raise_if_interrupted()
            with inference.engine.outside_forward():
                generation = task.sample(example)
            if generation:
                generations.append(generation)
    return generations


def _shortened(pieces: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """The end of the row, where its labels are."""
    kept = []
    room = SHOWN_CHARACTERS
    for text, scored in reversed(pieces):
        if len(text) > room:
            kept.append(("…" + text[len(text) - room :], scored))
            break
        kept.append((text, scored))
        room -= len(text)
    return kept[::-1]
