"""The part of `trainloop check` that says which hardware it plans for, and what it finds."""

import json
import shlex
from dataclasses import replace
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.sequence_group import SequenceGroup
from trainloop.optim.choice import choose_optimizer
from trainloop.training.plan import OWN_DS_CONFIG, Plan, backends

USUAL_GPU_GB = 80
SOME_ROWS = "YOUR_ROWS"  # stands for --train-path, also in the recommended command
GPUS_PER_NODE = 8
HEADER = "       backend       peak  token budget  recomputed    TFLOP  launches  waits"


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


def plan_table(plans: dict[str, Plan], command: str | None, setup: DeviceSetup) -> str:
    lines = [HEADER]
    for name, plan in plans.items():
        verdict = "" if plan.fits else "  (does not fit)"
        lines.append(
            f"{name:>14} {plan.peak_gb:7.1f} GB {plan.token_budget:>13,} {plan.share_recomputed:>11.0%} "
            f"{plan.tflop:>8,.1f} {plan.launches:>9,} {plan.host_syncs:>6,}{verdict}"
        )
    lines.append("The last three columns are for the heaviest micro-batch; a wait is one of the host for the device.")
    if setup.device.type == "cpu":
        lines.append("To plan for GPUs, add --plan-for gpu, with -nd and --memory-limit.")
    if command:
        lines.append(f"Recommended:\n  {command}")
    else:
        lines.append(
            "Nothing fits. Use more devices, --optimizer adamw_8bit, --lora or --load-in-4bit, or a lower --ctx-len."
        )
    return "\n".join(lines)
