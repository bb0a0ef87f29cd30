"""How a run would fare on each backend, worked out without its weights and without its hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from torch import nn

from trainloop.config.config import Config
from trainloop.config.files import find_preset, read_json_object
from trainloop.data.dataset import Data, Examples
from trainloop.data.example import Example, Tokens, sequences_of
from trainloop.data.packing import divide_among_ranks
from trainloop.data.schedule import Schedule
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup, Sharding
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import MemoryModel
from trainloop.models.pretrained import PretrainedModel
from trainloop.parallel.engines.deepspeed_config import sharding_of
from trainloop.tasks.base import Task

UPDATES_SEARCHED = 50
OWN_DS_CONFIG = "ds_config"


@dataclass(frozen=True)
class Plan:
    """For one backend, on one device. The last three are of the heaviest micro-batch."""

    peak_gb: float
    token_budget: int
    fits: bool
    share_recomputed: float  # of the layers
    keeps_device_busy: bool
    tflop: float
    launches: int
    host_syncs: int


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


@runtime_checkable
class PlannedModule(Protocol):
    """A further model among a task's submodules, such as a reference or a teacher."""

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        """Those that loading it will bring, on the meta device."""


def memory_model_of(task: Task, setup: DeviceSetup, data: Data | None) -> MemoryModel | None:
    """None unless it is a pretrained model that trains. No weights are loaded."""
    model = task.trained_model()
    if not isinstance(model, PretrainedModel) or model.frozen:
        return None
    others = [child for child in task.children() if isinstance(child, PlannedModule)]
    return model.memory_model(setup, data, [each for other in others for each in other.planned_parameters(setup, data)])


def plan_backends(task: Task, data: Data | None, schedule: Schedule | None, setup: DeviceSetup) -> dict[str, Plan]:
    """Empty for a task that has no memory model. Without `data`, all rows are as long as --ctx-len."""
    plans = {}
    replicas = setup.world_size // setup.ranks_per_row
    shares = _shares_of_updates(data.train, schedule, replicas) if data and schedule else None
    for name, choice in backends(task.config, setup).items():
        sharding = Sharding("fsdp" if "fsdp" in choice else "none")
        if "ds_config" in choice:
            sharding = sharding_of(_ds_config(choice["ds_config"]), task.trained_model().hidden_size)
        memory = memory_model_of(task, replace(setup, sharding=sharding), data)
        if memory is None:
            return {}
        plans[name] = _plan(task, memory, shares or [_full_rows(task.config, memory)])
    return plans


def _shares_of_updates(train: Examples, schedule: Schedule, ranks: int) -> list[list[Example]]:
    """The first rank's rows in the first updates, and the longest row of all."""
    steps = range(1, min(schedule.total_steps, UPDATES_SEARCHED) + 1)
    shares = [divide_among_ranks(schedule.rows(step), train.tokens, ranks)[0] for step in steps]
    if schedule.total_steps > UPDATES_SEARCHED:
        shares.append([int(train.tokens.argmax())])
    return [train.fetch(rows) for rows in shares if len(rows)]


def _full_rows(config: Config, memory: MemoryModel) -> list[Example]:
    length = memory.rows.longest_sequence
    rows = -(-config.batch.global_batch_size * memory.setup.ranks_per_row // memory.setup.world_size)
    rows = min(rows, 2 * config.batch.batch_size_per_device)  # two micro-batches cost what any number do
    return [Example([Tokens([row] * length, [True] * length)], units=length) for row in range(rows)]


def _plan(task: Task, memory: MemoryModel, shares: Sequence[list[Example]]) -> Plan:
    config = task.config
    may_recompute = not config.hardware.no_grad_ckpt
    budget = memory.budget(config.batch.token_budget, may_recompute)
    updates = [task.split(examples, budget, config.batch.batch_size_per_device) for examples in shares]
    heaviest = max((batch for update in updates for batch in update), key=task.trained_model().computed_tokens)
    share = _share_recomputed(task, memory, budget, heaviest) if may_recompute else 0.0
    if budget.is_tight:
        memory = memory.tightened()
    cost = memory.cost(
        sequences_of(heaviest), share, lean=task.trained_model().computed_tokens(heaviest) > budget.lean_above
    )
    peak = memory.peak(cost, accumulates=any(len(update) > 1 for update in updates))
    return Plan(
        peak_gb=round(peak / 1e9, 3),
        token_budget=budget.tokens,
        fits=peak <= memory.setup.memory,
        share_recomputed=round(share, 2),
        keeps_device_busy=budget.tokens >= min(memory.device.busy_budget, config.batch.token_budget or 2**31),
        tflop=cost.flops / 1e12,
        launches=cost.launches,
        host_syncs=cost.host_syncs,
    )


def _share_recomputed(task: Task, memory: MemoryModel, budget: Budget, micro_batch: list[Example]) -> float:
    if memory.setup.sharding.kind == "none":
        return budget.share_to_recompute(task.trained_model().computed_tokens(micro_batch))
    return budget.share_in_lockstep(memory.rows.longest_row)


def recommend(plans: dict[str, Plan], ranks: int) -> str | None:
    """The backend that should be fastest, if any fits. Offloading costs most, and then an idle device."""
    fitting = [name for name, plan in plans.items() if plan.fits]
    if ranks == 1:  # there is nothing to shard over
        fitting = [name for name in fitting if name == "single" or "offload" in name or name == OWN_DS_CONFIG]

    def slowness(name: str) -> tuple[bool, bool, int]:
        plan = plans[name]
        return "offload" in name, not plan.keeps_device_busy, round(2 * plan.share_recomputed)

    return min(fitting, key=slowness, default=None)
