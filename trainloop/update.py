"""Carries out one update: this rank's share of its rows, in micro-batches that fit, then one optimiser step."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainloop.backends.base import Backend
from trainloop.config import Config
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example
from trainloop.data.packing import share_rows
from trainloop.errors import TrainingError, abridge
from trainloop.model.flops import peak_flops
from trainloop.model.memory import Budget, is_out_of_memory, release_memory
from trainloop.monitor.timers import PhaseTimer
from trainloop.tasks.base import Task
from trainloop.tasks.gradient_rules import Passes, Sums

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Executor:
    def __init__(self, config: Config, task: Task, backend: Backend, budget: Budget, data: Data) -> None:
        self.config, self.task, self.backend, self.budget = config, task, backend, budget
        self.longest_row = int(data.train.tokens.max())
        self.filler = data.train.shortest()  # run at weight 0 by a rank that has no rows but must keep in step
        self.timer = PhaseTimer(backend.device)
        self._running: list[Example] = []
        self._may_retry = not backend.lockstep  # not once this rank's work has involved the others

    def update(self, step: int, examples: Examples, rows: list[int]) -> dict[str, Any]:
        started = time.perf_counter()
        units = int(examples.units[rows].sum())
        with self.timer("data_time"):
            share = self.own_share(examples, [row for row in rows if not examples.idle[row]])
        self.task.train()
        sums = self.within_memory(lambda: self._accumulate(step, share, len(rows), units))
        with self.timer("bwd_time"):
            self.backend.reduce_gradients()
        with self.timer("optim_step_time"):
            rate = self.backend.learning_rate(step)
            grad_norm = self.backend.step(rate)
        totals = {name: sum(parts) for name, parts in self.backend.gather(sums).items()}
        flops = totals.pop("model_flops")
        means = self.task.update_metrics(totals, units)
        phases, seconds = self.timer.collect(), time.perf_counter() - started
        peak = peak_flops(self.backend.device) * self.backend.ranks.world_size
        return {
            "train_loss_batch": means.pop("loss", math.nan),
            **means,
            "grad_norm": grad_norm,
            "learning_rate": rate,
            "tokens": int(examples.tokens[rows].sum()),
            "skipped": not math.isfinite(grad_norm),
            **phases,
            "step_time": seconds,
            "model_flops": flops,
            **({"mfu": flops / seconds / peak} if peak else {}),
        }

    def create_optimizer_state(self) -> None:
        """Optimisers make their state at their first step. This one, with no gradient and rate 0, moves nothing."""
        self.task.train()
        self._accumulate(0, [], 1, 1)
        self.backend.reduce_gradients()
        self.backend.step(0.0)
        self.timer.collect()

    def own_share(self, examples: Examples, rows: Sequence[int]) -> list[Example]:
        ranks = self.backend.ranks
        return examples.fetch(share_rows(rows, examples.tokens, ranks.world_size)[ranks.rank])

    def micro_batches(self, share: list[Example], max_rows: int) -> list[list[Example]]:
        """An empty one stands for the filler."""
        batches = self.task.split(share, self.budget, max_rows) if share else [[]]
        if self.backend.lockstep:
            batches += [[]] * (int(max(self.backend.gather({"count": len(batches)})["count"])) - len(batches))
        return batches

    def forward(self, examples: list[Example]) -> Sums:
        self._running = examples or [self.filler]
        with self.timer("data_time"):
            batch = self.backend.to_device(self.task.collate(self._running))
        with self.timer("fwd_time"):
            sums = self.backend.forward(batch)
        return sums if examples else {name: 0 * value for name, value in sums.items()}

    def within_memory(self, work: Callable[[], T]) -> T:
        """Run `work`; each time that memory runs out, cut it smaller and start it again."""
        self._may_retry = not self.backend.lockstep
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds on to the activations.
            self._use_less_memory()
            self.backend.discard_gradients()
            release_memory()

    def _accumulate(self, step: int, share: list[Example], rows: int, units: int) -> Sums:
        ranks = self.backend.ranks
        # Seeded by position, so that a resume needs no saved random state.
        seed = np.random.SeedSequence([self.config.seed, step, ranks.rank]).generate_state(1)[0]
        torch.manual_seed(int(seed))
        with self.timer("data_time"):
            batches = self.micro_batches(share, self.config.batch_size_per_device)
        flops = torch.tensor(sum(map(self.task.flops, filter(None, batches))), dtype=torch.float64)

        def forward(examples: list[Example]) -> Sums:
            self.task.recompute_activations(self._share_to_recompute(examples))
            return self.forward(examples)

        def backward(loss: Tensor, last: bool) -> None:
            with self.timer("bwd_time"):
                self.backend.backward(loss / max(units, 1), last)

        def gather(value: Any) -> list[Any]:
            self._may_retry &= ranks.world_size == 1
            return self.backend.gather_lists([value])

        passes = Passes(forward, backward, gather, ranks.rank, ranks.world_size, rows, units)
        return self.task.accumulate_gradients(batches, passes) | {"model_flops": flops}

    def _share_to_recompute(self, examples: list[Example]) -> float:
        if self.config.no_grad_ckpt:
            return 0.0
        if self.backend.lockstep:  # all ranks must run the same layers again
            return self.budget.share_to_recompute(max(self.budget.tokens_with_prefix, self.longest_row))
        return self.budget.share_to_recompute(self.task.computed_tokens(examples or [self.filler]))

    def _use_less_memory(self) -> None:
        tokens = self.task.computed_tokens(self._running)
        advice = "Lower --ctx-len, use --lora or --mx bf16, or shard the model over more devices."
        if not self._may_retry:
            smaller = f"--token-budget {tokens // 2}" if len(self._running) > 1 else "a lower --ctx-len"
            raise TrainingError(
                f"Out of memory on a micro-batch of {tokens} tokens, and {self.backend.name} cannot retry one. "
                "Run again "
                f"with --resume and {smaller}, with --ds-config zero3_offload, or on more devices."
            )
        if len(self._running) > 1:
            self.budget.tokens = self.budget.tokens_with_prefix = max(
                1, min(tokens, self.budget.tokens_with_prefix) // 2
            )
            logger.warning("Out of memory. Going on with micro-batches of at most %d tokens.", self.budget.tokens)
        elif self.budget.tokens_kept and not self.config.no_grad_ckpt and self.task.training:
            self.budget.tokens_kept = 0
            logger.warning("Out of memory on a single row. Going on with activations recomputed.")
        else:
            row = abridge(example.source for example in self._running)
            advice = "Drop --no-grad-ckpt. Or: " * self.config.no_grad_ckpt + advice
            raise TrainingError(f"Out of memory on a single row of {tokens} tokens ({row}). {advice}")
