"""Sends events to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers."""

import math
import os
from pathlib import Path
from typing import Any

from accelerate import tracking

from trainloop.config.config import Config
from trainloop.errors import UsageError
from trainloop.monitor.metrics import Event

SECTIONS = {"step": "train", "eval": "eval", "epoch": "epoch", "save": "save"}


def check_trackers(names: list[str]) -> None:
    installed = [str(kind) for kind in tracking.get_available_trackers()]
    if missing := [name for name in names if name not in installed]:
        raise UsageError(f"--report-to {missing[0]} needs its library. Install it with: pip install {missing[0]}")


class Trackers:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        options: dict[str, Any] = {
            # purge_step hides what a crashed run logged beyond its checkpoint.
            "tensorboard": {
                "run_name": "tensorboard",
                "logging_dir": str(folder),
                "purge_step": first_step + 1 if first_step else 0,
            },
            "wandb": {
                "run_name": os.environ.get("WANDB_PROJECT", "trainloop"),
                "name": folder.name,
                "dir": str(folder),
            },
            "mlflow": {"experiment_name": "trainloop", "run_name": folder.name},
        }
        self.trackers = [tracking.LOGGER_TYPE_TO_CLASS[name](**options[name]) for name in config.run.report_to or []]
        settings = {name: value for name, value in config.settings().items() if value is not None}
        for tracker in self.trackers:
            tracker.start()
            tracker.store_init_configuration(
                {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
            )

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
