"""For starting a child process: a port for it, and its end when its parent is killed."""

import ctypes
import signal
import socket
import sys

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None  # not after a fork, where loading it can deadlock


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def end_with_parent(by: signal.Signals) -> None:
    """Call it in the child. Only Linux can do this."""
    if _libc:
        _libc.prctl(_PR_SET_PDEATHSIG, by)
