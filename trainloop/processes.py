"""Keeps a child process from outliving a parent that was killed."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None  # not after a fork, where loading it can deadlock


def end_with_parent(by: signal.Signals) -> None:
    """Call it in the child. Only Linux can do this."""
    if _libc:
        _libc.prctl(_PR_SET_PDEATHSIG, by)
