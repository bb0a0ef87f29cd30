"""Finds the class that --task names, and builds the task with its data."""

import logging
import weakref
from pathlib import Path

import numpy as np

from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.data.dataset import Data
from trainloop.data.splits import load_data
from trainloop.errors import UsageError
from trainloop.models.integrity import is_checkpoint
from trainloop.tasks.answers.settings import metric_name
from trainloop.tasks.base import Task
from trainloop.tasks.snapshots import open_model
from trainloop.tasks.user_code import find_task

logger = logging.getLogger(__name__)


def prepare_task(config: Config, earlier_inputs: np.ndarray | None = None) -> tuple[Task, Data]:
    """The task and its encoded rows; no weights are loaded. `task.config` has what only the model could settle."""
    for name in config.changed(config.spec.ignores(config)):
        logger.warning("%s has no effect with --task %s.", flag(name), config.model.task)
    task = build_task(config)
    split_seed = config.optim.seed if task.split_seed is None else task.split_seed
    encode, key = task.encode_with_input, task.encoding_key()
    data = load_data(config, encode, key, task.columns, split_seed, task.strata, earlier_inputs)
    data = task.arrange_data(data)
    task.prepare_tests(data.tests)
    refuse_idle_metrics(task, config.settings()["metrics"])
    if best_metric := config.run.best_metric:
        task.higher_is_better = task.prefers_higher(best_metric)
        task.headline = best_metric
    return task, data


def build_task(config: Config) -> Task:
    task_class, start = find_task(config.spec.choose_class(config)), config.model.init_adapter
    if not (start and is_checkpoint(Path(start).expanduser())):
        return task_class(config)
    export = open_model(start, config.model.model_name, config.model.trust_remote_code)
    if export.adapter is None:
        raise UsageError(f"{start} holds no adapter. Make a model of it with `trainloop merge`, for --model-name.")
    task = task_class(config.replace(init_adapter=str(export.folder)))
    task.config = task.config.replace(init_adapter=start)
    weakref.finalize(task, export.close)  # its files are read when the task loads
    return task


def refuse_idle_metrics(task: Task, metrics: list[str] | None) -> None:
    """Those of which no test row could get a score. It is known before any weights are loaded."""
    measured = [metric.name for metric in task.row_metrics]
    for name in map(metric_name, metrics or []):
        if name not in measured:
            raise UsageError(
                f"--metrics {name} has no test row to score. It needs rows with a prompt and an answer, which for "
                "number holds a number, and for json is JSON."
            )
