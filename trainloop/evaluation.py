"""Evaluation: sums over every test row, each counted once, gathered from all ranks."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.update import Executor, Sums, add_sums


@torch.no_grad()
def evaluate(executor: Executor, examples: Examples, check_for_stop: Callable[[], None]) -> dict[str, Any]:
    """`check_for_stop` runs on all ranks between batches, and may raise."""
    config, backend = executor.config, executor.backend
    cap = config.eval_batch_size_per_device
    rows = range(min(cap, len(examples)) if config.as_test else len(examples))
    # A few micro-batches' worth at a time, so that a request to stop is heard within seconds.
    token_budget = int(min(backend.gather({"tokens": executor.budget.tokens})["tokens"]))
    rows_per_rank = min(cap, max(1, 8 * token_budget // int(examples.tokens.mean() + 1)))
    stride = rows_per_rank * backend.ranks.world_size

    def score(share: list[Example]) -> Sums:
        sums: Sums = {}
        for batch in executor.micro_batches(share, cap):
            add_sums(sums, executor.forward(batch))
        return sums

    executor.task.eval()
    totals: Any = Counter()
    for start in range(0, len(rows), stride):
        check_for_stop()
        sums = executor.within_memory(partial(score, executor.own_share(examples, rows[start : start + stride])))
        totals.update({name: sum(parts) for name, parts in backend.gather(sums).items()})
    executor.timer.collect()
    return executor.task.metrics(dict(totals), int(examples.units[: len(rows)].sum()))
