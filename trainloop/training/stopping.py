"""When a run ends before its last step, and how the ranks come to one view of that."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainloop.checkpoint.format import Ranking, TrainState
from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.errors import UsageError, abridge, suggest
from trainloop.monitor.events import Event, to_json
from trainloop.parallel.world import World
from trainloop.processes import StopSignal
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.micro_batches import MicroBatcher

RANKING_SETTINGS = ("patience", "export_best", "num_checkpoints_to_keep")  # they act on which evaluation is best


class Callbacks:
    """Hands each event to the user's functions, and notes if one of them answers "stop"."""

    def __init__(self, functions: Sequence[Callable[[Event], Any]]) -> None:
        self.functions = functions
        self.asked_to_stop = False

    def __call__(self, event: Event) -> None:
        for function in self.functions:
            answer = function(json.loads(to_json(event)))  # a copy, as metrics.jsonl has it
            if isinstance(answer, str) and answer == "stop":
                self.asked_to_stop = True


@dataclass
class Stopping:
    config: Config
    ranking: Ranking
    state: TrainState
    callbacks: Callbacks
    any_rank_has_callbacks: bool
    signal: StopSignal
    stop_file: Path
    deadline: float  # on the monotonic clock

    def wants_to_leave(self) -> bool:
        """This rank's own view."""
        return bool(self.signal.received) or time.monotonic() > self.deadline or self.stop_file.exists()

    def evaluation_ends_run(self) -> bool:
        """Whether this step's evaluation has reached a target, or used up the patience."""
        config, state = self.config, self.state
        evaluation = state.evaluation_at(state.step)
        if state.step == 0 or not evaluation:
            return False
        if any(evaluation.get(metric, math.inf) < target for metric, target in config.targets().items()):
            return True
        return config.run.patience is not None and state.evaluations_since_best(self.ranking) >= config.run.patience

    def best_step(self) -> int | None:
        return self.state.best_step(self.ranking)

    def check_metric_names(self, metrics: dict[str, Any]) -> None:
        """One that is never measured never improves, and would end the run as if it had converged."""
        config = self.config
        needed = {metric: "a target" for metric, target in config.targets().items() if target}
        if asking := config.changed(RANKING_SETTINGS):
            needed[self.ranking.metric] = f"the task's headline, which {flag(asking[0])} needs"
        if config.run.best_metric:
            needed[self.ranking.metric] = "the --best-metric"
        measured = [name for name, value in metrics.items() if isinstance(value, int | float)]
        for metric, role in needed.items():
            if metric not in measured:
                raise UsageError(
                    f"{metric!r} is {role}, but the evaluation does not measure it.{suggest(metric, measured)} "
                    f"It measures {abridge(measured, 20)}."
                )


@dataclass
class Votes:
    """Signals, clocks and callbacks differ by rank, so the ranks vote on what to do next. One yes carries."""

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
