"""The one way to call the user's rewards, metrics, tools and environments. Imports no torch.

Such code may raise, exit, hang or change the working directory. None of that passes without its name and its row.
"""

import asyncio
import inspect
import logging
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from types import FrameType
from typing import Any

from trainloop.errors import CodeFailed, Interrupted, describe

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800.0
SECONDS_TO_NOTICE = 30.0  # after which the log names a call that is still running
SECONDS_OF_GRACE = 5.0  # a run that is asked to stop waits this long for a call
POLL_SECONDS = 0.5
_WAKE_UP = signal.SIGURG  # it is ignored by default, so one that comes too late does no harm
SIGNALS_BEFORE_FORCE = 4  # so that a call has time to clean up
HAS_GIVEN_UP = threading.Event()  # on any call in this process, whose threads may then never end


@dataclass
class UserCall:
    name: str  # as in "The reward length"
    where: str  # as in "on rows.jsonl:2"
    function: Callable[[], Any]  # it may be async
    worker: "Worker | None" = None  # without one it runs in this thread, which libraries that set alarms need
    advice: str = ""  # for a function that cannot take its arguments
    has_own_limit: bool = False  # if so, --code-timeout does not apply
    # What came of it:
    is_done: bool = False  # False if it was left running
    value: Any = None
    error: BaseException | None = None

    def __str__(self) -> str:
        return f"{self.name}, {self.where},"

    def fault(self, what: str) -> CodeFailed:
        return CodeFailed(f"{self} {what}")


class _Running:
    """A call under way. Whichever thread it ends in, it changes only this."""

    def __init__(self, call: UserCall) -> None:
        self.call = call
        self.outcome: Future[Any] = Future()
        self.ended_in: str | None = None  # the working directory
        self.awaiting: Future[None] | None = None
        self.task: asyncio.Task[None] | None = None  # once the event loop has got to it

    @property
    def error(self) -> BaseException | None:
        return self.outcome.exception() if self.outcome.done() else None

    def execute(self) -> None:
        try:
            value = self.call.function()
        except BaseException as error:
            self._end(error=error)
            return
        if inspect.isawaitable(value):
            self.awaiting = _users_loop.schedule(self._await(value))
        else:
            self._end(value)

    async def _await(self, value: Awaitable[Any]) -> None:
        self.task = asyncio.current_task()
        try:
            self._end(await value)
        except BaseException as error:
            self._end(error=error)

    def _end(self, value: Any = None, error: BaseException | None = None) -> None:
        self.ended_in = _working_directory()
        if error is None:
            self.outcome.set_result(value)
        else:
            self.outcome.set_exception(error)

    def settle(self) -> None:
        """Whatever it does from now on is ignored."""
        if self.outcome.done():
            self.call.is_done, self.call.error = True, self.error
            self.call.value = None if self.error else self.outcome.result()
            return
        HAS_GIVEN_UP.set()
        if self.awaiting:
            self.awaiting.cancel()


def results_of(calls: Sequence[UserCall]) -> list[Any]:
    """Those that have a worker or are async run side by side. The first that fails raises CodeFailed."""
    _run(calls, FIRST_EXCEPTION, seconds=None)
    for call in calls:
        error = call.error
        if isinstance(error, SystemExit):
            raise call.fault(f"calls sys.exit({error.code!r}). Return a value instead.") from None
        if error is not None:
            advice = call.advice if isinstance(error, TypeError | AttributeError | IndexError) else ""
            raise call.fault(f"fails with {describe(error).rstrip('.')}. {advice}".strip()) from error
    return [call.value for call in calls]


def attempt(calls: Sequence[UserCall], seconds: float | None = None) -> None:
    """For calls whose failure need not end the run. After `seconds`, those that are not done are left running."""
    for call in calls:
        call.has_own_limit = seconds is not None
    _run(calls, ALL_COMPLETED, seconds)


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return str(Path.cwd())
    return None


@dataclass
class _Supervisor:
    timeout: float = DEFAULT_TIMEOUT
    wants_to_leave: Callable[[], bool] = lambda: False
    folder: str | None = field(default_factory=_working_directory)
    _reported: set[tuple[str, str]] = field(default_factory=set)

    def reason_to_give_up(self, call: UserCall, seconds: float) -> Exception | None:
        """For a call that has been running so long."""
        if seconds > SECONDS_OF_GRACE and self.wants_to_leave():
            self._report(call.name, "left", f"{call} is still running, and the run stops without waiting for it.")
            return Interrupted()
        if seconds > self.timeout and not call.has_own_limit:
            return call.fault(f"has not returned within --code-timeout {self.timeout:g}. Mend it, or raise that.")
        if seconds > SECONDS_TO_NOTICE:
            self._report(call.name, "slow", f"{call} has been running for {seconds:.0f} seconds. The run waits for it.")
        return None

    def return_to_folder(self, calls: Sequence[_Running]) -> None:
        if self.folder is None or _working_directory() == self.folder:
            return
        os.chdir(self.folder)
        # All threads share it, so any call that has ended elsewhere may have done it.
        suspects = {each.call.name: each.call for each in reversed(calls) if each.ended_in != self.folder}
        who = " or ".join(map(str, suspects.values())) or "Code that was left running"
        self._report(
            " ".join(sorted(suspects)),
            "chdir",
            f"{who} has changed the working directory, and it is changed back. All calls share it, so give absolute "
            "paths, or cwd= to a subprocess.",
        )

    def _report(self, name: str, kind: str, message: str) -> None:
        if (name, kind) not in self._reported:
            self._reported.add((name, kind))
            logger.error("%s", message)  # of the other ranks' logs, only errors are shown


_supervisor: ContextVar[_Supervisor | None] = ContextVar("supervisor", default=None)


@contextmanager
def supervised(timeout: float, wants_to_leave: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Inside, a call fails after `timeout` seconds, and raises Interrupted if the run is to stop while it hangs."""
    token = _supervisor.set(_Supervisor(timeout, wants_to_leave))
    try:
        yield
    finally:
        _supervisor.reset(token)


def _run(calls: Sequence[UserCall], until: str, seconds: float | None) -> None:
    supervisor = _supervisor.get() or _Supervisor()
    supervisor.return_to_folder([])
    started: list[_Running] = []
    try:
        for call in calls:
            started.append(running := _Running(call))
            if call.worker:
                call.worker.jobs.put(running)
                continue
            _run_here(running, supervisor)
            if until == FIRST_EXCEPTION and running.error:
                return
        _wait(started, until, seconds, supervisor)
    finally:
        has_failed = until == FIRST_EXCEPTION and any(running.error for running in started)
        blocking = None if has_failed else _users_loop.leave_if_blocked(started)
        for running in started:
            running.settle()
        supervisor.return_to_folder(started)
    if blocking:  # the others have timed out through no fault of theirs
        raise blocking.fault("is async, but blocks, and so holds up all async calls. Make it a plain function.")


def _wait(calls: list[_Running], until: str, seconds: float | None, supervisor: _Supervisor) -> None:
    started, limit = time.monotonic(), seconds or math.inf
    while (waited := time.monotonic() - started) < limit:
        wait([each.outcome for each in calls], min(POLL_SECONDS, limit - waited), until)
        unfinished = [each.call for each in calls if not each.outcome.done()]
        if not unfinished or (until == FIRST_EXCEPTION and any(each.error for each in calls)):
            return
        if reason := supervisor.reason_to_give_up(unfinished[0], time.monotonic() - started):
            raise reason


class _GivenUp(BaseException):
    """`except Exception` does not catch it."""


def _raise_again_at_the_next_line(frame: FrameType | None) -> None:
    """A loop around a bare `except:` swallows every exception from inside its `try`, but not one from its handler."""

    def trace(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line":
            raise _GivenUp  # which also ends the tracing
        return trace

    while frame and frame.f_code is not _Running.execute.__code__:
        frame.f_trace, frame = trace, frame.f_back
    sys.settrace(lambda *_: None)


def _run_here(running: _Running, supervisor: _Supervisor) -> None:
    """Another thread keeps the time. To end the call it sends a signal, which only the main thread can receive."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    started, has_returned = time.monotonic(), threading.Event()
    reasons: list[Exception] = []

    def watch() -> None:
        while not has_returned.wait(POLL_SECONDS):
            reason = supervisor.reason_to_give_up(running.call, time.monotonic() - started)
            if reason and in_main_thread:
                reasons.append(reason)
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)

    def give_up(_number: int, frame: FrameType | None) -> None:
        if reasons and not has_returned.is_set():
            HAS_GIVEN_UP.set()
            if len(reasons) > SIGNALS_BEFORE_FORCE:
                _raise_again_at_the_next_line(frame)
            raise _GivenUp

    previous = signal.signal(_WAKE_UP, give_up) if in_main_thread else None
    previous_trace = sys.gettrace()
    threading.Thread(target=watch, daemon=True).start()
    try:
        with suppress(_GivenUp):
            running.execute()
            has_returned.set()
    finally:
        has_returned.set()
        if reasons:
            sys.settrace(previous_trace)
        if in_main_thread:
            signal.signal(_WAKE_UP, previous or signal.SIG_DFL)
    if isinstance(running.error, KeyboardInterrupt):
        raise running.error
    if reasons:  # even if it has caught the exception, and returned something
        raise reasons[0]
    supervisor.return_to_folder([running])


class Worker:
    """A thread for one episode's calls. Unlike an executor's, it does not keep the process alive if one hangs."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Running | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self.jobs,), daemon=True).start()
        weakref.finalize(self, self.jobs.put, None)


def _serve(jobs: SimpleQueue[_Running | None]) -> None:
    while running := jobs.get():
        running.execute()
        del running  # it holds the worker, which could then never be collected


class EventLoop:
    """It runs in a thread of its own, so that, unlike `asyncio.run`, it works in a notebook too."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def schedule(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_forever, args=(self._loop,), daemon=True).start()
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = self.schedule(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def leave_if_blocked(self, calls: Sequence[_Running]) -> UserCall | None:
        """Returns the call that keeps it from the others. Later ones then get a new loop."""
        unfinished = [each for each in calls if each.awaiting and not each.outcome.done()]
        if not unfinished:
            return None
        have_all_begun, current = all(each.task for each in unfinished), asyncio.current_task(self._loop)
        if have_all_begun and wait([self.schedule(asyncio.sleep(0))], 2 * POLL_SECONDS).done:
            return None
        self._loop = None
        return next((each for each in unfinished if each.task is current), unfinished[0]).call


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # from a task; whoever awaits it gets them too
            loop.run_forever()


_users_loop = EventLoop()  # one for all, since tools and rewards often share a client, which belongs to its loop
