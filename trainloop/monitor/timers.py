"""Times the phases of an update, and reads peak memory."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

PHASES = ("data_time", "fwd_time", "bwd_time", "optim_step_time")


class PhaseTimer:
    """`with timer("fwd_time"): ...` times a phase of any name, and `timer.collect()` adds the times up.

    On a GPU the host runs ahead of the device, so phases are timed there by events in its stream.
    """

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self._intervals: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = self._now()
        with torch.profiler.record_function(phase):
            yield
        self._intervals.append((phase, start, self._now()))

    def collect(self) -> dict[str, float]:
        """Seconds in each phase since the last call."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        seconds = dict.fromkeys(PHASES, 0.0)
        for phase, start, end in self._intervals:
            elapsed = start.elapsed_time(end) / 1000 if self.device.type == "cuda" else end - start
            seconds[phase] = seconds.get(phase, 0.0) + elapsed
        self._intervals.clear()
        return seconds

    def _now(self) -> Any:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, else the resident size of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the peak of the process that started this one
        with open("/proc/self/status") as status:  # noqa: PTH123
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
