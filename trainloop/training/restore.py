"""Readies a built trainer: restores its checkpoint, and sees that its evaluations can be ranked."""

import copy
import json
import logging
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainloop.checkpoint.format import Manifest, TrainState, read_manifest
from trainloop.config.migrations import implied_scoring
from trainloop.grading.row_metrics import METRICS_VERSION
from trainloop.tasks.base import Update
from trainloop.training.checkpointer import fault_in_checkpoint
from trainloop.training.loop import Trainer
from trainloop.training.resume import Checkpoint
from trainloop.training.stopping import RANKING_SETTINGS

logger = logging.getLogger(__name__)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    _restore_weights(trainer, checkpoint.manifest, checkpoint.folder)
    trainer.checkpointer.restore_optimizer(checkpoint.manifest, checkpoint.folder, trainer.state)
    logger.info("Resuming after step %d.", trainer.state.step)


def _restore_weights(trainer: Trainer, manifest: Manifest, folder: Path) -> None:
    trainer.checkpointer.restore_weights(manifest, folder)
    task, task_state = trainer.task, copy.deepcopy(trainer.task.checkpoint_state())
    if not trainer.engine.optimizer_spec.saves_state_dict:
        _create_optimizer_state(trainer)  # under DeepSpeed, only that step brings the weights into the model
    if task.checkpoint_state() != task_state:  # its hooks have counted that step
        task.restore_state(task_state, max(0, trainer.batches.total_steps - trainer.state.step))


def _create_optimizer_state(trainer: Trainer) -> None:
    """To be written into. Optimisers make it at their first step, so take one without rows, at rate 0."""
    trainer.compute_gradients(Update(step=0, local_examples=[], global_num_rows=1, global_num_targets=1))
    trainer.engine.reduce_gradients()
    trainer.engine.clip_gradients()
    trainer.engine.step(0.0)
    trainer.timer.collect()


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
    config = trainer.config
    parts = [part for examples in trainer.evaluator.tests.values() for part in examples.parts]
    settings = config.repeatable_settings()
    names = ["best_metric", "max_test_rows", "max_new_tokens", *config.settings_with("defines_score")]
    scoring = {name: settings[name] for name in names} | {
        "headline": trainer.stopping.ranking,
        "metrics_version": METRICS_VERSION,
        "test_data": trainer.checkpointer.description["data"]["test_data"],
        "test_rows": [zlib.crc32(part.positions.astype("<i8").tobytes()) for part in parts],
        "rows_left_out": sum(part.seen_left_out for part in parts),
    }
    return json.loads(json.dumps(scoring))


def _score_checkpoints_again(trainer: Trainer, manifest: Manifest) -> None:
    """As if the run had evaluated only those, and in today's way."""
    state, checkpointer, world = trainer.state, trainer.checkpointer, trainer.engine.world
    checkpoints, ranking = checkpointer.folder.checkpoints, trainer.stopping.ranking
    replay = TrainState()
    for step in world.on_main(checkpoints.steps):
        if step > state.step:  # it is damaged, or it would have been resumed
            break
        if fault := fault_in_checkpoint(checkpoints, step, world, checkpointer.folder_is_shared):
            logger.warning("%s cannot be scored again, and ranks last: %s.", checkpoints[step], fault)
            replay.rescored[str(step)] = math.inf
        elif TrainState.from_json(read_manifest(checkpoints[step])["state"]).evaluation_at(step):
            _restore_weights(trainer, manifest, checkpoints[step])
            metrics = _evaluate(trainer)
            logger.info("Step %d now has %s %.6g.", step, ranking.metric, metrics[ranking.metric])
            replay.step = step
            replay.add_evaluation(metrics, ranking)
            replay.rescored[str(step)] = replay.scores(ranking).get(step, math.inf)
    state.evaluations, state.dropped_since_best = replay.evaluations, replay.dropped_since_best
    state.rescored = replay.rescored


def check_best_metric(trainer: Trainer) -> None:
    """Only an evaluation shows all names. A mistyped one must not wait for the first, which may be hours away."""
    name = trainer.stopping.ranking.metric
    known = [trainer.task.headline, *(metric.name for metric in trainer.evaluator.row_metrics)]
    if name not in known and not any(name in evaluation for evaluation in trainer.state.evaluations):
        _evaluate(trainer)


def _evaluate(trainer: Trainer) -> dict[str, Any]:
    """Without a trace in the log, and not to be interrupted."""
    metrics = trainer.evaluator.run(replace(trainer.inference, stopping=None)).metrics
    trainer.stopping.check_metric_names(metrics)
    return metrics
