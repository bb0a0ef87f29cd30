"""How a run would fare on each backend, worked out without its weights and without its hardware."""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.files import find_preset, read_json_object
from trainloop.config.tasks import TASKS
from trainloop.config.tasks.shared import DropoutSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup, Sharding
from trainloop.models.flops import FlopCounter
from trainloop.models.memory.budget import NEVER, Budget
from trainloop.models.memory.dry_run import Cost, DryRunFailed
from trainloop.models.memory.model import MemoryModel
from trainloop.models.memory.state import checkpoint_bytes
from trainloop.models.model import Model, PlannedModule
from trainloop.models.parts import disable_dropout
from trainloop.parallel.engines.deepspeed_config import sharding_of
from trainloop.tasks.base import Task
from trainloop.tasks.sampler import PlannedSampling
from trainloop.training.measured_budget import MOST_CORRECTIONS, Heaviest, HeavyUpdates, lowered

OWN_DS_CONFIG = "ds_config"


@dataclass(frozen=True)
class MemoryPlan:
    """For one backend."""

    peak_gb: float  # on one device
    host_gb: float  # on one machine
    checkpoint_gb: float
    token_budget: int
    fits: bool  # on the device
    offloads: bool  # weights or the optimiser's state
    share_recomputed: float  # of the layers
    keeps_device_busy: bool
    counts_own_loss: bool  # of the task, or else cross-entropy
    tflop: float  # of the heaviest micro-batch, without what is recomputed

    @property
    def slowness(self) -> tuple[bool, bool, int]:
        """Offloading costs most, and then an idle device."""
        return self.offloads, not self.keeps_device_busy, round(2 * self.share_recomputed)


@runtime_checkable
class Samples(Protocol):
    def plan_sampling(self, examples: list[Example]) -> PlannedSampling | None:
        """The most that `make_examples` would make of a rank's rows."""


def backends(config: Config, setup: DeviceSetup) -> dict[str, dict[str, Any]]:
    """Those that these settings allow, each with the settings that choose it. The least traffic comes first."""
    choices: dict[str, dict[str, Any]] = {"ddp" if setup.world_size > 1 else "single": {}}
    choices |= {name: {"ds_config": name} for name in ("zero1", "zero2")}
    if setup.precision in ("no", "bf16"):
        choices["fsdp"] = {"fsdp": True}
    choices["zero3"] = {"ds_config": "zero3"}
    if setup.device.type == "cuda":
        choices |= {name: {"ds_config": name} for name in ("zero2_offload", "zero3_offload")}
    own = config.hardware.ds_config
    if own is not None and all(
        own != _ds_config(choice["ds_config"]) for choice in choices.values() if "ds_config" in choice
    ):
        choices[OWN_DS_CONFIG] = {"ds_config": own}
    return {name: choice for name, choice in choices.items() if _is_allowed(config, choice)}


def _ds_config(given: str | dict[str, Any]) -> dict[str, Any]:
    return given if isinstance(given, dict) else read_json_object(find_preset("ds_configs", given))


def _is_allowed(config: Config, choice: dict[str, Any]) -> bool:
    try:
        config.replace(**{"ds_config": None, "fsdp": False} | choice)
    except UsageError:
        return False
    return True


def memory_model_of(task: Task, setup: DeviceSetup, data: Data | None) -> MemoryModel | None:
    """None unless the task has a pretrained model, and something trains. No weights are loaded."""
    model = task.trained_model()
    if not isinstance(model, Model):
        return None
    others = [child for child in task.children() if isinstance(child, PlannedModule)]
    beside = [parameter for other in others for parameter in other.planned_parameters(setup, data)]
    memory = model.memory_model(setup, data, beside, task)
    return memory if memory.weights.trained else None


def plan_backends(
    task: Task, data: Data | None, schedule: Schedule | None, setup: DeviceSetup
) -> Iterator[tuple[str, MemoryPlan]]:
    """Nothing for a task that has no memory model. Without `data`, all rows are as long as --ctx-len.

    It leaves the task with fake weights.
    """
    replicas = setup.world_size // setup.ranks_per_row
    updates = HeavyUpdates(data.train, schedule, replicas) if data and schedule else None
    for name, choice in backends(task.config, setup).items():
        sharding = Sharding("fsdp" if "fsdp" in choice else "none")
        if "ds_config" in choice:
            sharding = sharding_of(_ds_config(choice["ds_config"]), task.trained_model().hidden_size)
        memory = memory_model_of(task, replace(setup, sharding=sharding), data)
        if memory is None:
            return
        yield name, _plan(task, memory, updates)


def _plan(task: Task, memory: MemoryModel, updates: HeavyUpdates | None) -> MemoryPlan:
    config, setup = task.config, memory.setup
    model: Any = task.trained_model()
    budget = model.budget_within(memory)
    if budget.is_tight:
        memory = memory.tightened()
    own_loss = _with_own_loss(task, memory)
    is_measured = setup.device.type == "cuda" and task.trains_on_stored_rows and budget.lean_above == NEVER
    corrections = MOST_CORRECTIONS if is_measured and setup.sharding.kind in ("none", "fsdp") else 0

    for corrections_left in range(corrections, -1, -1):
        shares = updates.shares(budget, config) if updates else [_full_rows(task, memory)]
        shares, sampling = _after_sampling(task, shares, setup, budget)
        heaviest = Heaviest.of(task, shares, budget)
        share = _share_recomputed(config, memory, budget, heaviest.tokens)
        has_gradients = heaviest.accumulates or setup.compiles  # CUDA graphs keep them between updates
        options = share, heaviest.tokens > budget.lean_above, has_gradients
        try:
            cost, counts_own_loss = own_loss.cost(heaviest.examples, *options), True
        except DryRunFailed:  # the task needs real values, or something that only its `load` makes
            cost, counts_own_loss = memory.cost(sequences_of(heaviest.examples), *options), False
        peak = memory.peak(cost, has_gradients, sampling)
        share_that_fits = 1 - (peak - memory.limit) / (memory.fragmentation * cost.peak_bytes)
        if not (corrections_left and 0 < share_that_fits < 1):
            break
        budget = lowered(budget, heaviest, share_that_fits, config, setup)  # as the run will, once it has measured

    count_flops = FlopCounter(model.trained_skeleton)
    return MemoryPlan(
        peak_gb=round(peak / 1e9, 3),
        host_gb=round(memory.host_peak(cost, peak) / 1e9, 3),
        checkpoint_gb=checkpoint_bytes(memory.weights, setup) / 1e9,
        token_budget=budget.tokens,
        fits=peak <= setup.memory,
        offloads=setup.sharding.offloads_optimizer or setup.sharding.offloads_weights,
        share_recomputed=round(share, 2),
        keeps_device_busy=budget.tokens >= min(memory.device.busy_budget, config.batch.token_budget or NEVER),
        counts_own_loss=counts_own_loss,
        tflop=count_flops(sequences_of(heaviest.examples), heaviest.tokens) / setup.ranks_per_row / 1e12,
    )


def _with_own_loss(task: Task, memory: MemoryModel) -> MemoryModel:
    """One whose dry run takes examples through the task's `collate` and `forward`."""

    def loss_of(batch: Any) -> Tensor:
        sums = task(batch)
        return sums["loss"] + sums.get("aux_loss", 0)

    def objective(model: Any) -> Callable[[Sequence[Example]], Callable[[], Tensor]]:
        _load_fake(task, model, memory.setup)
        return lambda examples: partial(loss_of, task.train().collate(examples))

    own = copy.copy(memory)
    code = None if task.config.model.task in TASKS else uuid.uuid4()  # a user's may have changed since the last time
    route = repr([memory.dry_run.route, code, task.encoding_key(), task.config.settings()])
    own.dry_run = replace(memory.dry_run, objective=objective, route=route, owner=task)
    return own


def _load_fake(task: Task, model: Any, setup: DeviceSetup) -> None:
    """Instead of the task's `load`. `model` has fake weights, and stands for the trained one."""
    trained: Any = task.trained_model()
    trained.load_fake(model, setup)
    if task.config.has(DropoutSettings) and task.config.own(DropoutSettings).disable_dropout:
        disable_dropout(model, in_adapter_too=False)  # some tasks keep that one
    others: Any = task.children()
    for other in others:
        if hasattr(other, "load_fake_beside"):  # a reference model, a teacher or a hypernetwork
            other.load_fake_beside(model, setup)


def _full_rows(task: Task, memory: MemoryModel) -> list[Example]:
    batch, setup = task.config.batch, memory.setup
    rows = -(-batch.global_batch_size * setup.ranks_per_row // setup.world_size)
    length = memory.rows.longest_sequence
    scored = [True] * length
    if sampled_tokens := task.trained_model().sampled_tokens:  # the rows are prompts, which leave room for an answer
        length = max(3, length - sampled_tokens)
        scored = [False] * (length - 1) + [True]
    else:
        rows = min(rows, 2 * batch.batch_size_per_device)  # two micro-batches cost what any number do
    return [Example([Tokens([row] * length, scored)], units=length) for row in range(rows)]


def _after_sampling(
    task: Task, shares: list[list[Example]], setup: DeviceSetup, budget: Budget
) -> tuple[list[list[Example]], Cost | None]:
    """What the task trains on instead of these rows, and what it costs to sample that."""
    samplings = list(filter(None, map(task.plan_sampling, shares))) if isinstance(task, Samples) else []
    if not samplings:
        return shares, None

    def padded_tokens(sampling: PlannedSampling) -> int:
        return len(sampling.prompts) * max((prompt.tokens for prompt in sampling.prompts), default=0)

    return [each.examples for each in samplings], max(samplings, key=padded_tokens).cost(setup, budget)


def _share_recomputed(config: Config, memory: MemoryModel, budget: Budget, tokens: int) -> float:
    if config.hardware.no_grad_ckpt:
        return 0.0
    if memory.setup.sharding.kind == "none":
        return budget.share_to_recompute(tokens)
    return budget.share_in_lockstep(memory.rows.longest_row)


def worth_choosing(plans: dict[str, MemoryPlan], ranks: int) -> dict[str, MemoryPlan]:
    """On one device there is nothing to shard over."""
    if ranks > 1:
        return plans
    return {name: plan for name, plan in plans.items() if plan.offloads or name in ("single", OWN_DS_CONFIG)}


def recommend(plans: dict[str, MemoryPlan], ranks: int) -> str | None:
    """The backend that should be fastest, if any fits."""
    fitting = [name for name, plan in worth_choosing(plans, ranks).items() if plan.fits]
    return min(fitting, key=lambda name: plans[name].slowness, default=None)
