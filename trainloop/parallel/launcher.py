"""Starts the ranks of --num-devices and returns their exit status, or starts Ray. Imports no torch."""

import gc
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from trainloop.config.files import LAUNCHER_PID
from trainloop.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, describe, report
from trainloop.parallel.environment import Position
from trainloop.processes import free_port, handling

ERROR_FILE = "TRAINLOOP_ERROR_FILE"
SECONDS_TO_FOLLOW = 10  # how long the others get to end once a rank has failed


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """For a rank's start. Importing the libraries makes many objects and no garbage, and collecting adds seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def tell_launcher(error: BaseException) -> None:
    """The first rank to fail leaves its message for `launch_ranks`, if that is what started it."""
    if ERROR_FILE in os.environ:
        with suppress(OSError), Path(os.environ[ERROR_FILE]).open("x", encoding="utf-8", errors="replace") as file:
            file.write(describe(error))


class Ending(NamedTuple):
    status: int
    message: str  # of a failure; it has been printed
    got_ctrl_c: bool


def launch_ranks(count: int, flags: Sequence[str], module: str = "trainloop.finetune") -> Ending:
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        for rank in ranks:
            # As SIGTERM, because a terminal's Ctrl-C reaches the ranks too and would count as a second one.
            rank.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else signal.SIGTERM)

    port = free_port()
    with handling(pass_on), tempfile.TemporaryDirectory() as folder:
        error_file = Path(folder, "error")
        try:
            for rank in range(count):
                position = Position(rank, count, rank, count, "127.0.0.1", port)
                env = os.environ | position.variables() | {LAUNCHER_PID: str(os.getpid()), ERROR_FILE: str(error_file)}
                ranks.append(subprocess.Popen([sys.executable, "-m", module, *flags], env=env))
            rank, failure = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        message = error_file.read_text(encoding="utf-8") if error_file.exists() else "The run failed; see its log."
    if failure < 0 and received:
        return Ending(EXIT_INTERRUPTED, message, signal.SIGINT in received)
    if failure < 0:
        message = f"rank {rank} was ended by {signal.Signals(-failure).name}. Run again with --resume."
        if -failure == signal.SIGKILL:
            message += " If the machine ran out of memory, set --memory-limit."
        report(TrainingError(message))
    status = failure if failure in (0, EXIT_USAGE, EXIT_INTERRUPTED) else EXIT_FAILED
    return Ending(status, message, signal.SIGINT in received)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> tuple[int, int]:
    """The first rank whose exit status is not 0, and that status; or else 0 and 0."""
    rank = failure = 0
    deadline = math.inf
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        failures = [status for status in statuses if status]
        if failures and not failure:
            failure = min(failures)  # a signal, if one of them was ended by one
            rank = statuses.index(failure)
            deadline = time.monotonic() + SECONDS_TO_FOLLOW
        if None not in statuses:
            break
        time.sleep(0.05)
    return rank, failure


def start_ray(address: str | None = None, min_cpus: int = 1) -> None:
    """Join the cluster at `address` or $RAY_ADDRESS, or else start a local one on loopback that reports no usage."""
    if find_spec("ray") is None:
        raise UsageError("Ray is not installed. Install it with: pip install 'ray[train,tune]'")
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    if address:
        ray.init(address=address)
    else:
        ray.init(address="local", include_dashboard=False, num_cpus=max(min_cpus, os.cpu_count() or 1))
