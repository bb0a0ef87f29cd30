"""Sends events to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers."""

import logging
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import tracking

from trainloop.config.config import Config
from trainloop.errors import UsageError
from trainloop.monitor.metrics import Event

logger = logging.getLogger(__name__)

SECTIONS = {"step": "train", "eval": "eval", "epoch": "epoch", "save": "save"}


def check_trackers(names: list[str]) -> None:
    installed = [str(kind) for kind in tracking.get_available_trackers()]
    if missing := [name for name in names if name not in installed]:
        raise UsageError(f"--report-to {missing[0]} needs its library. Install it with: pip install {missing[0]}")


def _mlflow_run(run_id: str) -> dict[str, str]:
    import mlflow

    with suppress(mlflow.MlflowException):
        run = mlflow.get_run(run_id).info
        if run.lifecycle_stage == "active":
            return {"run_id": run_id}
    logger.warning("MLflow no longer has this run, %s, so the rest of it goes into a new one.", run_id)
    return {}


class Trackers:
    def __init__(self, config: Config, folder: Path, first_step: int, run_ids: dict[str, str]) -> None:
        """Each tracker goes on with its run in `run_ids`, or else starts one and enters it there."""
        run_name = config.run.run_name or folder.name
        options: dict[str, Any] = {
            # purge_step hides what a crashed run logged beyond its checkpoint.
            "tensorboard": {
                "run_name": "tensorboard",
                "logging_dir": str(folder),
                "purge_step": first_step + 1 if first_step else 0,
            },
            "wandb": {
                "run_name": os.environ.get("WANDB_PROJECT", "trainloop"),
                "name": run_name,
                "dir": str(folder),
                "id": run_ids.get("wandb"),
                "resume": "allow" if "wandb" in run_ids else None,
            },
            "mlflow": {"experiment_name": "trainloop", "run_name": run_name},
        }
        names = config.run.report_to or []
        if "mlflow" in names and "mlflow" in run_ids:
            options["mlflow"] |= _mlflow_run(run_ids["mlflow"])
        self.trackers = [tracking.LOGGER_TYPE_TO_CLASS[name](**options[name]) for name in names]
        settings = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in config.settings().items()
            if value is not None
        }
        for tracker in self.trackers:
            tracker.start()
            if tracker.name == "wandb":
                run_ids["wandb"] = tracker.run.id
            if tracker.name == "mlflow":
                run_ids["mlflow"] = tracker.active_run.info.run_id
                if tracker.active_run.data.params:  # a run's parameters cannot change there
                    continue
            tracker.store_init_configuration(settings)

    def __call__(self, event: Event) -> None:
        if section := SECTIONS.get(event["event"]):
            numbers = {
                name: value for name, value in event.items() if isinstance(value, int | float) and name != "step"
            }
            values = {f"{section}/{name}": float(value) for name, value in numbers.items() if math.isfinite(value)}
            for tracker in self.trackers:
                tracker.log(values, step=event["step"])

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()
