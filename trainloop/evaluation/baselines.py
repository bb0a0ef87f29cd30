"""Finds what a run is compared with: the model as the run started, or the bare one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainloop.errors import UsageError
from trainloop.evaluation.flags import BASE
from trainloop.evaluation.settings import Candidate, task_to_score, way_to_run
from trainloop.export.exported import Export
from trainloop.export.history import start_of
from trainloop.models.integrity import export_holding
from trainloop.tasks.snapshots import open_model


@dataclass
class Group:
    """A baseline, and the runs that are compared with it."""

    base_name: str  # as --json lists it
    base_label: str
    candidates: dict[str, Candidate]  # the baseline first

    def add(self, name: str, run: Export) -> None:
        self.candidates[name] = replace(self.candidates[self.base_name], model=run, run=run)


def group_by_baseline(
    runs: dict[str, Export], named: Export | None, wants_bare: bool, lead: Export, given: dict[str, Any]
) -> list[Group]:
    """Unless one is `named`, runs share a baseline only if it is the same model, and they run it in the same way."""
    if named:
        group = Group(BASE, named.name, {BASE: Candidate(named, named, named, reference_is_baseline=True)})
        for name, run in runs.items():
            group.add(name, run)
        return [group]

    trained = [name for name, run in runs.items() if run.record or run.adapter] or list(runs)[:1]
    groups: dict[str, Group] = {}
    for name in trained:
        run = runs[name]
        base = _bare_model(run) if wants_bare else _model_at_start(run, given.get("task"))
        key = repr([base.history.checksum or base.name, way_to_run(run, lead, task_to_score(lead, given))])
        if key not in groups:
            base_name = f"start of {name}" if groups else BASE
            candidate = Candidate(base, run, base if wants_bare else run, reference_is_baseline=wants_bare)
            groups[key] = Group(base_name, _label_of(base), {base_name: candidate})
        groups[key].add(name, run)
    for name, model in runs.items():
        if name not in trained:  # it has no start of its own
            next(iter(groups.values())).add(name, model)
    return list(groups.values())


def _label_of(base: Export) -> str:
    if not base.history.stages:
        return BASE
    path = Path(base.name)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else base.name


def _model_at_start(run: Export, task: str | None) -> Export:
    """`task` is the user's own, if they name it."""
    name = start_of(run.start_paths | {"model_name": None})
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


def _bare_model(run: Export) -> Export:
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
