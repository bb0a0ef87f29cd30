"""Turns what the loop does into events, hands them to the sinks, and keeps the run's totals."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from trainloop.monitor.metrics import Event
from trainloop.monitor.timers import PHASES

Sink = Callable[[Event], None]


class Recorder:
    def __init__(self, sinks: list[Sink], totals: dict[str, dict[str, float]]) -> None:
        """`totals` holds running sums for the "run" and the "epoch". Checkpoints keep them, so they span a resume."""
        self.sinks, self.totals = sinks, totals

    def step(self, step: int, epoch: int, values: dict[str, Any], units: int) -> None:
        amounts = {name: values[name] for name in (*PHASES, "step_time", "tokens")} | {"updates": 1}
        if not values["skipped"]:
            amounts |= {"loss": values["train_loss_batch"] * units, "units": units}
        self._add(amounts)
        self._emit({"event": "step", "step": step, "epoch": epoch} | values)

    def evaluation(self, step: int, epoch: int, metrics: dict[str, Any], seconds: float) -> None:
        self._add({"eval_time": seconds})
        self._emit({"event": "eval", "step": step, "epoch": epoch} | metrics | {"eval_time": seconds})

    def samples(self, step: int, worst_rows: list[dict[str, Any]], generations: list[dict[str, str]]) -> None:
        self._emit({"event": "samples", "step": step, "worst_rows": worst_rows, "generations": generations})

    def save(self, step: int, seconds: float) -> None:
        self._add({"save_time": seconds})
        self._emit({"event": "save", "step": step, "save_time": seconds})

    def epoch(self, step: int, epoch: int) -> None:
        totals: Any = Counter(self.totals["epoch"])
        self.totals["epoch"] = {}
        event = {
            "event": "epoch",
            "step": step,
            "epoch": epoch,
            "num_iterations": totals["updates"],
            "avg_train_loss_epoch": totals["loss"] / totals["units"] if totals["units"] else math.nan,
            "train_time_per_epoch": totals["step_time"],
            "eval_time_per_epoch": totals["eval_time"],
        }
        self._emit(event | {f"avg_{phase}_per_epoch": totals[phase] / max(totals["updates"], 1) for phase in PHASES})

    def summary(self) -> dict[str, float]:
        totals: Any = Counter(self.totals["run"])
        return {
            "tokens": totals["tokens"],
            "tokens_per_second": totals["tokens"] / totals["step_time"] if totals["step_time"] else 0.0,
            "train_time": totals["step_time"],
        } | {name: float(totals[name]) for name in (*PHASES, "eval_time", "save_time")}

    def _add(self, amounts: dict[str, float]) -> None:
        for totals in self.totals.values():
            for name, amount in amounts.items():
                totals[name] = totals.get(name, 0) + amount

    def _emit(self, event: Event) -> None:
        for sink in self.sinks:
            sink(event)


class PrivateRecorder(Recorder):
    """Records only what does not depend on the training rows. That rules out all timings, and when a save fell due."""

    def step(self, step: int, epoch: int, values: dict[str, Any], units: int) -> None:
        self._emit({"event": "step", "step": step, "epoch": epoch, "learning_rate": values["learning_rate"]})

    def evaluation(self, step: int, epoch: int, metrics: dict[str, Any], seconds: float) -> None:
        self._emit({"event": "eval", "step": step, "epoch": epoch} | metrics)

    def save(self, step: int, seconds: float) -> None:
        pass

    def epoch(self, step: int, epoch: int) -> None:
        self._emit({"event": "epoch", "step": step, "epoch": epoch})

    def summary(self) -> dict[str, float]:
        return {}
