"""Which device a rank trains on, with how many threads, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from accelerate.utils import is_torchao_available, patch_environment

from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.parallel.environment import Position, user_set_thread_count


def choose_device(position: Position) -> torch.device:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if assigned := os.environ.get("ACCELERATE_TORCH_DEVICE"):  # by Ray
        device = torch.device(assigned)
    elif torch.cuda.is_available():
        visible = torch.cuda.device_count()
        bound_by_slurm = visible == 1 and "SLURM_PROCID" in os.environ
        if position.local_rank >= visible and not bound_by_slurm:
            raise UsageError(f"{position.local_world_size} processes need as many GPUs, but {visible} are visible.")
        device = torch.device("cuda", position.local_rank % visible)
    elif torch.backends.mps.is_available() and position.world_size == 1:
        device = torch.device("mps")
    else:
        device = torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def share_cores(position: Position) -> None:
    """Under a launcher, divide the machine's cores among its ranks, unless the user has chosen a number."""
    is_launched = position.local_world_size > 1 or "OMP_NUM_THREADS" in os.environ
    if not is_launched or user_set_thread_count():
        return
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    share = cores // position.local_world_size
    if "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_CPUS_PER_TASK" in os.environ and "RANK" not in os.environ:
        share = min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))  # srun has already divided them
    torch.set_num_threads(max(1, share))


def fastest_precision(device: torch.device) -> str:
    """What --mx auto means here."""
    fast_at_bf16 = False
    if device.type == "cuda":
        fast_at_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        features = torch.cpu.get_capabilities()
        fast_at_bf16 = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return "bf16" if fast_at_bf16 else "no"


def setup_to_generate(device: torch.device) -> DeviceSetup:
    """For a model that nothing trains."""
    in_bf16 = device.type == "cuda" and fastest_precision(device) == "bf16"
    return DeviceSetup(device, "bf16" if in_bf16 else "no")


def check_precision(precision: str, device: torch.device) -> None:
    if precision in ("fp16", "fp8") and device.type != "cuda":
        raise UsageError(f"--mx {precision} needs a CUDA GPU. Use --mx bf16 or --mx no.")
    if precision == "fp8" and not is_torchao_available():
        raise UsageError("--mx fp8 needs torchao: pip install torchao.")
    if precision == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UsageError("--mx fp8 needs a GPU of the Ada or Hopper generation, or a later one. Use --mx bf16.")


@contextmanager
def repeatable_kernels(wanted: bool) -> Iterator[None]:
    """Inside, no kernel adds in an order that depends on timing, as flash attention's backward pass does."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    with patch_environment(CUBLAS_WORKSPACE_CONFIG=os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")):
        torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)
