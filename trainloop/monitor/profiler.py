"""--profile: a torch.profiler trace of a few updates, and their costliest operators."""

from pathlib import Path
from typing import Any

import torch

from trainloop.monitor.metrics import Event
from trainloop.monitor.timers import PHASES

UPDATES = 3
OPERATORS = 12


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
            self.operators.append(
                {"name": name, "seconds": seconds[name], "share": seconds[name] / sum(seconds.values())}
            )
