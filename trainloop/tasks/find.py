"""Builds the task that the settings name, and reads its rows."""

import logging
import weakref
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from trainloop.config.config import Config
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import TASKS
from trainloop.config.tasks.shared import SamplingSettings, metric_name
from trainloop.data.dataset import Data, Examples, Part
from trainloop.data.seen import NO_HASHES
from trainloop.data.splits import load_data
from trainloop.data.streams.streamed import Streams, load_streams
from trainloop.errors import UsageError
from trainloop.models.integrity import is_checkpoint
from trainloop.models.loading import Source
from trainloop.models.lora.saved import SavedAdapter
from trainloop.tasks.base import Grader, Task
from trainloop.tasks.causal import encoder_of
from trainloop.tasks.classes import build_unloaded
from trainloop.tasks.reference import references_of
from trainloop.tasks.sampler import Sampler
from trainloop.tasks.snapshots import open_model

logger = logging.getLogger(__name__)


@runtime_checkable
class Stratified(Protocol):
    def strata(self, part: Part) -> np.ndarray | None:
        """A class for each row. --test-size then keeps the classes' shares."""


def build_task(config: Config) -> Task:
    """The one that a run trains. It has no weights yet."""
    start = config.model.init_adapter
    if not start:
        return build_unloaded(config)
    if not is_checkpoint(Path(start).expanduser()):
        return build_unloaded(config, **_quantisation_of(start, config))
    export = open_model(start, config.model.model_name, config.model.trust_remote_code)
    if export.adapter is None:
        raise UsageError(f"{start} holds no adapter. Make a model of it with `trainloop merge`, for --model-name.")
    task = build_unloaded(config, init_adapter=str(export.folder), **_quantisation_of(str(export.folder), config))
    weakref.finalize(task, export.close)  # its files are read when the task loads
    return task


def _quantisation_of(adapter: str, config: Config) -> dict[str, Any]:
    """An adapter has learned on the rounded weights, and the others may not fit the device."""
    if "load_in_4bit" in config.explicit:
        return {}
    settings = SavedAdapter(adapter).quantisation()
    if settings:
        logger.info("The adapter was trained on a 4-bit base, and so is this run. --load-in-4bit false changes that.")
    return {name: value for name, value in settings.items() if name not in config.explicit}


def warn_of_unused_settings(config: Config, task: Task) -> None:
    for name in config.changed(config.spec.ignores(config)):
        logger.warning("%s has no effect with --task %s.", flag(name), config.model.task)
    if config.model.task in TASKS:
        return
    if config.changed(["reference_model"]) and not references_of(task):
        raise UsageError("--reference-model has no effect, as the task has no trainloop.ReferenceModel. Drop it.")
    if not any(isinstance(member, Sampler) for member in vars(task).values()):
        for name in config.changed(names_in(SamplingSettings)):
            logger.warning("%s has no effect unless the task reads it, as it has no trainloop.Sampler.", flag(name))


def load_rows(task: Task, earlier_inputs: np.ndarray = NO_HASHES) -> tuple[Data, Streams | None]:
    """`earlier_inputs` are those that the model has trained on so far."""
    config = task.config
    if config.data.streaming:
        return load_streams(config, encoder_of(task), earlier_inputs)
    split_seed = config.optim.seed if task.split_seed is None else task.split_seed
    strata = task.strata if isinstance(task, Stratified) else lambda part: None
    return load_data(config, encoder_of(task), split_seed, strata, earlier_inputs), None


def fitted_to_rows(
    task: Task, config: Config, train: Examples | None, tests: dict[str, Examples]
) -> tuple[Task, dict[str, Any]]:
    """With the settings that follow from the rows and that its config lacks. `config` is what it was built from."""
    derived, settings = dict(task.settings_for(train, tests)), task.config.settings()
    if config.model.task in TASKS:
        return task, derived
    own_names = names_in(task.own_settings) if task.own_settings else []
    own = {name: derived.pop(name) for name in own_names if name in derived}
    if own:
        derived["task_options"] = settings["task_options"] | derived.get("task_options", {}) | own
    if unknown := sorted(derived.keys() - settings.keys()):
        raise UsageError(f"The task's settings_for gives {unknown[0]}, which is no setting. Add it to own_settings.")
    if settings | derived == settings and not derived.keys() & config.open_defaults():
        return task, {}
    return build_task(config.with_explicit(**derived)), {}  # a user's constructor may read them


def sources_of(task: Task) -> list[Source]:
    """Of all its pretrained models. That of the trained one comes last, so its commit counts if two share a name."""
    sources = [getattr(module, "source", None) for module in task.modules()]
    return [source for source in reversed(sources) if isinstance(source, Source)]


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
