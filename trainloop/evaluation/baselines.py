"""Finds what a run is compared with: the model as the run started, or the bare one."""

from pathlib import Path

from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.export.history import start_of
from trainloop.models.integrity import export_holding
from trainloop.tasks.snapshots import open_model


def model_at_start(run: Export, task: str | None) -> Export:
    """`task` is the user's own, if they name it."""
    name = start_of(run.places | {"model_name": None})
    if name is None:
        start = _base_of(run)
    elif Path(name).is_absolute() and not Path(name).exists():
        raise UsageError(f"{run.name} started from {name}, which is gone. Give that model, or another, as --baseline.")
    else:
        start = open_model(str(export_holding(Path(name))), _base_if_moved(run), run.trust_remote_code, task)
    checksum = run.history.stages[-1].start_checksum if run.history.stages else None
    if checksum not in (None, start.history.checksum):
        raise UsageError(
            f"{run.name} started from {run.history.stages[-1].started_from}, which has changed since or is not at "
            "hand. Give that model, or another, as --baseline."
        )
    return start


def bare_model(run: Export) -> Export:
    """The one that its first stage started from."""
    model = _base_of(run)
    for _ in run.history.stages:  # each has merged at most once
        if model.record:
            model = _base_of(model)
    return model


def _base_of(run: Export) -> Export:
    base = Export(run.started_from(), None, run.trust_remote_code)
    if not base.folder.exists():
        base.own_revision = run.revision
    return base


def _base_if_moved(run: Export) -> str | None:
    return run.base_name if run.adapter else run.given_base
