"""The part of `trainloop check` that says which hardware it plans for, and what it finds."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict, not_overruled
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag
from trainloop.data.dataset import Data
from trainloop.data.schedule import Schedule
from trainloop.errors import describe
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.state import GPUS_PER_NODE
from trainloop.models.model import Model
from trainloop.models.sequence_group import SequenceGroup
from trainloop.optim.optimizers import choose_optimizer
from trainloop.tasks.base import Task
from trainloop.tasks.find import build_task, fitted_to_rows
from trainloop.training.memory_plan import OWN_DS_CONFIG, MemoryPlan, backends, plan_backends, recommend, worth_choosing

logger = logging.getLogger(__name__)

USUAL_GPU_GB = 80
SOME_ROWS = "YOUR_ROWS"  # stands for --train-path, also in the recommended command
# By falling need of memory, each with the setting that chooses it.
METHODS: dict[str, dict[str, Any]] = {"full": {"lora": False}, "lora": {"lora": True}, "qlora": {"load_in_4bit": True}}
NAMES = {"full": "full tuning", "lora": "LoRA", "qlora": "QLoRA"}
HEADER = "method       backend          device       host  checkpoint  token budget  recomputed"


@dataclass
class MethodPlan:
    name: str  # for people
    plans: dict[str, MemoryPlan]  # by backend
    backend: str  # the recommended one or, if none fits, the one that comes nearest
    command: str | None  # if it fits

    @classmethod
    def of(cls, name: str, plans: dict[str, MemoryPlan], given: Config, setup: DeviceSetup) -> "MethodPlan":
        if backend := recommend(plans, setup.world_size):
            return cls(name, plans, backend, recommended_command(given, setup, backend))
        nearest = min(worth_choosing(plans, setup.world_size), key=lambda backend: plans[backend].peak_gb)
        return cls(name, plans, nearest, None)

    @property
    def best(self) -> MemoryPlan:
        return self.plans[self.backend]

    def to_json(self) -> dict[str, Any]:
        return {"backend": self.backend, **vars(self.best), "command": self.command}


def method_of(config: Config) -> str:
    if config.model.load_in_4bit:
        return "qlora"
    return "lora" if config.model.lora else "full"


def plan_methods(
    task: Task,
    given: Config,
    surroundings: Surroundings,
    data: Data | None,
    schedule: Schedule | None,
    setup: DeviceSetup,
) -> dict[str, MethodPlan]:
    """The method that is asked for, and the others that the task and the settings allow."""
    plans = dict(plan_backends(task, data, schedule, setup))
    if not plans:
        return {}
    asked, model = method_of(task.config), task.trained_model()
    name = "--unfreeze" if task.config.model.unfreeze else NAMES[asked]
    if isinstance(model, Model) and model.frozen:  # the task trains something else
        return {asked: MethodPlan.of("as asked", plans, given, setup)}
    found = {asked: MethodPlan.of(name, plans, given, setup)}

    for method in METHODS:
        if method == asked or (method == "full" and given.model.init_adapter):  # that would start from other weights
            continue
        settings = not_overruled(given.explicit_settings(), by=METHODS[method])
        settings |= {"ds_config": None, "fsdp": None, "load_in_4bit": None}
        if "full" in (method, asked):  # an adapter needs a far higher rate
            settings["lr"] = None
        settings |= {} if method == "full" else METHODS[method]
        try:
            with _without_warnings():  # they would be about a run that nobody has asked for
                its_given = config_from_dict(settings, required=())
                config = resolve(its_given.with_objects(task.config.objects), surroundings)
                other = build_task(config)
                if data:
                    other, _ = fitted_to_rows(other, config, data.train, data.tests)
                if method_of(other.config) == method:
                    plans = _until_the_best(other, data, schedule, setup)
                    found[method] = MethodPlan.of(NAMES[method], plans, its_given, setup)
        except Exception as error:  # a user's task may refuse a method in any way
            logger.info("The plan leaves out %s: %s", NAMES[method], describe(error).splitlines()[0])
    return {method: found[method] for method in METHODS if method in found}


@contextmanager
def _without_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _until_the_best(
    task: Task, data: Data | None, schedule: Schedule | None, setup: DeviceSetup
) -> dict[str, MemoryPlan]:
    model: Any = task.trained_model()
    model.in_4bit = False  # it changes only the start-up check, which then needs no bitsandbytes
    plans = {}
    for backend, plan in plan_backends(task, data, schedule, setup):
        plans[backend] = plan
        if plan.fits and (setup.world_size == 1 or not any(plan.slowness)) and recommend(plans, setup.world_size):
            break
    return plans


def planned_hardware(config: Config, plan_for: str | None) -> DeviceSetup:
    """This machine, unless the flags ask for what it cannot be. The precision is left to the caller."""
    hardware, ranks = config.hardware, config.hardware.num_devices or 1
    setup = DeviceSetup(ranks_per_device=ranks, memory_limit=hardware.memory_limit, world_size=ranks)
    optimizer = choose_optimizer(config)
    setup.optimizer_bytes = optimizer.state_bytes
    setup.optimizer_bytes_elsewhere = optimizer.state_bytes_elsewhere
    hardware.check_sequence_parallel(ranks)
    if hardware.sequence_parallel > 1:
        setup.sequence_group = SequenceGroup(hardware.sequence_parallel)
    if plan_for is None:
        exceeds_this_machine = setup.memory > replace(setup, memory_limit=None).memory
        plan_for = (
            "gpu" if torch.cuda.is_available() or exceeds_this_machine or hardware.mx in ("fp16", "fp8") else "cpu"
        )
    if plan_for == "cpu":
        return setup
    setup.device = torch.device("cuda")
    if setup.is_planned:
        setup.memory_limit = setup.memory_limit or USUAL_GPU_GB
    return setup


def recommended_command(given: Config, setup: DeviceSetup, backend: str) -> str:
    """`given` has the settings as the user gave them."""
    settings = given.explicit_settings() | {"train_path": given.data.train_path or [SOME_ROWS]}
    if settings.pop("find_lr", False):
        settings["lr"] = "auto"
    if backend != OWN_DS_CONFIG:
        settings |= {"ds_config": None, "fsdp": None} | backends(given.replace(ds_config=None), setup)[backend]
    start = "trainloop finetune"
    if setup.device.type == "cuda" and setup.world_size > GPUS_PER_NODE:
        start = f"srun --ntasks {setup.world_size} python -m trainloop.finetune"
        settings["num_devices"] = None
    words = [word for name, value in settings.items() if value is not None for word in _as_words(name, value)]
    return f"{start} {shlex.join(words)}"


def _as_words(name: str, value: Any) -> list[str]:
    if value is True:
        return [flag(name)]
    if isinstance(value, list):
        return [flag(name), *map(str, value)]
    return [flag(name), json.dumps(value) if isinstance(value, dict | bool) else str(value)]


def plan_title(setup: DeviceSetup) -> str:
    device = "GPU" if setup.device.type == "cuda" else "CPU process"
    return f"Plan for {setup.world_size} x {device} with {setup.memory / 1e9:.3g} GB, --mx {setup.precision}"


def plan_table(methods: dict[str, MethodPlan], asked: str, setup: DeviceSetup) -> str:
    """All backends for the method that is asked for, and the best one for each other."""
    lines = [HEADER]
    for method, found in methods.items():
        plans = worth_choosing(found.plans, setup.world_size) if method == asked else {found.backend: found.best}
        for index, (backend, plan) in enumerate(plans.items()):
            lines.append(
                f"{'' if index else found.name:<12} {backend:<13} {_size(plan.peak_gb):>9} {_size(plan.host_gb):>10} "
                f"{_size(plan.checkpoint_gb):>11} {plan.token_budget:>13,} {plan.share_recomputed:>11.0%}"
                f"{'' if plan.fits else '  (does not fit)'}"
            )
    lines.append("Memory is the peak on each device, and on the host of each machine.")
    if not methods[asked].best.counts_own_loss:
        lines.append("It is for cross-entropy, as the task's own loss needs real rows or values. That may take more.")
    if setup.device.type == "cpu":
        lines.append("To plan for GPUs, add --plan-for gpu, with -nd and --memory-limit.")
    return "\n".join([*lines, *_advice(methods, methods[asked])])


def _advice(methods: dict[str, MethodPlan], asked: MethodPlan) -> list[str]:
    if asked.command and not asked.best.offloads:
        return [
            f"Recommended backend: {asked.backend}, with {_size(asked.best.host_gb)} of host memory:\n  {asked.command}"
        ]
    lines = ["The run does not fit as asked."]
    if asked.command:
        cost = f"is slow and needs {_size(asked.best.host_gb)} of host memory"
        lines = [f"As asked, the run fits only by offloading, which {cost}:\n  {asked.command}"]
    if other := next((each for each in methods.values() if each.command and not each.best.offloads), None):
        lines.append(
            f"With {other.name} instead, it fits on the device, with {_size(other.best.host_gb)} of host memory:\n"
            f"  {other.command}"
        )
    elif not asked.command:
        lines.append("Use more devices, --optimizer adamw_8bit, or a lower --ctx-len.")
    return lines


def _size(gb: float) -> str:
    return f"{gb:.1f} GB" if gb >= 0.1 else f"{1000 * gb:.1f} MB"
