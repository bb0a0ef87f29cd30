"""Finds this process's rank from its launcher, and catches launch lines that start too few. Imports no torch."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from trainloop.config import Config
from trainloop.errors import UsageError


@dataclass(frozen=True)
class Position:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    address: str = "127.0.0.1"
    port: int = 0

    def variables(self) -> dict[str, str]:
        """As torchrun sets them, which is what accelerate and DeepSpeed read."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        return dict(zip(names, map(str, vars(self).values()), strict=True))


def find_position() -> Position | None:
    """None if no launcher gave this process a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Position(
            rank, world_size, *local, env.get("MASTER_ADDR", "127.0.0.1"), int(env.get("MASTER_PORT", 29500))
        )
    # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is a single process.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        tasks_per_node = [
            int(tasks)
            for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
            for _ in range(int(repeats or 1))
        ]
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 10000
        return Position(
            int(env["SLURM_PROCID"]),
            int(env["SLURM_STEP_NUM_TASKS"]),
            int(env["SLURM_LOCALID"]),
            tasks_per_node[int(env["SLURM_NODEID"])],
            env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
            int(env.get("MASTER_PORT", port)),
        )
    return None


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def processes_to_start(config: Config) -> int:
    """How many ranks trainloop must start itself: 1 means that this process trains."""
    position, launcher = find_position(), _accelerate_launch_flags()
    if position is None and launcher is None:
        return config.num_devices or 1
    running = position.world_size if position else 1
    requests = {"--num-devices": config.num_devices, "accelerate launch": _requested_processes(launcher or [])}
    for asker, wanted in requests.items():
        if wanted not in (None, running):
            flags = shlex.join(sys.argv[1:]) if launcher is not None else "..."
            raise UsageError(
                f"{asker} asks for {wanted} processes, but the launcher started {running}. This starts {wanted}, on "
                f"CPUs too:\n  torchrun --standalone --nproc-per-node {wanted} -m trainloop.finetune {flags}\n"
                f"So does `accelerate launch --multi_gpu --num_processes {wanted}`, without --cpu."
            )
    return 1


def adopt_launcher_settings(config: Config) -> None:
    """Take over the precision and the FSDP switch that `accelerate launch` was given."""
    # It says "no" also when it was given nothing.
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()) != "no":
        if config.mx not in ("auto", precision):
            raise UsageError(f"--mx {config.mx} contradicts accelerate's mixed_precision {precision}. Drop one.")
        config.mx = precision  # type: ignore[assignment]
    config.fsdp = config.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def user_set_thread_count() -> bool:
    """torchrun and `accelerate launch` set OMP_NUM_THREADS to 1 unasked, which would leave most cores idle."""
    flags = _accelerate_launch_flags()
    if os.environ.get("OMP_NUM_THREADS") != "1" or (flags is None and "TORCHELASTIC_RUN_ID" not in os.environ):
        return "OMP_NUM_THREADS" in os.environ
    try:
        inherited = "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return True
    return inherited or any("num_cpu_threads" in flag.replace("-", "_") for flag in flags or [])


def _accelerate_launch_flags() -> list[str] | None:
    """The flags of `accelerate launch`, if it is this process's parent."""
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    names = [Path(word).name for word in words[:3]]
    is_launcher = ("accelerate" in names and "launch" in names) or {
        "accelerate-launch",
        "accelerate.commands.launch",
    } & {*names}
    if not is_launcher:
        return None
    launcher_words = words[: len(words) - len(sys.argv) + 1]
    return [part for word in launcher_words for part in word.split("=", 1)]


def _requested_processes(flags: list[str]) -> int | None:
    values = {name.replace("-", "_").lstrip("_"): value for name, value in zip(flags, flags[1:], strict=False)}  # noqa: RUF007
    if "num_processes" in values:
        return int(values["num_processes"])
    if "config_file" in values:
        return yaml.safe_load(Path(values["config_file"]).read_bytes()).get("num_processes")
    return None
