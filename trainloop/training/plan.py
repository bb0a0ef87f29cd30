"""Everything about a run that can be decided without its weights. build.py then only carries it out."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from trainloop.checkpoint.format import Ranking
from trainloop.config import defaults
from trainloop.config.config import Config
from trainloop.config.migrations import guessed_direction
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag
from trainloop.config.tasks.shared import split_direction
from trainloop.data.cache import ENCODING_VERSION
from trainloop.data.dataset import Data
from trainloop.data.schedule import Schedule
from trainloop.data.streams.streamed import Streams
from trainloop.errors import UsageError, suggest
from trainloop.exports.history import History, history_of_new_run
from trainloop.tasks.base import Grader, Task
from trainloop.tasks.find import (
    build_task,
    declared_directions,
    find_grader,
    fitted_to_rows,
    load_rows,
    sources_of,
    warn_of_unused_settings,
)
from trainloop.training.resume import Checkpoint

logger = logging.getLogger(__name__)

# Compiling takes up to a minute. It is expected to save 50 ms or more on each micro-batch, or on each so many tokens.
PASSES_THAT_REPAY_COMPILING = 1000
TOKENS_PER_PASS = 4096
DECODE_STEPS_PER_PASS = 8  # each saves less, and most answers end before their limit


@dataclass(frozen=True)
class Plan:
    """`trainloop check` prints it, a checkpoint stores it, and a resume compares it."""

    config: Config  # no setting is left open
    task: Task  # without weights
    data: Data
    streams: Streams | None  # with --streaming, the training rows; `data` then has only a sample of them
    schedule: Schedule
    grader: Grader | None
    ranking: Ranking
    compiles: bool
    history: History  # this run is its last stage
    checkpoint: Checkpoint | None  # to go on from

    def to_json(self) -> dict[str, Any]:
        """Its entries in a checkpoint's manifest."""
        config = self.config
        kept_on_resume = {
            "chat_date": config.data.chat_date,
            "ctx_len": config.data.ctx_len,
            "num_epochs": config.optim.num_epochs,
            "adam_betas": config.optim.adam_betas,
            "compile": self.compiles,
            "deterministic": config.hardware.deterministic,
            "commits": {source.name: source.revision for source in sources_of(self.task) if source.revision},
        }
        return {
            "settings": config.run_shaping_settings() | kept_on_resume,
            "encoding_version": ENCODING_VERSION,
            "total_steps": self.schedule.total_steps,
            "data": self.data.fingerprints(),
            **self.history.to_json(),
        }


def make_plan(
    given: Config,
    surroundings: Surroundings = Surroundings(),  # noqa: B008 (it is frozen)
    checkpoint: Checkpoint | None = None,
    history: History | None = None,
) -> Plan:
    """It leaves the output folder alone, and talks to no other rank."""
    saved = checkpoint.settings_to_keep(given) if checkpoint else {}
    resolved = resolve(given, surroundings, saved)
    task = build_task(resolved)
    warn_of_unused_settings(resolved, task)

    history = history or history_of_new_run(resolved)
    data, streams = load_rows(task, history.inputs)
    task, derived = fitted_to_rows(task, resolved, data.train, data.tests)
    data = _arranged(task, data, streams)
    schedule = task.make_schedule(data) if checkpoint else _derive_defaults(task, data)
    grader = find_grader(task, data.tests, resolved.settings()["metrics"])
    if data.tests:
        for gap in History(history.stages[:-1]).describe_unknown_rows("the run's start", given.data.group_by):
            logger.warning("%s", gap)

    resumed_metric = saved.get("best_metric") if checkpoint and not checkpoint.is_parent else None
    ranking, derived["best_metric"] = _choose_ranking(task, grader, resumed_metric)
    if grader and grader.max_new_tokens:
        derived["max_new_tokens"] = grader.max_new_tokens
    derived["init_adapter"] = resolved.model.init_adapter  # the task reads a checkpoint from a temporary export

    row_tokens, sampled_tokens = float(data.train.tokens.mean()), task.trained_model().sampled_tokens
    compiles = should_compile(task.config, surroundings, schedule.total_steps, row_tokens, sampled_tokens)
    if checkpoint and resolved.hardware.compile == "auto":  # compiled kernels round in their own way
        compiles = saved.get("compile", False)

    task.config = task.config.replace(**derived)  # from here on there is one config, and it does not change
    return Plan(
        config=task.config,
        task=task,
        data=data,
        streams=streams,
        schedule=schedule,
        grader=grader,
        ranking=ranking,
        compiles=compiles,
        history=history.with_rows(data, keeps_hashes=task.records_measurements() and streams is None),
        checkpoint=checkpoint,
    )


def _arranged(task: Task, data: Data, streams: Streams | None) -> Data:
    arranged = task.arrange_data(data)
    if streams and arranged.train is not data.train:
        raise UsageError("The task's arrange_data changes the training rows, so it needs them all. Drop --streaming.")
    return replace(arranged, held_out=data.held_out)


def _derive_defaults(task: Task, data: Data) -> Schedule:
    """Into the task's config, for a new run. The schedule follows from some, and the others from the schedule."""
    usual, model, rows = task.config, task.trained_model(), len(data.train)
    rules = task.rules_for_defaults or usual.spec.rules
    left_open = usual.open_defaults(rules)

    def adopt(name: str, default: defaults.Default) -> None:
        if name == "lr" or default.value != usual.settings()[name]:
            logger.info("The default %s is %s, for %s.", flag(name), *default)
        task.config = task.config.with_explicit(**{name: default.value})

    usual_batch = usual.batch.global_batch_size
    if rules and "num_epochs" in left_open:
        adopt("num_epochs", defaults.epochs(rules, usual.optim.num_epochs, rows, usual_batch))
    if rules and "global_batch_size" in left_open:
        adopt("global_batch_size", defaults.batch_size(rules, usual_batch, rows, task.config.optim.num_epochs))
    schedule = task.make_schedule(data)
    updates = schedule.total_steps
    if usual.run.as_test:  # it tries the values of the real run
        updates = usual.optim.max_steps or task.config.optim.num_epochs * schedule.steps_per_epoch

    if rules:
        lora: Any = (usual.model.lora_config or {}) if usual.model.lora else None
        rate = defaults.learning_rate(rules, model.hidden_size, model.has_experts, lora, updates)
        if "lr" in left_open:
            adopt("lr", rate)
        elif rate.value != usual.optim.lr:  # it may have come with another model's config.yaml
            logger.info("This run's --lr is %s. The default would be %s, for %s.", usual.optim.lr, *rate)
    if "adam_betas" in left_open:
        adopt("adam_betas", defaults.adam_betas(updates))
    if "warmup_steps" not in usual.explicit and usual.optim.warmup_ratio is None:
        adopt("warmup_steps", defaults.warmup(usual.optim.warmup_steps, updates))
    return schedule


def _choose_ranking(task: Task, grader: Grader | None, resumed: str | None) -> tuple[Ranking, str | None]:
    """With --best-metric as it is to be stored. `resumed` is how the run's checkpoint has it."""
    given = task.config.run.best_metric
    if not given:
        return Ranking(task.headline, task.higher_is_better), None
    metric, higher_is_better = split_direction(given)
    name, directions = metric.rpartition("/")[2], declared_directions(task, grader)  # less any test set's name
    if metric == resumed:
        scores_answers = grader is not None and any(each.name == name for each in grader.metrics)
        as_before = directions.get(name, guessed_direction(name, scores_answers))
        if higher_is_better in (None, as_before):  # spelling the direction out is no change
            return Ranking(metric, as_before), resumed
    if higher_is_better is not None:
        return Ranking(metric, higher_is_better), given
    if name not in directions:
        raise UsageError(
            f"Nothing says whether a higher {name} is better.{suggest(name, directions)} "
            f"Write --best-metric min:{metric} or max:{metric}."
        )
    return Ranking(metric, directions[name]), given


def should_compile(
    config: Config, surroundings: Surroundings, total_steps: int, row_tokens: float, sampled_tokens: int = 0
) -> bool:
    """`row_tokens` is the mean length of a row."""
    if config.hardware.compile != "auto":
        return bool(config.hardware.compile)
    if surroundings.device_type != "cuda":
        return False
    rows_per_rank = config.batch.global_batch_size * config.hardware.sequence_parallel / surroundings.world_size
    micro_batches = math.ceil(rows_per_rank / config.batch.batch_size_per_device)
    passes_per_update = max(micro_batches, rows_per_rank * row_tokens / TOKENS_PER_PASS)
    passes_per_update += sampled_tokens / DECODE_STEPS_PER_PASS
    return total_steps * passes_per_update >= PASSES_THAT_REPAY_COMPILING
