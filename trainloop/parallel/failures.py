"""An error on one rank ends all the others, with its message."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from trainloop.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, describe, exit_status
from trainloop.parallel.launcher import LAUNCHER_PID
from trainloop.parallel.world import POLL_SECONDS, World, wait_until

SECONDS_TO_FAIL_ALIKE = 1.5  # bad data makes every rank raise, each at its own pace


@contextmanager
def failing_together(world: World, before_exit: Callable[[BaseException], None]) -> Iterator[None]:
    """The news travels through the rendezvous store, so it also reaches a rank that is stuck in a collective.

    Such a rank cannot raise. It calls `before_exit` from another thread, and ends its process.
    """
    if world.size == 1:
        yield
        return
    ending = threading.Event()
    watcher = threading.Thread(target=_watch, args=(world.store.clone(), ending, before_exit), daemon=True)
    watcher.start()
    try:
        yield
        world.wait_for_everyone()
    except BaseException as error:
        ending.set()
        first_error = _announce(world, error)
        if first_error is not error:
            raise first_error from None
        raise
    finally:
        ending.set()
        watcher.join()
    dist.barrier()  # rank 0 hosts the store, so it must be the last to leave it


def _announce(world: World, error: BaseException) -> BaseException:
    """Tell the others, and return the run's first error: a later one is mostly its echo."""
    local = json.dumps([world.rank, exit_status(error), describe(error)]).encode()
    first = local
    with suppress(dist.DistError):
        first = world.store.compare_set("error", "", local)
        world.store.add("informed", 1)
        deadline = time.monotonic() + SECONDS_TO_FAIL_ALIKE + 8 * POLL_SECONDS
        if not isinstance(error, KeyboardInterrupt):
            wait_until(lambda: world.store.add("informed", 0) >= world.size or time.monotonic() > deadline)
    is_same_error = json.loads(first)[1:] == json.loads(local)[1:]
    return error if is_same_error else _relayed(first)


def _watch(store: Any, ending: threading.Event, before_exit: Callable[[BaseException], None]) -> None:
    while not ending.wait(POLL_SECONDS):
        error = _error_elsewhere(store)
        if error is None:
            continue
        if ending.wait(SECONDS_TO_FAIL_ALIKE):
            return
        try:
            before_exit(error)
            print(f"trainloop: error: {describe(error)}", file=sys.stderr, flush=True)
            store.add("informed", 1)
        finally:
            os._exit(exit_status(error))


def _error_elsewhere(store: Any) -> BaseException | None:
    launcher = os.environ.get(LAUNCHER_PID)
    if launcher and int(launcher) != os.getppid():
        return TrainingError("the process that started this rank is gone.")
    try:
        return _relayed(store.get("error")) if store.check(["error"]) else None
    except dist.DistError:
        return TrainingError("lost the connection to rank 0.")


def _relayed(announcement: bytes) -> BaseException:
    rank, status, message = json.loads(announcement)
    kind = {EXIT_USAGE: UsageError, EXIT_INTERRUPTED: KeyboardInterrupt, EXIT_FAILED: TrainingError}[status]
    return kind(f"on rank {rank}: {message}")
