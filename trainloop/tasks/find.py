"""Builds the task that the settings name, with its data."""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from trainloop.config.config import Config
from trainloop.config.own_settings import with_declared_defaults
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks.shared import SamplingSettings, metric_name
from trainloop.data.dataset import Data, Examples, Part
from trainloop.data.splits import load_data
from trainloop.data.streams.streamed import load_streams
from trainloop.errors import UsageError, suggest
from trainloop.export.history import history_of_new_run
from trainloop.models.integrity import is_checkpoint
from trainloop.models.lora.saved import SavedAdapter
from trainloop.tasks.base import Grader, Task
from trainloop.tasks.causal import encoder_of
from trainloop.tasks.classes import find_task, refuse_removed_names
from trainloop.tasks.reference import references_of
from trainloop.tasks.sampler import Sampler
from trainloop.tasks.snapshots import open_model

logger = logging.getLogger(__name__)


@runtime_checkable
class Stratified(Protocol):
    def strata(self, part: Part) -> np.ndarray | None:
        """A class for each row. --test-size then keeps the classes' shares."""


def prepare_task(config: Config, earlier_inputs: np.ndarray | None = None) -> tuple[Task, Data]:
    """The task and its encoded rows; no weights are loaded. `task.config` has what the model and the rows settle."""
    for name in config.changed(config.spec.ignores(config)):
        logger.warning("%s has no effect with --task %s.", flag(name), config.model.task)
    task = build_task(config)
    if not (config.spec.class_path or references_of(task)) and config.changed(["reference_model"]):
        raise UsageError("--reference-model has no effect, as the task has no trainloop.ReferenceModel. Drop it.")
    has_sampler = any(isinstance(member, Sampler) for member in vars(task).values())
    if not (config.spec.class_path or has_sampler):
        for name in config.changed(names_in(SamplingSettings)):
            logger.warning("%s has no effect unless the task reads it, as it has no trainloop.Sampler.", flag(name))
    split_seed = config.optim.seed if task.split_seed is None else task.split_seed
    strata = task.strata if isinstance(task, Stratified) else lambda part: None
    encoding = encoder_of(task), task.encoding_key(), task.columns
    if earlier_inputs is None:
        earlier_inputs = history_of_new_run(config).inputs
    if config.data.streaming:
        data: Data = load_streams(task.config, *encoding, earlier_inputs)
    else:
        data = load_data(config, *encoding, split_seed, strata, earlier_inputs)
    task = fitted_to_rows(task, data.train, data.tests, build_task)
    arranged = task.arrange_data(data)
    arranged.held_out = data.held_out
    return task, arranged


def build_task(config: Config) -> Task:
    task_class, start = find_task(config.spec.choose_class(config)), config.model.init_adapter
    config = with_declared_defaults(config, task_class.own_settings)
    if not (start and is_checkpoint(Path(start).expanduser())):
        task = task_class(_quantised_as_its_adapter(config))
        refuse_removed_names(task)
        return task
    export = open_model(start, config.model.model_name, config.model.trust_remote_code)
    if export.adapter is None:
        raise UsageError(f"{start} holds no adapter. Make a model of it with `trainloop merge`, for --model-name.")
    task = build_task(config.replace(init_adapter=str(export.folder)))
    task.config = task.config.replace(init_adapter=start)  # as it is to be stored
    weakref.finalize(task, export.close)  # its files are read when the task loads
    return task


def _quantised_as_its_adapter(config: Config) -> Config:
    """An adapter has learned on the rounded weights, and the others may not fit the device."""
    if not config.model.init_adapter or "load_in_4bit" in config.explicit:
        return config
    settings = SavedAdapter(config.model.init_adapter).quantisation()
    if not settings:
        return config
    logger.info("The adapter was trained on a 4-bit base, and so is this run. --load-in-4bit false changes that.")
    return config.replace(**{name: value for name, value in settings.items() if name not in config.explicit})


def fitted_to_rows(
    task: Task, train: Examples | None, tests: dict[str, Examples], build: Callable[[Config], Task]
) -> Task:
    """A task is built from its settings alone. So one whose rows change a setting is built again."""
    config = task.config.replace(**task.settings_for(train, tests))
    return task if config.settings() == task.config.settings() else build(config)


def find_grader(task: Task, tests: dict[str, Examples], required: list[str] | None) -> Grader | None:
    """Of the `required` metrics, one that no test row could get a score in is refused."""
    grader = task.grader(tests)
    measured = [metric.name for metric in grader.metrics] if grader else []
    for name in map(metric_name, required or []):
        if name not in measured:
            raise UsageError(
                f"--metrics {name} has no test row to score. It needs rows with a prompt and an answer, which for "
                "number holds a number, and for json is JSON. tool_call needs chats with tools."
            )
    return grader


def declared_directions(task: Task, grader: Grader | None) -> dict[str, bool]:
    """Whether higher is better, for each metric of which someone has said so."""
    directions = dict.fromkeys(["eval_loss", "eval_aux_loss", "perplexity", *task.metrics_to_minimise], False)
    directions |= dict.fromkeys(task.metrics_to_maximise, True)
    if grader:
        directions |= {metric.name: metric.higher_is_better for metric in grader.metrics if metric.is_judged}
    return directions | {task.headline.rpartition("/")[2]: task.higher_is_better}


def prefers_higher(metric: str, task: Task, grader: Grader | None) -> bool:
    """`metric` may be that of one test set, as in NAME/METRIC."""
    name, directions = metric.rpartition("/")[2], declared_directions(task, grader)
    if name not in directions:
        raise UsageError(
            f"Nothing says whether a higher {name} is better.{suggest(name, directions)} "
            f"Write --best-metric min:{metric} or max:{metric}."
        )
    return directions[name]
