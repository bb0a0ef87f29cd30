"""A sweep's output folder: who may use it, and what --overwrite and --resume do with it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import free_name, write_file
from trainloop.checkpoint.folder import STOP, OutputFolder
from trainloop.checkpoint.lock import MADE_BY_THE_DISK, locked
from trainloop.config.config import Config
from trainloop.config.files import read_json_object, with_absolute_paths
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.migrations import unrecorded_in_sweep, upgraded_sweep_plan, with_implied_settings
from trainloop.config.outputs import PARENTS_CONFIG
from trainloop.config.resolve import kept_settings
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS
from trainloop.config.tasks.shared import split_direction
from trainloop.errors import UsageError
from trainloop.training.resume import Parent

logger = logging.getLogger(__name__)

PLAN = "sweep.json"
# A resume may change these. The rows are compared by their fingerprints, so their files may move.
_HARMLESS = (
    *("output_dir", "run_name", "resume", "overwrite", "allow_changes", "max_time", "train_path", "test_path"),
    *("save_steps", "save_minutes", "num_checkpoints_to_keep", "num_samples", "report_to", "profile", "cache_dir"),
    *("num_devices", "token_budget", "memory_limit", "eval_batch_size_per_device", "no_grad_ckpt", "compile"),
    *("no_fast_path", "without", "collective_timeout", "trust_remote_code"),
)


def plan_of(config: Config, data: dict[str, Any]) -> dict[str, Any]:
    """What a resume must find unchanged."""
    names = set(names_in(*SHARED_GROUPS.values(), *config.spec.groups)) - set(_HARMLESS)
    if config.batch.global_batch_size:  # these then only cap a micro-batch
        names -= {"batch_size_per_device", "grad_accum"}
    return {name: value for name, value in config.settings().items() if name in names} | data


def first_step(config: Config, begun: dict[str, Any]) -> int:
    """`begun` is the plan of the sweep that is resumed, if any."""
    if not config.run.start_from:
        return 0
    if "first_step" in begun:
        return begun["first_step"]
    return Parent.of(config).manifest["state"]["step"]


def as_begun(config: Config, folder: Path) -> Config:
    """A resumed sweep keeps the defaults that it began with, also in the trials that it has yet to start."""
    if not config.run.resume:
        return config
    settings = config.settings()
    kept = kept_settings(config, stored_plan(folder))
    changes = {name: value for name, value in kept.items() if value != settings[name]}
    return config.build(settings | changes, config.explicit | changes.keys(), config.objects)


def stored_plan(folder: Path) -> dict[str, Any]:
    """Empty if the folder holds no sweep."""
    saved = read_json_object(folder / PLAN) if (folder / PLAN).is_file() else {}
    return upgraded_sweep_plan(saved) if "training_data" in saved else {}


@contextmanager
def own_folder(folder: Path, plan: dict[str, Any], config: Config) -> Iterator[None]:
    """It holds the lock. An earlier sweep's trials are removed only once this one has ended well."""
    plan = json.loads(json.dumps(plan, default=str))
    with locked(folder):
        holds_one = _holds_a_sweep(folder, plan, config)
        earlier = _set_trials_aside(folder) if holds_one and config.run.overwrite else None
        (folder / STOP).unlink(missing_ok=True)
        if not (holds_one and config.run.resume):  # a trial may yet refuse a change that the stored plan cannot show
            write_file(folder / PLAN, json.dumps(plan, indent=2))
        _copy_parents_config(folder / PARENTS_CONFIG, config)
        yield
        write_file(folder / PLAN, json.dumps(plan, indent=2))
        if earlier:
            _remove_trials(*earlier)


def _copy_parents_config(copy: Path, config: Config) -> None:
    if not config.run.resume:
        copy.unlink(missing_ok=True)
    if config.run.start_from and not copy.exists():
        original = Path(config.run.start_from).expanduser().absolute().parent.parent / "config.yaml"
        if original.is_file():
            write_file(copy, original.read_bytes())


def _holds_a_sweep(folder: Path, plan: dict[str, Any], config: Config) -> bool:
    """It raises if the folder is not this command's to use."""
    OutputFolder(folder).refuse_links([PLAN, PARENTS_CONFIG, "trials", "scores", "report.html"])
    for name, start in (config.settings_with("names_model") | {"start_from": config.run.start_from}).items():
        if start and Path(start).expanduser().resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"The sweep would replace {flag(name)} {start}. Choose another --output-dir.")
    saved = stored_plan(folder)
    if not saved:
        if any(not path.name.startswith(".") and path.name not in MADE_BY_THE_DISK for path in folder.iterdir()):
            raise UsageError(f"{folder} is not empty, and holds no sweep. Choose another --output-dir.")
        return False
    if not (config.run.resume or config.run.overwrite):
        raise UsageError(f"{folder} holds a sweep. Add --resume to go on with it, or --overwrite to replace it.")
    # A sweep from before a setting existed ran with that setting's default.
    defaults = {name: declared.default for name, declared in SETTINGS.items()}
    saved = defaults | unrecorded_in_sweep(folder, saved, plan) | with_implied_settings(saved, config.data)
    saved, plan = with_absolute_paths(saved), with_absolute_paths(plan)
    if plan["best_metric"] and split_direction(plan["best_metric"])[0] == saved["best_metric"]:
        saved["best_metric"] = plan["best_metric"]  # its trials refuse a direction that is not theirs
    changed = ", ".join(name for name in plan if saved.get(name) != plan[name])
    if config.run.resume and changed:
        raise UsageError(f"This is not the sweep that was begun: {changed} changed. Undo that, or use --overwrite.")
    return True


def _set_trials_aside(folder: Path) -> tuple[Path, set[str]] | None:
    """Their new folder, and the names of those that the sweep has scored."""
    if (folder / "best").is_symlink():
        (folder / "best").unlink()
    names = set()
    for score in folder.glob("scores/*-*%.*"):  # first, so that none outlasts its trial
        names.add(score.name.rpartition("-")[0])
        score.unlink()
    if not (folder / "trials").is_dir():
        return None
    aside = (folder / "trials").rename(free_name(folder / "earlier-trials"))
    logger.info("The earlier trials stay in %s until this sweep has ended.", aside)
    return aside, names


def _remove_trials(folder: Path, names: set[str]) -> None:
    for name in names:
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            OutputFolder(folder / name).clear()
    with suppress(OSError):
        folder.rmdir()
    if folder.exists():
        logger.warning("%s holds files that may be yours, so it is kept.", folder)
