"""What a sweep must know of its run before any trial starts. Finding it tokenises the rows, once for all trials."""

from dataclasses import dataclass
from typing import Any

import torch

from trainloop.config.config import Config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.errors import UsageError
from trainloop.parallel.environment import find_position
from trainloop.tasks.find import find_grader, prepare_task


@dataclass
class Outline:
    config: Config  # with the defaults that the task, the model and the rows settle
    total_steps: int
    training_rows: int
    fingerprints: dict[str, Any]


def outline(config: Config, world_size: int = 1) -> Outline:
    if find_position() is not None:
        raise UsageError("Trials start their own processes. Use the `trainloop` command, without a launcher.")
    # The precision changes nothing of this, and asking a GPU for it would take up memory there.
    task, data = prepare_task(resolve(config, Surroundings(world_size, "bf16" if torch.cuda.is_available() else "no")))
    find_grader(task, data.tests, config.settings()["metrics"])
    return Outline(task.config, task.make_schedule(data).total_steps, len(data.train), data.fingerprints())
