"""The signals that ask a process to stop, and what starting a child process takes. Imports no torch."""

import ctypes
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None  # not after a fork, where loading it can deadlock


@contextmanager
def handling(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Does nothing outside the main thread, where Python delivers no signals."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Their handlers run afterwards."""
    received: list[int] = []
    with handling(lambda number, _frame: received.append(number)):
        yield
    for number in received:
        signal.raise_signal(number)


class StopSignal:
    """A handler that notes the request. A second Ctrl-C raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.received: list[int] = []

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        self.received.append(number)
        if self.received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def end_with_parent(by: signal.Signals) -> None:
    """Call it in the child. Only Linux can do this."""
    if _libc:
        _libc.prctl(_PR_SET_PDEATHSIG, by)
