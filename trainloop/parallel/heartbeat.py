"""Each rank's sign of life. From it, a rank that waits can tell a slow rank from one that is gone or stuck."""

import json
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch.distributed as dist

from trainloop import compat
from trainloop.errors import TrainingError, abridge

GONE = "which gives no sign of life. It is frozen or was killed, perhaps for lack of memory"
STUCK = "which is alive, but has made no progress within --collective-timeout. Its disk or its device may hang"
SECONDS_PER_BEAT = 0.25
BEATS_TO_LISTEN = 8  # to the others, before one of them counts as silent


@dataclass
class Beat:
    number: int = 0
    idle_seconds: float = 0.0  # for how long the rank has neither made progress nor waited for others
    has_deadline: bool = False  # whether it is at work that must not take that long, even if nobody waits for it
    is_waiting: bool = False  # at the store, or after a collective has failed
    collectives: dict[str, int] = field(default_factory=dict)  # by process group, how many it has entered

    def is_ahead_of(self, other: "Beat") -> bool:
        return any(count > other.collectives.get(group, count) for group, count in self.collectives.items())


class Heartbeat:
    """A thread, so that it goes on whatever the rank is doing. It also fetches the news of another rank's error."""

    def __init__(self, store: Any, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size, self.timeout = rank, world_size, timeout
        self.is_waiting = self.has_deadline = False
        self.deadlines = 0  # how many it has been given
        self.beats = 0  # those that have reached the store
        self.announcement: bytes | None = None
        self.has_lost_the_store = False
        self.heard_while_idle: list[list[Beat]] = []  # all ranks' latest beats, once this one's timeout is over
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._beat, args=(store.clone(),), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._ending.set()
        self._thread.join(timeout=2)  # it blocks for as long as the store's host is frozen

    def _beat(self, store: Any) -> None:
        progress, last_active = None, time.monotonic()
        try:
            while not self._ending.is_set():
                has_deadline, collectives = self.has_deadline, compat.count_collectives()
                # Processor time would be no sign of progress, since a thread that waits for a GPU spins.
                earlier_progress, progress = progress, (self.deadlines, collectives, _disk_traffic())
                if progress != earlier_progress or self.is_waiting:
                    last_active = time.monotonic()
                beat = Beat(self.beats + 1, time.monotonic() - last_active, has_deadline, self.is_waiting, collectives)
                store.set(f"beat/{self.rank}", json.dumps(vars(beat)))
                if store.check(["error"]):
                    self.announcement = store.get("error")
                heard = []
                if beat.idle_seconds > self.timeout:
                    heard = [*self.heard_while_idle[-BEATS_TO_LISTEN:], read_beats(store, self.world_size)]
                self.heard_while_idle = heard
                self.beats += 1
                self._ending.wait(SECONDS_PER_BEAT)
        except dist.DistError:
            self.has_lost_the_store = True


def _disk_traffic() -> int:
    """In MiB, so that a log's trickle does not count."""
    if not hasattr(psutil.Process, "io_counters"):  # as on macOS
        return 0
    counters = psutil.Process().io_counters()
    return (counters.read_bytes + counters.write_bytes) // 2**20


def read_beats(store: Any, world_size: int) -> list[Beat]:
    keys = [f"beat/{rank}" for rank in range(world_size)]
    return [Beat(**json.loads(store.get(key))) if store.check([key]) else Beat() for key in keys]


def silent_ranks(earlier: list[Beat], later: list[Beat]) -> list[int]:
    return [rank for rank, beat in enumerate(later) if beat.number == earlier[rank].number]


def lagging_ranks(beats: list[Beat]) -> list[int]:
    """Those that others wait for, and that wait for nobody themselves."""
    waits = [beat.is_waiting or any(map(beat.is_ahead_of, beats)) for beat in beats]
    return [rank for rank, is_waiting in enumerate(waits) if not is_waiting] if any(waits) else []


def blame(earlier: list[Beat], later: list[Beat]) -> TrainingError | None:
    """The error that names the ranks which hold the others up, if the beats show any."""
    if silent := silent_ranks(earlier, later):
        return missing_ranks(silent, GONE)
    if lagging := lagging_ranks(later):
        return missing_ranks(lagging, STUCK)
    return None


def missing_ranks(ranks: list[int], why: str) -> TrainingError:
    return TrainingError(f"Waited in vain for rank {abridge(ranks)}, {why}. Run again with --resume.")
