"""Ends the processes that tools have started once their run is over, even if that was killed. Imports no torch.

So it works from a process of its own. It knows a tool's processes in two ways: it is told the run's new children, and
it finds those that have lost their parent by a variable that they inherit.
"""

import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "TRAINLOOP_TOOL_PROCESS"
SECONDS_TO_END = 2.0  # between SIGTERM and SIGKILL


class Reaper:
    def __init__(self) -> None:
        self._mark = uuid.uuid4().hex
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A process that starts inside is a tool's."""
        if self._process is None:
            words = [sys.executable, "-P", __file__, str(os.getpid()), self._mark]
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(
                words, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
            )
        earlier, inherited = set(psutil.Process().children()), os.environ.get(MARK, "")
        os.environ[MARK] = f"{inherited} {self._mark}"  # this run may itself be a tool's process
        try:
            yield
        finally:
            os.environ.pop(MARK, None)
            os.environ.update({MARK: inherited} if inherited else {})
            for child in set(psutil.Process().children()) - earlier:
                self._tell(str(child.pid))

    def end_all(self) -> bool:
        """Returns whether any was still running."""
        if self._process is None:
            return False
        self._tell("")
        process, self._process = self._process, None
        process.communicate()
        return process.returncode != 0

    def _tell(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())


def _main(run: int, mark: str) -> bool:
    found: set[psutil.Process] = set()

    def listen() -> None:
        while line := sys.stdin.readline().strip():
            with suppress(psutil.Error):
                found.add(psutil.Process(int(line)))  # with its start time, so no later owner of the id is hit

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    while listener.is_alive() and os.getppid() == run:  # a fork of the run may hold the pipe open
        listener.join(timeout=1)

    for process in psutil.process_iter(["environ"]):
        if mark in (process.info["environ"] or {}).get(MARK, ""):
            found.add(process)
    for process in list(found):
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    running = list(filter(_is_running, found))
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in filter(_is_running, running):
            with suppress(psutil.Error):
                end(process)
        deadline = time.monotonic() + SECONDS_TO_END
        while any(map(_is_running, running)) and time.monotonic() < deadline:
            time.sleep(0.02)
    return bool(running)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    os._exit(_main(int(sys.argv[1]), sys.argv[2]))  # the listener may still hold standard input
