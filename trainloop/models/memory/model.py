"""The one model of a rank's memory. A run takes its budget from it, and `trainloop check` its plan."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from trainloop.data.dataset import Examples
from trainloop.data.example import Tokens, sequences_of
from trainloop.data.packing import find_segments
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import NEVER, Budget
from trainloop.models.memory.dry_run import Cost, DryRun, DryRunFailed
from trainloop.models.memory.state import Weights, engine_state, host_bytes

logger = logging.getLogger(__name__)

SMALLEST_BUDGET = 512
WITH_A_PREFIX = 4  # times the budget, if that fits
ROWS_SAMPLED = 64
MOST_SEQUENCES = 256  # behind one prefix, in a dry run
USABLE_MEMORY = 0.92
HOST_MEMORY_FOR_SPEED = 0.5  # other programs need it too, so only a limit or a long row makes a run take more


@dataclass(frozen=True)
class DeviceKind:
    largest_budget: int  # beyond it, larger matrix products are hardly faster
    busy_budget: int  # below it the device idles, which costs more than recomputing activations does
    runtime_bytes: float  # the libraries, or the CUDA context
    fragmentation: float  # what the allocator holds, for each byte of activations
    tight_fragmentation: float  # the same, if it hands freed memory back at once
    workspace_bytes: float = 0  # of matrix products, which cuBLAS takes from torch's allocator


DEVICE_KINDS = {
    "cpu": DeviceKind(2048, 512, 0.57e9, 1.42, 1.05),
    "cuda": DeviceKind(16384, 4096, 0.6 * 2**30, 1.03, 1.03, workspace_bytes=0.08e9),
}
OTHER_DEVICE = DeviceKind(2048, 512, 1e9, 1.3, 1.3)
NCCL_BYTES = 0.9e9


def device_kind(setup: DeviceSetup) -> DeviceKind:
    device = DEVICE_KINDS.get(setup.device.type, OTHER_DEVICE)
    if setup.device.type == "cpu" and setup.sharding.kind.startswith("zero"):
        device = replace(device, runtime_bytes=device.runtime_bytes + 0.06e9)
    if setup.device.type == "cuda" and setup.world_size > 1:
        device = replace(device, runtime_bytes=device.runtime_bytes + NCCL_BYTES)
    ranks = setup.ranks_per_row
    return replace(device, largest_budget=ranks * device.largest_budget, busy_budget=ranks * device.busy_budget)


def busy_budget(setup: DeviceSetup) -> int:
    """Sharded weights travel once for each micro-batch, so those must be larger to keep the device busy."""
    return device_kind(setup).busy_budget * (2 if setup.sharded else 1)


@dataclass(frozen=True)
class RowShape:
    """As much of the training rows as memory depends on."""

    longest_row: int  # in tokens, over all of its sequences
    longest_sequence: int
    shared_prefix: int = 0  # each sequence that shares it has its own copy of its keys and values
    own_part: int = 1  # how long a sequence goes on after the shared prefix
    most_sequences: int = MOST_SEQUENCES  # in a micro-batch

    @classmethod
    def of(cls, train: Examples, ctx_len: int, shares_prefixes: bool, max_rows: int) -> Self:
        longest_row = int(train.tokens.max())
        sample = train.fetch(range(0, len(train), max(1, len(train) // ROWS_SAMPLED)))
        segments, paths = find_segments([sequence.ids for sequence in sequences_of(sample)], shares_prefixes)
        endings = [segments[path[-1]] for path in paths if path]
        shared = sum(ending.depth for ending in endings) / len(endings)
        own = sum(len(ending.ids) for ending in endings) / len(endings)
        # Rounded to the costly side, so that one dry run serves data of like shape.
        longest_sequence = min(256 * math.ceil(longest_row / 256), ctx_len)
        most = min(max_rows * max(len(example.sequences) for example in sample), MOST_SEQUENCES)
        return cls(longest_row, longest_sequence, 64 * math.ceil(int(shared) / 64), 2 ** int(math.log2(own)), most)

    @classmethod
    def of_samples(cls, longest: int, usual_prompt: int, longest_answer: int, ctx_len: int) -> Self:
        """Prompts with sampled answers. Those are taken to be short, as each has its own copy of the prompt's keys."""
        longest_sequence = min(256 * math.ceil(longest / 256), ctx_len)
        return cls(longest, longest_sequence, 64 * math.ceil(usual_prompt / 64), max(2, longest_answer // 4))

    def micro_batch(self, tokens: int) -> list[Tokens]:
        """The costliest one that computes so many tokens: long sequences, with every token scored."""
        shared = min(self.shared_prefix, tokens // 2, self.longest_sequence - 2)
        own, longest = tokens - shared, self.longest_sequence - shared
        if shared:
            longest = min(longest, max(self.own_part, math.ceil(own / self.most_sequences)))
        lengths = [max(2, min(longest, own - start)) for start in range(0, own, longest)]
        rows = [[0] * shared + [number] * length for number, length in enumerate(lengths, 1)]
        return [Tokens(ids, [True] * len(ids)) for ids in rows]


class MemoryModel:
    """A rank's peak is what its engine holds, plus the activations that a dry run finds."""

    def __init__(self, weights: Weights, dry_run: DryRun, rows: RowShape, setup: DeviceSetup) -> None:
        self.weights = weights
        self.dry_run = dry_run
        self.rows = rows
        self.setup = setup
        self.device = device_kind(setup)
        self.state = engine_state(weights, setup)
        self.limit = USABLE_MEMORY * setup.memory
        self._overhead = self.device.runtime_bytes + self.device.workspace_bytes
        self._without_activations = self._overhead + self.state.persistent + self.state.gradients + self.state.in_passes
        # A heap that is kept goes on growing, so it could not hold a limit. Engines that shard leave it full of holes.
        self.is_tight = setup.memory_limit is not None or setup.sharding.kind != "none"

    @property
    def fragmentation(self) -> float:
        return self.device.tight_fragmentation if self.is_tight else self.device.fragmentation

    def tightened(self) -> Self:
        tight = copy.copy(self)
        tight.is_tight = True
        return tight

    def cost(
        self, rows: Sequence[Any], share_recomputed: float, saves_memory: bool = False, accumulates: bool = True
    ) -> Cost:
        """`accumulates` says whether an update has several micro-batches."""
        has_gradient_buffers = self.setup.world_size > 1 or self.setup.sharding.kind != "none"
        cost = partial(self.dry_run.cost, rows, is_first=not accumulates and not has_gradient_buffers)
        if saves_memory or share_recomputed == 1:
            return cost(recompute=True, saves_memory=saves_memory)
        if share_recomputed == 0:
            return cost(recompute=False)
        kept, recomputed = cost(recompute=False), cost(recompute=True)
        saved = round(share_recomputed * (kept.kept_bytes - recomputed.kept_bytes))
        return Cost(max(kept.peak_bytes - saved, recomputed.peak_bytes))

    def peak(self, cost: Cost, accumulates: bool = True, sampling: Cost | None = None) -> float:
        """Bytes, over the whole run. If an update has one micro-batch, its gradients grow as its activations go."""
        state = self.state
        activations = self.fragmentation * cost.peak_bytes
        in_passes = state.gradients + activations if accumulates else max(state.gradients, activations)
        if sampling and self.setup.compiles:  # its CUDA graphs keep the key/value cache and the gradients
            in_passes = max(in_passes + sampling.kept_bytes, state.gradients + self.fragmentation * sampling.peak_bytes)
        elif sampling:
            in_passes = max(in_passes, self.fragmentation * sampling.peak_bytes)
        phases = [state.persistent + state.in_passes + in_passes, state.persistent + state.gradients + state.in_step]
        if self.setup.device.type == "cpu":
            loaded = self.weights.frozen_bytes + 4 * self.weights.trained
            phases += [state.persistent + state.in_export, self.weights.stored_bytes + min(loaded, state.persistent)]
        return self._overhead + max(phases)

    def host_peak(self, cost: Cost, peak: float) -> float:
        """Bytes on one machine, over the whole run."""
        if self.setup.device.type == "cpu":
            return self.setup.world_size * peak
        return host_bytes(self.weights, self.setup, cost.offloaded_bytes)

    def budget(self, tokens: int | None, may_recompute: bool) -> Budget:
        """`tokens` is the user's budget, if there is one."""
        try:
            return self._budget(tokens, may_recompute)
        except DryRunFailed as reason:
            can_correct_it = self.setup.sharding.kind == "none"  # if memory runs out
            tokens = tokens or (self.device.busy_budget if can_correct_it else SMALLEST_BUDGET)
            logger.warning(
                "This model's memory cannot be worked out in advance (%s). Micro-batches have %d tokens, and longer "
                "rows recompute their activations. --token-budget sets another size.",
                reason,
                tokens,
            )
            return Budget(tokens, tokens, tokens, is_tight=self.is_tight)

    def least_needed(self, budget: Budget, may_recompute: bool) -> float:
        """Bytes for the largest micro-batch, with all that the budget allows to save them."""
        largest = self.rows.micro_batch(max(budget.tokens_with_prefix, self.rows.longest_row))
        return self.tightened().peak(self.cost(largest, float(may_recompute), saves_memory=budget.lean_above < NEVER))

    def _budget(self, requested: int | None, may_recompute: bool) -> Budget:
        tokens = requested or self._largest_that_fits(may_recompute)
        with_prefix = tokens
        if not requested and self.rows.shared_prefix and self._fits(tokens, recompute=False):
            with_prefix = self._largest_kept(WITH_A_PREFIX * tokens, at_least=tokens)
        largest = max(with_prefix, self.rows.longest_row)  # a row beyond the budget runs alone
        if self._fits(largest, recompute=False):
            return Budget(tokens, with_prefix, is_tight=self.is_tight)
        if not self.is_tight:
            return self.tightened()._budget(requested, may_recompute)
        recomputable = self._largest_recomputed(largest) if may_recompute else NEVER
        kept = self._tokens_kept(min(largest, recomputable)) if recomputable else (0, 0)
        return Budget(tokens, with_prefix, *kept, lean_above=recomputable, is_tight=True)

    def _largest_recomputed(self, largest: int) -> int:
        """Above it come tiles and offloading. They cost so much time that no reserve is kept before they are used."""
        if self._needed(largest, recompute=True) <= self.setup.memory or not self.dry_run.memory_savers:
            return NEVER
        if self.setup.gathers_per_module:  # all ranks must then tile alike, whatever each one's micro-batch
            return 0
        tokens = largest
        while tokens > SMALLEST_BUDGET and not self._fits(tokens, recompute=True):
            tokens //= 2
        return tokens if self._fits(tokens, recompute=True) else 0

    def _largest_that_fits(self, may_recompute: bool) -> int:
        tokens = self.device.largest_budget
        busy = min(tokens, busy_budget(self.setup))
        tokens = self._largest_kept(tokens, at_least=busy if may_recompute else SMALLEST_BUDGET)
        if self._without_activations >= self.limit:
            return SMALLEST_BUDGET
        while tokens > SMALLEST_BUDGET and not (self._fits(tokens, False) or self._fits(tokens, may_recompute)):
            tokens //= 2
        return tokens

    def _largest_kept(self, tokens: int, at_least: int) -> int:
        """Halves `tokens` until nothing needs recomputing. Half the tokens take at least half the memory."""
        limit = self.limit
        if self.setup.device.type != "cuda" and self.setup.memory_limit is None:
            limit = HOST_MEMORY_FOR_SPEED * self.setup.memory
        while tokens > at_least and self._needed(tokens, recompute=False) > limit:
            activations = self._needed(tokens, recompute=False) - self._without_activations
            while tokens > at_least and self._without_activations + activations > limit:
                tokens, activations = tokens // 2, activations / 2
        return tokens

    def _fits(self, tokens: int, recompute: bool) -> bool:
        return self._needed(tokens, recompute) <= self.limit

    def _needed(self, tokens: int, recompute: bool) -> float:
        """Bytes during the passes of the costliest micro-batch of that size."""
        cost = self.dry_run.cost(self.rows.micro_batch(tokens), recompute)
        return self._without_activations + self.fragmentation * cost.peak_bytes

    def _tokens_kept(self, tokens: int) -> tuple[int, int]:
        """Budget's `tokens_kept` and `fixed_tokens`, for micro-batches of up to `tokens`."""

        def cost_of_keeping(tokens: int) -> float:
            return max(1.0, self._needed(tokens, recompute=False) - self._needed(tokens, recompute=True))

        room = self.limit - self._needed(tokens, recompute=True)
        if room <= 0:
            return 0, 0
        whole, half = cost_of_keeping(tokens), cost_of_keeping(max(1, tokens // 2))
        per_token = min(max(2 * (whole - half), 0.01 * whole), whole) / tokens
        return int(min(room / per_token, NEVER)), int(whole / per_token) - tokens
