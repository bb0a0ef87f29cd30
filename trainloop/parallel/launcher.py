"""Starts the ranks of --num-devices, passes signals on to them, and returns their exit status. Imports no torch."""

import gc
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from trainloop.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE
from trainloop.parallel.environment import Position
from trainloop.parallel.signals import handling

LAUNCHER_PID = "TRAINLOOP_LAUNCHER_PID"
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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch_ranks(count: int, flags: Sequence[str]) -> int:
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        for rank in ranks:
            # As SIGTERM, because a terminal's Ctrl-C reaches the ranks too and would count as a second one.
            rank.send_signal(signal.SIGKILL if received.count(signal.SIGINT) > 1 else signal.SIGTERM)

    port = free_port()
    with handling(pass_on):
        try:
            for rank in range(count):
                position = Position(rank, count, rank, count, "127.0.0.1", port)
                env = os.environ | position.variables() | {LAUNCHER_PID: str(os.getpid())}
                ranks.append(subprocess.Popen([sys.executable, "-m", "trainloop.finetune", *flags], env=env))
            failure = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    if failure < 0 and received:
        return EXIT_INTERRUPTED
    if failure < 0:
        hint = " The machine may have run out of memory." if failure == -signal.SIGKILL else ""
        print(f"trainloop: error: a rank was ended by {signal.Signals(-failure).name}.{hint}", file=sys.stderr)
    return failure if failure in (0, EXIT_USAGE, EXIT_INTERRUPTED) else EXIT_FAILED


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The first exit status that is not 0, or else 0."""
    failure = 0
    deadline = math.inf
    while time.monotonic() < deadline:
        statuses = [rank.poll() for rank in ranks]
        failures = [status for status in statuses if status]
        if failures and not failure:
            failure = min(failures)  # a signal, if one of them was ended by one
            deadline = time.monotonic() + SECONDS_TO_FOLLOW
        if None not in statuses:
            break
        time.sleep(0.05)
    return failure
