"""A run's events: the recorder that makes them, and metrics.jsonl, which stores them."""

import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)

Event = dict[str, Any]
Sink = Callable[[Event], None]

PHASES = ("data_time", "fwd_time", "bwd_time", "optim_step_time")
TIME_LABELS = {"data_time": "data", "fwd_time": "forward", "bwd_time": "backward", "optim_step_time": "optimiser"}
TIME_LABELS |= {"eval_time": "evaluation", "save_time": "saving"}
SAMPLING_LABELS = {"sampling_time": "sampling", "reward_time": "rewards"}  # only some tasks have these

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which every parser reads: NaN becomes null, and infinity 1e999."""
    replacements = {"NaN": "null", "Infinity": "1e999"}
    return _STRING_OR_CONSTANT.sub(lambda found: replacements.get(found[0], found[0]), json.dumps(value, indent=indent))


def read_events(path: Path) -> list[Event]:
    """The whole lines of a metrics file; a kill may have cut the last one short."""
    if not path.exists():
        return []
    events = []
    for line in path.read_bytes().splitlines():
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and isinstance(event.get("event"), str) and isinstance(event.get("step"), int):
            events.append(event)
    return events


def warn_of_missing_steps(path: Path, events: list[Event], last_step: int) -> None:
    present = {event["step"] for event in events if event["event"] == "step" and 0 < event["step"] <= last_step}
    if len(present) < last_step:
        first = next(step for step in range(1, last_step + 1) if step not in present)
        logger.warning(
            "%s is cut short or damaged: it lacks %d of %d updates, from update %d on. Its curves will have that gap.",
            path,
            last_step - len(present),
            last_step,
            first,
        )


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, event: Event) -> None:
        with self._open() as file:
            file.write(to_json(event) + "\n")

    def sync(self) -> None:
        """Called before a save, so that no checkpoint is ahead of the metrics after a power cut."""
        with self._open() as file:
            os.fsync(file.fileno())

    def _open(self) -> IO[str]:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        return os.fdopen(os.open(self.path, flags, 0o666), "a", encoding="utf-8")


@dataclass
class StepResult:
    """Of one update, over all ranks."""

    metrics: dict[str, float]  # the task's, "loss" among them
    num_targets: int
    grad_norm: float
    learning_rate: float
    tokens: int
    flops: float
    phase_seconds: dict[str, float]
    seconds: float
    skipped_rows: list[str] | None = None  # where its rows come from, if the update was skipped


class Recorder:
    def __init__(self, totals: dict[str, dict[str, float]], peak_flops: float) -> None:
        """`totals` holds running sums for the "run" and the "epoch". Checkpoints keep them, so they span a resume.

        `peak_flops` is what all devices together can do in a second, or 0 if that is unknown.
        """
        self.totals = totals
        self.peak_flops = peak_flops
        self.sinks: list[Sink] = []

    def step(self, step: int, epoch: int, result: StepResult) -> None:
        metrics = dict(result.metrics)
        loss = metrics.pop("loss", math.nan)
        event = {
            "event": "step",
            "step": step,
            "epoch": epoch,
            "train_loss_batch": loss,
            **metrics,
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "tokens": result.tokens,
            "skipped": result.skipped_rows is not None,
            **result.phase_seconds,
            "step_time": result.seconds,
            "model_flops": result.flops,
        }
        if self.peak_flops:
            event["mfu"] = result.flops / result.seconds / self.peak_flops

        self._add(result.phase_seconds | {"step_time": result.seconds, "tokens": result.tokens, "updates": 1})
        self._add({name: metrics[name] for name in SAMPLING_LABELS if name in metrics})
        if result.skipped_rows is None:
            self._add({"loss": loss * result.num_targets, "units": result.num_targets})
        else:
            event["rows"] = result.skipped_rows
        self._emit(event)

    def evaluation(self, step: int, epoch: int, metrics: dict[str, Any], seconds: float) -> None:
        self._add({"eval_time": seconds})
        self._emit({"event": "eval", "step": step, "epoch": epoch} | metrics | {"eval_time": seconds})

    def samples(
        self,
        step: int,
        worst_rows: list[dict[str, Any]],
        generations: list[dict[str, str]],
        tables: list[dict[str, Any]],
    ) -> None:
        event = {"event": "samples", "step": step, "worst_rows": worst_rows, "generations": generations}
        self._emit(event | {"tables": tables} if tables else event)

    def training_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._emit({"event": "training_samples", "step": step, "samples": samples})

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
        timed = [*PHASES, "eval_time", "save_time", *(name for name in SAMPLING_LABELS if name in totals)]
        return {
            "tokens": totals["tokens"],
            "tokens_per_second": totals["tokens"] / totals["step_time"] if totals["step_time"] else 0.0,
            "train_time": totals["step_time"],
        } | {name: float(totals[name]) for name in timed}

    def _add(self, amounts: dict[str, float]) -> None:
        for totals in self.totals.values():
            for name, amount in amounts.items():
                totals[name] = totals.get(name, 0) + amount

    def _emit(self, event: Event) -> None:
        for sink in self.sinks:
            sink(event)


class RedactingRecorder(Recorder):
    """Records only what does not depend on the training rows. That rules out all timings, and when a save fell due."""

    def step(self, step: int, epoch: int, result: StepResult) -> None:
        self._emit({"event": "step", "step": step, "epoch": epoch, "learning_rate": result.learning_rate})

    def evaluation(self, step: int, epoch: int, metrics: dict[str, Any], seconds: float) -> None:
        self._emit({"event": "eval", "step": step, "epoch": epoch} | metrics)

    def save(self, step: int, seconds: float) -> None:
        pass

    def epoch(self, step: int, epoch: int) -> None:
        self._emit({"event": "epoch", "step": step, "epoch": epoch})

    def summary(self) -> dict[str, float]:
        return {}
