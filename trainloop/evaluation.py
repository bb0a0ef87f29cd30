"""Evaluation: sums over every test row, each counted once, gathered from all ranks."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.model.memory import is_out_of_memory, release_memory
from trainloop.tasks.gradient_rules import Sums, add_sums
from trainloop.update import Executor

WORST_ROWS = 8
SHOWN_CHARACTERS = 1200

Ranked = list[tuple[float, Example]]


@dataclass
class Evaluation:
    metrics: dict[str, Any]  # over all test rows; with several test sets, also each one's as NAME/METRIC
    worst_rows: list[dict[str, Any]]
    generations: list[dict[str, str]]


@torch.no_grad()
def evaluate(executor: Executor, tests: dict[str, Examples], check_for_stop: Callable[[], None]) -> Evaluation:
    """`check_for_stop` runs on all ranks between batches, and may raise."""
    task, backend = executor.task, executor.backend
    task.eval()
    totals: Any = Counter()
    all_units = 0
    by_set: dict[str, float] = {}
    worst: Ranked = []
    for name, examples in tests.items() if task.sums_in_evaluation else []:
        sums, units, ranked = _score_set(executor, examples, check_for_stop)
        if len(tests) > 1:
            by_set |= {f"{name}/{metric}": value for metric, value in task.metrics(sums, units).items()}
        totals.update(sums)
        all_units, worst = all_units + units, worst + ranked
    executor.timer.collect()
    worst_rows = [
        {"loss": loss, "source": example.source, "pieces": _shortened(task.show(example))}
        for loss, example in heapq.nlargest(WORST_ROWS, backend.gather_lists(worst), key=itemgetter(0))
    ]
    metrics = (task.metrics(dict(totals), all_units) if task.sums_in_evaluation else {}) | by_set
    metrics |= task.assess_test_sets(tests, partial(_spread, executor, check_for_stop))
    return Evaluation(metrics, worst_rows, _generate(executor, tests, check_for_stop))


def _score_set(
    executor: Executor, examples: Examples, check_for_stop: Callable[[], None]
) -> tuple[dict[str, float], int, Ranked]:
    config, backend = executor.config, executor.backend
    cap = config.eval_batch_size_per_device
    rows = range(config.rows_to_evaluate(len(examples)))
    # A few micro-batches' worth at a time, so that a request to stop is heard within seconds.
    token_budget = int(min(backend.gather({"tokens": executor.budget.tokens})["tokens"]))
    stride = min(cap, max(1, 8 * token_budget // int(examples.tokens.mean() + 1))) * backend.ranks.world_size

    def score(share: list[Example]) -> tuple[Sums, Ranked]:
        sums: Sums = {}
        ranked = []
        for batch in executor.micro_batches(share, cap):
            result = executor.forward(batch)
            add_sums(sums, result)
            if batch and "sequence_losses" in result:
                losses = result["sequence_losses"].cpu().split([len(example.sequences) for example in batch])
                ranked += [(float(loss.sum()) / max(e.units, 1), e) for loss, e in zip(losses, batch, strict=True)]
        return sums, ranked

    totals: Any = Counter()
    worst: Ranked = []
    for start in range(0, len(rows), stride):
        check_for_stop()
        sums, ranked = executor.within_memory(
            partial(score, executor.own_share(examples, rows[start : start + stride]))
        )
        totals.update({name: sum(parts) for name, parts in backend.gather(sums).items()})
        worst = heapq.nlargest(WORST_ROWS, worst + ranked, key=itemgetter(0))
    return dict(totals), int(examples.units[: len(rows)].sum()), worst


def _spread(
    executor: Executor,
    check_for_stop: Callable[[], None],
    function: Callable[[list[list[int]]], Sequence[Any]],
    sequences: list[list[int]],
) -> list[Any]:
    """One result per sequence, on every rank. A rank with no batch left runs a spare one, to keep in step."""
    backend, ranks = executor.backend, executor.backend.ranks

    def run(batch: list[list[int]]) -> list[Any]:
        try:
            with backend.outside_forward():
                return list(function(batch))
        except Exception as error:
            if not is_out_of_memory(error) or backend.lockstep or len(batch) == 1:
                raise
        release_memory()
        return run(batch[: len(batch) // 2]) + run(batch[len(batch) // 2 :])

    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    size = max(1, min(executor.config.eval_batch_size_per_device, math.ceil(len(order) / ranks.world_size)))
    results: dict[int, Any] = {}
    for start in range(0, len(order), size * ranks.world_size):
        check_for_stop()
        own = order[start + size * ranks.rank : start + size * (ranks.rank + 1)]
        found = run([sequences[index] for index in own or order[-1:]])
        results |= backend.gather_lists(list(zip(own, found, strict=False)))
    return [results[index] for index in range(len(sequences))]


def _generate(
    executor: Executor, tests: dict[str, Examples], check_for_stop: Callable[[], None]
) -> list[dict[str, str]]:
    """Every rank answers the same prompts, since a sharded model needs them all for each token."""
    generations = []
    for examples in tests.values():
        for example in examples.fetch(range(min(executor.config.num_samples, len(examples)))):
            check_for_stop()
            with executor.backend.outside_forward():
                if generation := executor.task.sample(example):
                    generations.append(generation)
    return generations


def _shortened(pieces: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """The end of the row, where its labels are."""
    kept, room = [], SHOWN_CHARACTERS
    for text, scored in reversed(pieces):
        kept.append((text if len(text) <= room else "…" + text[len(text) - room :], scored))
        if (room := room - len(text)) < 0:
            break
    return kept[::-1]
