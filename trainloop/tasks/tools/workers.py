"""Where users' tools run: each episode's in a thread of its own, and all that are async on one event loop."""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

Job = tuple[Callable[[], Any], Future[Any]]
_ONE_LOOP = Lock()


class Worker:
    """Unlike an executor's, its thread does not keep the process from ending if a tool hangs."""

    def __init__(self, has_thread: bool) -> None:
        self._jobs: SimpleQueue[Job | None] | None = None
        if has_thread:
            self._jobs = SimpleQueue()
            Thread(target=_serve, args=(self._jobs,), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()
        if self._jobs is None:
            _run(work, result)
        else:
            self._jobs.put((work, result))
        return result


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # it holds the worker, which could then never be collected


def _run(work: Callable[[], Any], result: Future[Any]) -> None:
    try:
        value = work()
        if inspect.isawaitable(value):
            value = wait_for(value)
        result.set_result(value)
    except (
        Exception,
        SystemExit,
        asyncio.CancelledError,
    ) as error:  # a tool that runs the model's code may be told to exit
        result.set_exception(error)


def wait_for(value: Awaitable[Any]) -> Any:
    """Tools and rewards often share a client, which belongs to one event loop."""
    with _ONE_LOOP:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(_awaited(value), loop).result()


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"exit with {error}") from None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop
