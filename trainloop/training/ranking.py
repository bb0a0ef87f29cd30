"""What ranks a run's evaluations. Only scores that were measured alike are ever ranked against each other."""

import json
import logging
import math
import zlib
from dataclasses import replace
from typing import Any

from trainloop.checkpoint.format import Manifest, read_manifest
from trainloop.checkpoint.state import TrainState
from trainloop.config.migrations import guessed_direction, implied_scoring
from trainloop.config.tasks.shared import split_direction
from trainloop.grading.row_metrics import METRICS_VERSION
from trainloop.tasks.base import Grader, Task
from trainloop.tasks.find import declared_directions, prefers_higher
from trainloop.training.loop import Trainer
from trainloop.training.resume import restore_weights
from trainloop.training.shared_folder import fault_in_checkpoint
from trainloop.training.stopping import RANKING_SETTINGS

logger = logging.getLogger(__name__)


def follow_best_metric(task: Task, grader: Grader | None, saved: str | None) -> None:
    """Makes --best-metric the task's headline. `saved` is that of the checkpoint which is resumed."""
    if not task.config.run.best_metric:
        return
    name, higher_is_better = split_direction(task.config.run.best_metric)
    if name == saved:
        metric = name.rpartition("/")[2]
        scores_answers = grader is not None and any(each.name == metric for each in grader.metrics)
        as_before = declared_directions(task, grader).get(metric, guessed_direction(metric, scores_answers))
        if higher_is_better in (None, as_before):
            higher_is_better = as_before
            task.config = task.config.replace(best_metric=saved)  # spelling the direction out is no change
    if higher_is_better is None:
        higher_is_better = prefers_higher(name, task, grader)
    task.headline, task.higher_is_better = name, higher_is_better


def keep_scores_comparable(trainer: Trainer, manifest: Manifest | None) -> None:
    """If scores are measured otherwise than before, the kept checkpoints are scored again. That loads their weights."""
    state, scoring = trainer.state, _scoring(trainer)
    if manifest and state.evaluations:
        before = state.scoring or implied_scoring(manifest)
        if changes := [name for name, value in scoring.items() if before.get(name, value) != value]:
            if not trainer.config.changed(RANKING_SETTINGS):
                state.scoring = dict.fromkeys(scoring)  # it matches none, so a later resume that ranks scores again
                return
            logger.info("The earlier scores do not compare with new ones: %s changed.", ", ".join(changes))
            _score_checkpoints_again(trainer, manifest)
    state.scoring = scoring


def _scoring(trainer: Trainer) -> dict[str, Any]:
    """All that a score depends on, besides the weights."""
    config, task = trainer.config, trainer.task
    parts = [part for examples in trainer.evaluator.tests.values() for part in examples.parts]
    settings = config.repeatable_settings()
    names = ["best_metric", "max_test_rows", "max_new_tokens", *config.settings_with("defines_score")]
    scoring = {name: settings[name] for name in names} | {
        "headline": [task.headline, task.higher_is_better],
        "metrics_version": METRICS_VERSION,
        "test_data": trainer.checkpointer.description["data"]["test_data"],
        "test_rows": [zlib.crc32(part.positions.astype("<i8").tobytes()) for part in parts],
        "rows_left_out": sum(part.seen_left_out for part in parts),
    }
    return json.loads(json.dumps(scoring))


def _score_checkpoints_again(trainer: Trainer, manifest: Manifest) -> None:
    """As if the run had evaluated only those, and in today's way."""
    state, checkpointer, world = trainer.state, trainer.checkpointer, trainer.engine.world
    checkpoints, ranking = checkpointer.folder.checkpoints, (trainer.task.headline, trainer.task.higher_is_better)
    replay = TrainState()
    for step in world.on_main(checkpoints.steps):
        if step > state.step:  # it is damaged, or it would have been resumed
            break
        if fault := fault_in_checkpoint(checkpoints, step, world, checkpointer.folder_is_shared):
            logger.warning("%s cannot be scored again, and ranks last: %s.", checkpoints[step], fault)
            replay.rescored[str(step)] = math.inf
        elif TrainState(**read_manifest(checkpoints[step])["state"]).evaluation_at(step):
            restore_weights(trainer, manifest, checkpoints[step])
            metrics = trainer.evaluator.run(replace(trainer.inference, stopping=None)).metrics
            trainer.stopping.check_metric_names(metrics)
            logger.info("Step %d now has %s %.6g.", step, trainer.task.headline, metrics[trainer.task.headline])
            replay.step = step
            replay.add_evaluation(metrics, *ranking)
            replay.rescored[str(step)] = replay.scores(*ranking).get(step, math.inf)
    state.evaluations, state.dropped_since_best = replay.evaluations, replay.dropped_since_best
    state.rescored = replay.rescored
