"""A sweep's output folder: who may use it, and what --overwrite and --resume do with it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import move_to_free_name, write_file
from trainloop.checkpoint.folder import STOP, remove_trials
from trainloop.checkpoint.owned import OwnedFolder, Written, locked
from trainloop.config.config import Config
from trainloop.config.files import PARENTS_CONFIG, read_json_object, with_absolute_paths
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.migrations import (
    files_of_earlier_sweep,
    unrecorded_in_sweep,
    upgraded_sweep_plan,
    with_implied_settings,
)
from trainloop.config.resolve import kept_settings
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS
from trainloop.config.tasks.shared import split_direction
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)

PLAN, REPORT, BEST = "sweep.json", "report.html", "best"
# A resume may change these. The rows are compared by their fingerprints, so their files may move.
_HARMLESS = (
    *("output_dir", "run_name", "resume", "overwrite", "allow_changes", "max_time", "train_path", "test_path"),
    *("save_steps", "save_minutes", "num_checkpoints_to_keep", "num_samples", "report_to", "profile", "cache_dir"),
    *("num_devices", "token_budget", "memory_limit", "eval_batch_size_per_device", "no_grad_ckpt", "compile"),
    *("no_fast_path", "without", "collective_timeout", "trust_remote_code", "measure_forgetting", "code_timeout"),
    *("keep_rollouts", "judge_url", "judge_concurrency"),
)


def plan_of(config: Config, data: dict[str, Any]) -> dict[str, Any]:
    """What a resume must find unchanged."""
    names = set(names_in(*SHARED_GROUPS.values(), *config.spec.groups)) - set(_HARMLESS)
    if config.batch.global_batch_size:  # these then only cap a micro-batch
        names -= {"batch_size_per_device", "grad_accum"}
    names -= config.open_defaults()  # each trial derives its own
    settings = {name: value for name, value in config.settings().items() if name in names}
    return settings | data | {"derives_defaults": True}


def as_begun(config: Config, folder: Path) -> Config:
    """A resumed sweep keeps the values that it has stored, also in the trials that it has yet to start."""
    if not config.run.resume:
        return config
    settings, left_open = config.settings(), config.open_defaults()
    saved = stored_plan(folder)
    kept = kept_settings(config, saved)
    if "lora" in dict(saved.get("vary", [])) and "derives_defaults" not in saved:
        kept.pop("lr", None)  # an earlier sweep stored the default of only one of the two methods
    changes = {name: value for name, value in kept.items() if value != settings[name] or name in left_open}
    return config.with_explicit(**changes)


def stored_plan(folder: Path) -> dict[str, Any]:
    """Empty if the folder holds no sweep."""
    saved = read_json_object(folder / PLAN) if (folder / PLAN).is_file() else {}
    return upgraded_sweep_plan(saved, folder) if "training_data" in saved else {}


class SweepFolder(OwnedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "sweep")

    def written(self) -> Written:
        return super().written() or files_of_earlier_sweep(self.path, stored_plan(self.path))

    def write(self, name: str, content: str | bytes) -> None:
        self.reserve([name])
        write_file(self.path / name, content)

    def link_best(self, trial: Path) -> None:
        target = trial.relative_to(self.path)
        self.refuse_to_replace([BEST])
        self.remove([BEST])
        self.claim({BEST: str(target)})
        (self.path / BEST).symlink_to(target)


@contextmanager
def own_folder(path: Path, plan: dict[str, Any], config: Config) -> Iterator[SweepFolder]:
    """It holds the lock. An earlier sweep's trials are removed only once this one has ended well."""
    folder, plan = SweepFolder(path), json.loads(json.dumps(plan, default=str))
    with locked(path):
        holds_one = _holds_a_sweep(folder, plan, config)
        folder.refuse_to_replace([REPORT, BEST, *([PARENTS_CONFIG] if config.run.start_from else [])])
        earlier = _set_trials_aside(folder) if holds_one and config.run.overwrite else None
        (path / STOP).unlink(missing_ok=True)
        if not (holds_one and config.run.resume):  # a trial may yet refuse a change that the stored plan cannot show
            folder.write(PLAN, json.dumps(plan, indent=2))
        _copy_parents_config(folder, config)
        yield folder
        folder.write(PLAN, json.dumps(plan, indent=2))
        if earlier:
            remove_trials(*earlier)


def _copy_parents_config(folder: SweepFolder, config: Config) -> None:
    if not config.run.resume:
        folder.remove([PARENTS_CONFIG])
    if config.run.start_from and not (folder.path / PARENTS_CONFIG).exists():
        original = Path(config.run.start_from).expanduser().absolute().parent.parent / "config.yaml"
        if original.is_file():
            folder.write(PARENTS_CONFIG, original.read_bytes())


def _holds_a_sweep(folder: SweepFolder, plan: dict[str, Any], config: Config) -> bool:
    """It raises if the folder is not this command's to use."""
    folder.refuse_links([PLAN, PARENTS_CONFIG, "trials", "scores", REPORT])
    for name, start in (config.settings_with("names_model") | {"start_from": config.run.start_from}).items():
        if start:
            folder.refuse_as_input(flag(name), start, ".")
    saved = stored_plan(folder.path)
    if not saved:
        if any(not name.startswith(".") for name in folder.names_in_use()):
            raise UsageError(f"{folder.path} is not empty, and holds no sweep. Choose another --output-dir.")
        return False
    if not (config.run.resume or config.run.overwrite):
        raise UsageError(f"{folder.path} holds a sweep. Add --resume to go on with it, or --overwrite to replace it.")
    # A sweep from before a setting existed ran with that setting's default.
    defaults = {name: declared.default for name, declared in SETTINGS.items()} | {"derives_defaults": True}
    saved = defaults | unrecorded_in_sweep(folder.path, saved, plan) | with_implied_settings(saved, config.data)
    saved, plan = with_absolute_paths(saved), with_absolute_paths(plan)
    if plan["best_metric"] and split_direction(plan["best_metric"])[0] == saved["best_metric"]:
        saved["best_metric"] = plan["best_metric"]  # its trials refuse a direction that is not theirs
    changed = ", ".join(name for name in plan if saved.get(name) != plan[name])
    if config.run.resume and changed:
        raise UsageError(f"This is not the sweep that was begun: {changed} changed. Undo that, or use --overwrite.")
    return True


def _set_trials_aside(folder: SweepFolder) -> tuple[Path, set[str]] | None:
    """Their new folder, and the names of those that the sweep has begun."""
    scores = [name for name in folder.written() if name.startswith("scores/")]
    folder.remove([BEST, *scores])  # first, so that none outlasts its trial
    if not (folder.path / "trials").is_dir():
        return None
    earlier = move_to_free_name(folder.path / "trials", "earlier-trials")
    logger.info("The earlier trials stay in %s until this sweep has ended.", earlier)
    return earlier, {Path(name).name.rpartition("-")[0] for name in scores}
