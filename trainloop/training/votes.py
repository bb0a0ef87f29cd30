"""Signals, clocks and callbacks differ by rank, so the ranks vote on what to do next. One yes carries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.parallel.world import World
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.micro_batches import MicroBatcher
from trainloop.training.stopping import Stopping


@dataclass
class Votes:
    world: World
    stopping: Stopping
    checkpointer: Checkpointer
    batcher: MicroBatcher
    # As last gathered:
    leave: bool = False  # save, and end the process
    stop: bool = False  # count the run as finished, as a callback asks
    save: bool = False  # by the clock
    micro_batches: int = 0  # the most that any rank has prepared for the next update

    def all_gather(self, sums: Mapping[str, Any] | None = None, grad_norm: Any = 0.0) -> tuple[dict[str, float], float]:
        """An update's sums and its norm travel in the same collective. Returns those of all ranks, as numbers."""
        own = {
            "leave": self.stopping.wants_to_leave(),
            "stop": self.stopping.callbacks.asked_to_stop,
            "save": self.checkpointer.is_overdue(),
            "micro_batches": len(self.batcher.prepared),
            "grad_norm": grad_norm,
        }
        totals, highest = self.world.sum_and_max(sums or {}, own)
        self.leave, self.stop, self.save = bool(highest["leave"]), bool(highest["stop"]), bool(highest["save"])
        self.micro_batches = int(highest["micro_batches"])
        return totals, highest["grad_norm"]
