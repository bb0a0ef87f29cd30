"""How OpenMP's threads wait for each other. It reads this once, as torch is imported, so this imports no torch."""

import os
import sys
from functools import cache

import psutil

from trainloop.parallel.environment import Position, find_position

SHORT_SPIN = 1000  # rounds before an idle thread sleeps. OpenMP's own 300,000 are faster where each thread has a core.
SECONDS_TO_WATCH = 0.1


@cache
def spin_briefly_if_busy() -> None:
    """On a busy machine, a thread that spins takes the core from the very thread that it waits for."""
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
