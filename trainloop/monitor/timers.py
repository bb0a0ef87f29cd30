"""Where time and memory go: the phases of an update, --profile, and the peak."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from trainloop.monitor.events import PHASES, Event

UPDATES = 3
OPERATORS = 12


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


class Profiler:
    """It lets the first update pass, which pays for warming up, unless that is the only one."""

    def __init__(self, path: Path, first_step: int, total_steps: int) -> None:
        self.path = path
        self.starts_after = min(first_step + 1, total_steps - 1)
        self.ends_after = min(self.starts_after + UPDATES, total_steps)
        self.operators: list[dict[str, Any]] = []
        self._profile: Any = None
        self({"event": "step", "step": first_step})

    def __call__(self, event: Event) -> None:
        if event["event"] == "step" and event["step"] == self.starts_after:
            self._profile = torch.profiler.profile()
            self._profile.start()
        elif event["event"] == "step" and event["step"] == self.ends_after:
            self.close()

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        self.path.unlink(missing_ok=True)  # it could be a link
        profile.export_chrome_trace(str(self.path))
        averages = [average for average in profile.key_averages() if average.key not in PHASES]
        clock = "self_device_time_total" if any(a.self_device_time_total for a in averages) else "self_cpu_time_total"
        seconds = {average.key: getattr(average, clock) / 1e6 for average in averages}
        for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:OPERATORS]:
            share = seconds[name] / sum(seconds.values())
            self.operators.append({"name": name, "seconds": seconds[name], "share": share})
