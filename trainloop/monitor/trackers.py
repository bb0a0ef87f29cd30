"""Sends events to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers."""

import logging
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from accelerate import tracking

from trainloop.config.config import Config
from trainloop.errors import UsageError, describe
from trainloop.monitor.events import Event

logger = logging.getLogger(__name__)

SECTIONS = {"step": "train", "eval": "eval", "epoch": "epoch", "save": "save"}
SECONDS_TO_START, SECONDS_TO_FINISH = 20.0, 120.0  # how long a run waits for a tracker


def check_trackers(names: list[str]) -> None:
    installed = [str(kind) for kind in tracking.get_available_trackers()]
    if missing := [name for name in names if name not in installed]:
        raise UsageError(f"--report-to {missing[0]} needs its library. Install it with: pip install {missing[0]}")


class Tracker(ABC):
    """One run at one service. Its methods may block or fail, and are all called from one thread."""

    client: Any

    @abstractmethod
    def start(self, folder: Path, name: str, first_step: int, run_id: str | None) -> str | None:
        """Go on with the run of this id, or else start one. Returns its id, if it has one."""

    def store(self, settings: dict[str, Any]) -> None:
        self.client.store_init_configuration(settings)

    def log(self, values: dict[str, float], step: int) -> None:
        self.client.log(values, step=step)

    def finish(self, status: str) -> None:
        self.client.finish()


class TensorBoard(Tracker):
    def start(self, folder: Path, name: str, first_step: int, run_id: str | None) -> str | None:
        # purge_step hides what a crashed run logged beyond its checkpoint.
        purge_step = first_step + 1 if first_step else 0
        self.client = tracking.TensorBoardTracker("tensorboard", str(folder), purge_step=purge_step)
        self.client.start()
        return None


class WeightsAndBiases(Tracker):
    def start(self, folder: Path, name: str, first_step: int, run_id: str | None) -> str | None:
        project, resume = os.environ.get("WANDB_PROJECT", "trainloop"), "allow" if run_id else None
        self.client = tracking.WandBTracker(project, name=name, dir=str(folder), id=run_id, resume=resume)
        self.client.start()
        self.client.run.define_metric("*", step_metric="step")
        return self.client.run.id

    def log(self, values: dict[str, float], step: int) -> None:
        # Its own step can only rise, so it would drop the updates that a resume repeats.
        self.client.log(values | {"step": step})

    def finish(self, status: str) -> None:
        if status == "interrupted":
            self.client.run.mark_preempting()
        self.client.run.finish(exit_code=int(status in ("failed", "interrupted")))


class MLflow(Tracker):
    def start(self, folder: Path, name: str, first_step: int, run_id: str | None) -> str | None:
        if run_id and not self._has_run(run_id):
            logger.warning("MLflow no longer has this run, %s, so the rest of it goes into a new one.", run_id)
            run_id = None
        self.client = tracking.MLflowTracker("trainloop", run_id=run_id, run_name=name)
        self.client.start()
        return self.client.active_run.info.run_id

    def _has_run(self, run_id: str) -> bool:
        import mlflow

        try:
            return mlflow.get_run(run_id).info.lifecycle_stage == "active"
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def store(self, settings: dict[str, Any]) -> None:
        if not self.client.active_run.data.params:  # a run's parameters cannot change there
            super().store(settings)

    def finish(self, status: str) -> None:
        import mlflow

        mlflow.end_run({"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))


KINDS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


class CallThread:
    """Makes the calls to one tracker, in order, on a thread of its own. A server that is down holds up no update."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.failures = 0
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, call: Callable[..., object], *arguments: Any) -> None:
        self._calls.put(partial(call, *arguments))

    def wait(self, seconds: float) -> bool:
        """For all calls so far, but not for long. Returns whether they are done."""
        done = threading.Event()
        self.send(done.set)
        return done.wait(seconds)

    def close(self) -> None:
        if not self.wait(SECONDS_TO_FINISH) or self.failures:
            logger.warning("%s may lack some of this run. metrics.jsonl has all of it.", self.name)
        self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except Exception as error:
                self.failures += 1
                if self.failures == 1:
                    logger.warning("--report-to %s has failed, and the run goes on: %s", self.name, describe(error))


class Trackers:
    def __init__(self, config: Config, folder: Path, first_step: int, run_ids: dict[str, str]) -> None:
        """Each tracker goes on with its run in `run_ids`, or else starts one and enters it there."""
        settings = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in config.settings().items()
            if value is not None
        }

        def start(name: str, tracker: Tracker) -> None:
            if run_id := tracker.start(folder, config.run.run_name or folder.name, first_step, run_ids.get(name)):
                run_ids[name] = run_id
            tracker.store(settings)

        self.trackers: list[tuple[Tracker, CallThread]] = []
        for name in config.run.report_to or []:
            tracker, thread = KINDS[name](), CallThread(name)
            thread.send(start, name, tracker)
            thread.wait(SECONDS_TO_START)  # so that the first checkpoint has the run's id
            self.trackers.append((tracker, thread))

    def __call__(self, event: Event) -> None:
        if section := SECTIONS.get(event["event"]):
            numbers = {
                name: value for name, value in event.items() if isinstance(value, int | float) and name != "step"
            }
            values = {f"{section}/{name}": float(value) for name, value in numbers.items() if math.isfinite(value)}
            for tracker, thread in self.trackers:
                thread.send(tracker.log, values, event["step"])

    def close(self, status: str) -> None:
        while self.trackers:
            tracker, thread = self.trackers.pop()
            thread.send(tracker.finish, status)
            thread.close()
