"""What a process finds before torch is imported: its rank, its launcher's flags and how busy its cores are."""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil
import yaml

from trainloop.config.groups import HardwareSettings
from trainloop.errors import UsageError

SHORT_SPIN = 1000  # rounds before an idle thread sleeps. OpenMP's own 300,000 are faster where each thread has a core.
SECONDS_TO_WATCH = 0.1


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
        return Position(
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
            address=env.get("MASTER_ADDR", "127.0.0.1"),
            port=int(env.get("MASTER_PORT", 29500)),
        )
    # Only srun sets the step's variables. A batch script has SLURM_NTASKS too, but is a single process.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        tasks_per_node: list[int] = []
        for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]):  # as in 4(x2),3
            tasks_per_node += [int(tasks)] * int(repeats or 1)
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env.get("SLURM_STEP_ID", 0))) % 10000
        return Position(
            rank=int(env["SLURM_PROCID"]),
            world_size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env["SLURM_LOCALID"]),
            local_world_size=tasks_per_node[int(env["SLURM_NODEID"])],
            address=env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
            port=int(env.get("MASTER_PORT", port)),
        )
    return None


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def processes_to_start(hardware: HardwareSettings) -> int:
    """How many ranks trainloop must start itself: 1 means that this process trains."""
    position, launcher = find_position(), _accelerate_launch_flags()
    if position is None and launcher is None:
        return hardware.num_devices or 1
    running = position.world_size if position else 1
    requests = {"--num-devices": hardware.num_devices, "accelerate launch": _requested_processes(launcher or [])}
    for asker, wanted in requests.items():
        if wanted not in (None, running):
            flags = shlex.join(sys.argv[1:]) if launcher is not None else "..."
            raise UsageError(
                f"{asker} asks for {wanted} processes, but the launcher started {running}. This starts {wanted}, on "
                f"CPUs too:\n  torchrun --standalone --nproc-per-node {wanted} -m trainloop.finetune {flags}\n"
                f"So does `accelerate launch --multi_gpu --num_processes {wanted}`, without --cpu."
            )
    return 1


def user_set_thread_count() -> bool:
    """torchrun and `accelerate launch` set OMP_NUM_THREADS to 1 unasked, which would leave most cores idle."""
    flags = _accelerate_launch_flags()
    is_launched = flags is not None or "TORCHELASTIC_RUN_ID" in os.environ
    if os.environ.get("OMP_NUM_THREADS") != "1" or not is_launched:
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
    is_subcommand = "accelerate" in names and "launch" in names
    is_launcher = is_subcommand or "accelerate-launch" in names or "accelerate.commands.launch" in names
    if not is_launcher:
        return None
    launcher_words = words[: len(words) - len(sys.argv) + 1]
    return [part for word in launcher_words for part in word.split("=", 1)]


def _requested_processes(flags: list[str]) -> int | None:
    values = {name.replace("-", "_").lstrip("_"): value for name, value in pairwise(flags)}
    if "num_processes" in values:
        return int(values["num_processes"])
    if "config_file" in values:
        return yaml.safe_load(Path(values["config_file"]).read_bytes()).get("num_processes")
    return None


@cache
def spin_briefly_if_busy() -> None:
    """On a busy machine, a thread that spins takes the core from the very thread that it waits for.

    OpenMP reads its setting once, as torch is imported.
    """
    user_has_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if user_has_chosen or "torch" in sys.modules or sys.platform != "linux":
        return
    allowed = os.sched_getaffinity(0)
    loads = psutil.cpu_percent(SECONDS_TO_WATCH, percpu=True)
    busy = sum(load / 100 for core, load in enumerate(loads) if core in allowed)
    other_ranks = (find_position() or Position()).local_world_size - 1  # they are starting too
    threads = min(psutil.cpu_count(logical=False) or 1, len(allowed))
    if round(busy) - other_ranks + threads > len(allowed):
        os.environ["GOMP_SPINCOUNT"] = str(SHORT_SPIN)
