"""The output folder as all ranks see it. They call these together."""

import logging
import uuid
from pathlib import Path

from trainloop.checkpoint.atomic import ASIDE, explaining_write_errors
from trainloop.checkpoint.checkpoints import Checkpoints
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.format import Manifest, read_manifest
from trainloop.errors import UsageError, abridge
from trainloop.parallel.world import World

logger = logging.getLogger(__name__)


def is_shared(folder: OutputFolder, world: World) -> bool:
    """Whether the folder's path leads every rank to the same place."""
    if world.size == 1:
        return True
    probe = folder.path / world.on_main(lambda: _leave_probe(folder.path))
    unseen = world.any(not probe.exists())
    if world.is_main:
        probe.unlink()
    if unseen:
        logger.warning(
            "Not all ranks see %s, so rank 0 writes each checkpoint alone. That is slow, and resuming needs a copy "
            "of the folder on every node. Put --output-dir on a disk that the nodes share.",
            folder.path,
        )
    return not unseen


def _leave_probe(folder: Path) -> str:
    name = f"{ASIDE}probe-{uuid.uuid4().hex}"
    with explaining_write_errors(folder, then="run again"):
        (folder / name).touch()
    return name


def fault_in_checkpoint(checkpoints: Checkpoints, step: int, world: World, shared: bool) -> str | None:
    """The ranks divide the work, unless each has a copy of its own."""
    fault = checkpoints.fault_in(step, world.rank, world.size) if shared else checkpoints.fault_in(step)
    if fault and not shared:
        fault += f" in the copy of rank {world.rank}"
    world.wait_for_everyone()
    return next(filter(None, world.gather_lists([fault])), None)


def newest_whole_checkpoint(checkpoints: Checkpoints, world: World, shared: bool) -> Manifest | None:
    """None only if no checkpoint was ever published."""
    faults = []
    for step in reversed(world.on_main(checkpoints.steps)):
        fault = fault_in_checkpoint(checkpoints, step, world, shared)
        if fault is None:
            return read_manifest(checkpoints[step])
        faults.append(f"{checkpoints[step].name}: {fault}")
        logger.warning("The checkpoint %s is damaged: %s. Trying the one before.", checkpoints[step], fault)
    if faults:
        raise UsageError(
            f"Every checkpoint in {checkpoints.path} is damaged ({abridge(faults, separator='; ')}). "
            "Restore one from a backup, or start from step 0 with --overwrite instead of --resume."
        )
    return None
