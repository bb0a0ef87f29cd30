"""Each rank's sign of life. From it, a rank that waits can tell a slow rank from one that is gone or stuck."""

import json
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch.distributed as dist

from trainloop import compat

SECONDS_PER_BEAT = 0.25
BEATS_TO_LISTEN = 8  # to the others, before one of them counts as silent


@dataclass
class Beat:
    number: int = 0
    idle_seconds: float = 0.0  # for how long the rank has neither got on nor waited for others
    is_waiting: bool = False  # at the store, or after a collective has failed
    collectives: dict[str, int] = field(default_factory=dict)  # by process group, how many it has entered

    def is_ahead_of(self, other: "Beat") -> bool:
        return any(count > other.collectives.get(group, count) for group, count in self.collectives.items())


class Heartbeat:
    """A thread, so that it goes on whatever the rank is doing. It also fetches the news of another rank's error."""

    def __init__(self, store: Any, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size, self.timeout = rank, world_size, timeout
        self.is_waiting = False
        self.beats = 0  # those that have reached the store
        self.announcement: bytes | None = None
        self.has_lost_the_store = False
        self.heard_while_idle: list[list[Beat]] = []  # all ranks' latest beats, once this one's timeout is over
        self._worker = threading.get_ident()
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
                earlier_progress, progress = progress, self._progress()
                if progress != earlier_progress or self.is_waiting:
                    last_active = time.monotonic()
                beat = Beat(self.beats + 1, time.monotonic() - last_active, self.is_waiting, compat.count_collectives())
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

    def _progress(self) -> list[Any]:
        """It changes whenever the thread that trains gets to another place in its code, or data goes to or from a disk.

        Processor time would not do, since a thread that waits for a GPU spins.
        """
        progress: list[Any] = []
        frame = sys._current_frames().get(self._worker)
        while frame:
            progress.append((id(frame.f_code), frame.f_lasti))
            frame = frame.f_back
        if hasattr(psutil.Process, "io_counters"):  # not on macOS
            counters = psutil.Process().io_counters()
            progress.append((counters.read_bytes + counters.write_bytes) // 2**20)  # more than a log's trickle
        return progress


def read_beats(store: Any, world_size: int) -> list[Beat]:
    keys = [f"beat/{rank}" for rank in range(world_size)]
    return [Beat(**json.loads(store.get(key))) if store.check([key]) else Beat() for key in keys]


def silent_ranks(earlier: list[Beat], later: list[Beat]) -> list[int]:
    return [rank for rank, beat in enumerate(later) if beat.number == earlier[rank].number]


def lagging_ranks(beats: list[Beat]) -> list[int]:
    """Those that others wait for, and that wait for nobody themselves."""
    waits = [beat.is_waiting or any(map(beat.is_ahead_of, beats)) for beat in beats]
    return [rank for rank, is_waiting in enumerate(waits) if not is_waiting] if any(waits) else []
