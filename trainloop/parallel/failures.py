"""An error on one rank ends all the others, with its message. So does a rank that dies or freezes."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from trainloop.config.files import LAUNCHER_PID
from trainloop.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, describe, exit_status
from trainloop.parallel.heartbeat import BEATS_TO_LISTEN, GONE, blame, missing_ranks, read_beats, silent_ranks
from trainloop.parallel.launcher import tell_launcher
from trainloop.parallel.world import POLL_SECONDS, World, wait_until

SECONDS_TO_FAIL_ALIKE = 1.5  # bad data makes every rank raise, each at its own pace
SECONDS_TO_LISTEN = 2.0  # for the ranks' heartbeats, after a collective has failed
_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Connection (closed|reset) by peer|Timed out waiting|pair closure")


@contextmanager
def failing_together(world: World, before_exit: Callable[[BaseException], None]) -> Iterator[None]:
    """The news travels through the rendezvous store, so it also reaches a rank that is stuck in a collective.

    Such a rank cannot raise. It calls `before_exit` from another thread, and ends its process.
    """
    if world.size == 1:
        yield
        return
    has_raised, has_left = threading.Event(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(world, has_raised, has_left, before_exit), daemon=True)
    watcher.start()
    try:
        yield
        world.wait_for_everyone()
    except BaseException as error:
        has_raised.set()
        first_error = _announce(world, error)
        with suppress(Exception):
            before_exit(first_error)
        if not isinstance(first_error, KeyboardInterrupt):
            with suppress(dist.DistError):
                _wait_for_the_others(world, world.store)
        if first_error is not error:
            raise first_error from None
        raise
    finally:
        has_left.set()
        watcher.join()
    world.close()
    dist.barrier()  # rank 0 hosts the store, so it must be the last to leave it


def _announce(world: World, error: BaseException) -> BaseException:
    """Tell the others, and return the run's first error: a later one is mostly its echo."""
    try:
        if _is_broken_collective(error) and not world.store.check(["error"]):
            error = _explain(world, error)
    except dist.DistError:
        return missing_ranks([0], GONE)
    local = _announcement(world, error)
    first = local
    with suppress(dist.DistError):
        first = world.store.compare_set("error", "", local)
    is_same_error = json.loads(first)[1:] == json.loads(local)[1:]
    return error if is_same_error else _relayed(first)


def _wait_for_the_others(world: World, store: dist.Store) -> None:
    """Once a rank has left, they would hear only of a broken connection."""
    store.add("informed", 1)
    wait_until(lambda: store.add("informed", 0) >= world.size, SECONDS_TO_FAIL_ALIKE + 8 * POLL_SECONDS)
    if world.is_main:  # it hosts the store, at which they take a last look
        time.sleep(2 * POLL_SECONDS)


def _announcement(world: World, error: BaseException) -> bytes:
    return json.dumps([world.rank, exit_status(error), describe(error)]).encode()


def _is_broken_collective(error: BaseException) -> bool:
    if isinstance(error, TrainingError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or _BROKEN_COLLECTIVE.search(str(error)) is not None


def _explain(world: World, error: BaseException) -> TrainingError:
    """The libraries say that a connection broke or timed out, but not with whom."""
    world.heartbeat.is_waiting = True
    time.sleep(POLL_SECONDS)
    earlier = read_beats(world.store, world.size)
    time.sleep(SECONDS_TO_LISTEN)
    lost_touch = TrainingError(f"The ranks have lost touch: {error}. Check the network, and run again with --resume.")
    return blame(earlier, read_beats(world.store, world.size)) or lost_touch


def _watch(
    world: World, has_raised: threading.Event, has_left: threading.Event, before_exit: Callable[[BaseException], None]
) -> None:
    """It never calls the store before it is about to exit, since such a call blocks while rank 0 is frozen."""
    beats = polls_without_a_beat = 0  # counted, not timed: a scheduler may suspend the whole job
    while not has_left.wait(POLL_SECONDS):
        polls_without_a_beat = polls_without_a_beat + 1 if world.heartbeat.beats == beats else 0
        beats = world.heartbeat.beats
        error = None if has_raised.is_set() else _error_elsewhere(world)
        if error and (has_raised.wait(SECONDS_TO_FAIL_ALIKE) or has_left.is_set()):
            continue
        if polls_without_a_beat * POLL_SECONDS > world.timeout:
            error = missing_ranks([0], GONE)
        if error:
            _exit(world, error, before_exit)


def _exit(world: World, error: BaseException, before_exit: Callable[[BaseException], None]) -> None:
    def last_words() -> None:
        with suppress(OSError):
            print(f"trainloop: error: {describe(error)}", file=sys.stderr, flush=True)
        tell_launcher(error)
        with suppress(Exception):
            before_exit(error)
        with suppress(Exception):
            store = world.store.clone()
            store.compare_set("error", "", _announcement(world, error))
            _wait_for_the_others(world, store)

    thread = threading.Thread(target=last_words, daemon=True)  # the disk or the store may be what hangs
    thread.start()
    thread.join(timeout=5)
    os._exit(exit_status(error))


def _error_elsewhere(world: World) -> BaseException | None:
    launcher = os.environ.get(LAUNCHER_PID)
    if launcher and int(launcher) != os.getppid():
        return TrainingError("the process that started this rank is gone.")
    if world.heartbeat.announcement:
        return _relayed(world.heartbeat.announcement)
    return missing_ranks([0], GONE) if world.heartbeat.has_lost_the_store else _overdue_collective(world)


def _overdue_collective(world: World) -> TrainingError | None:
    """It comes before the libraries' own timeout, at which NCCL would abort a healthy rank without a word."""
    heard = world.heartbeat.heard_while_idle
    if len(heard) <= BEATS_TO_LISTEN:
        return None
    beats, silent = heard[-1], silent_ranks(heard[0], heard[-1])
    is_ahead = any(map(beats[world.rank].is_ahead_of, beats))
    are_overdue = [beat.has_deadline and beat.idle_seconds > world.timeout for beat in beats]
    all_are_stuck = all(is_overdue or rank in silent for rank, is_overdue in enumerate(are_overdue))
    if not (is_ahead or all_are_stuck):
        return None  # whoever waits for this rank decides
    return blame(heard[0], beats) or TrainingError(
        "No rank has made progress within --collective-timeout. A device, a disk or the network may hang. "
        "Run again with --resume."
    )


def _relayed(announcement: bytes) -> BaseException:
    rank, status, message = json.loads(announcement)
    kind = {EXIT_USAGE: UsageError, EXIT_INTERRUPTED: KeyboardInterrupt, EXIT_FAILED: TrainingError}[status]
    return kind(f"on rank {rank}: {message}")
