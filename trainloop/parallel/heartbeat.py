"""Each rank's sign of life. From it, a rank that waits can tell a slow rank from one that is gone or stuck."""

import json
import threading
import time
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

SECONDS_PER_BEAT = 0.25
BEATS_PER_LOOK_AT_THE_CLOCK = 4  # asking for a thread's time lists all of the process's threads


@dataclass
class Beat:
    number: int = 0
    idle_seconds: float = 0.0  # for how long the rank has neither computed nor waited for others
    is_waiting: bool = False


class Heartbeat:
    """A thread, so that it goes on whatever the rank is doing. It also fetches the news of another rank's error."""

    def __init__(self, store: Any, rank: int) -> None:
        self.is_waiting = False
        self.beats = 0  # those that have reached the store
        self.announcement: bytes | None = None
        self.has_lost_the_store = False
        self._worker = threading.get_native_id()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._beat, args=(store.clone(), rank), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._ending.set()
        self._thread.join(timeout=2)  # it blocks for as long as the store's host is frozen

    def _beat(self, store: Any, rank: int) -> None:
        work, last_active = -1.0, time.monotonic()
        try:
            while not self._ending.is_set():
                if self.beats % BEATS_PER_LOOK_AT_THE_CLOCK == 0:
                    earlier_work, work = work, self._work_so_far()
                    if work != earlier_work or self.is_waiting:
                        last_active = time.monotonic()
                beat = Beat(self.beats + 1, time.monotonic() - last_active, self.is_waiting)
                store.set(f"beat/{rank}", json.dumps(vars(beat)))
                if store.check(["error"]):
                    self.announcement = store.get("error")
                self.beats += 1
                self._ending.wait(SECONDS_PER_BEAT)
        except dist.DistError:
            self.has_lost_the_store = True

    def _work_so_far(self) -> float:
        """The processor time of the thread that trains. It stands still in a write that never returns."""
        threads = psutil.Process().threads()
        worker = next((thread for thread in threads if thread.id == self._worker), threads[0])
        return worker.user_time + worker.system_time


def read_beats(store: Any, world_size: int) -> list[Beat]:
    keys = [f"beat/{rank}" for rank in range(world_size)]
    return [Beat(**json.loads(store.get(key))) if store.check([key]) else Beat() for key in keys]


def silent_ranks(earlier: list[Beat], later: list[Beat]) -> list[int]:
    return [rank for rank, beat in enumerate(later) if beat.number == earlier[rank].number]
