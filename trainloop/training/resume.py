"""Puts a checkpoint's weights and optimiser state into a run that is set up."""

import copy
import logging
from pathlib import Path

from trainloop.checkpoint.format import Manifest
from trainloop.tasks.base import Update
from trainloop.training.loop import Trainer

logger = logging.getLogger(__name__)


def restore(trainer: Trainer, manifest: Manifest, folder: Path) -> None:
    restore_weights(trainer, manifest, folder)
    trainer.checkpointer.restore_optimizer(manifest, folder, trainer.state)
    logger.info("Resuming after step %d.", trainer.state.step)


def restore_weights(trainer: Trainer, manifest: Manifest, folder: Path) -> None:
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
