"""`trainloop sweep`."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop.config.config import Config
from trainloop.config.files import PARENTS_CONFIG, with_absolute_paths
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import DataSettings, RunSettings
from trainloop.config.parser import settings_parser
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.config.trl_names import for_task, with_our_names
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.sweep.sweep import Sweep

# Trials that differ in one of these cannot be compared before their ends.
_SCHEDULE = {"max_steps", "num_epochs", "lr_scheduler", "warmup_steps", "warmup_ratio", "decay_ratio"}
# They say what the model, the rows, their labels and their judge are.
_FIXED = {*names_in(DataSettings), "task", "model_name", "revision", "special_token_path", "seed", "image_folder"}
_FIXED |= {"label_field", "label_columns", "label_names", "regression", "multi_label"}
_FIXED |= set(names_in(JudgeSettings))
MOST_TRIALS = 1000


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop sweep", "Train each combination of some settings, and rank them on test rows.")
    parser.add_argument("--vary", action="append", metavar="NAME=A,B", help="A setting and its values. Repeat it.")
    parser.add_argument("--prune", action="store_true", help="Stop trials that are behind at a quarter or at half.")
    parser.add_argument("--ray-address", type=str, help="Run the trials with Ray Tune, on this cluster or `local`.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    given = parser.parse(argv)
    varied, address, as_json = given.pop("vary", None), given.pop("ray_address", None), given.pop("json", False)
    prunes = given.pop("prune", False)
    config = config_from_dict(_with_parents_config(given))
    grid = _read_grid(varied or [], config)
    variants = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]

    from trainloop.monitor.report import as_text_table, render_report
    from trainloop.sweep.folder import REPORT, as_begun, own_folder, plan_of, stored_plan
    from trainloop.sweep.scoring import outline_trials, scoring_settings
    from trainloop.sweep.sweep import PRUNING_ROUNDS, Sweep, check_can_be_repeated, ranking_of
    from trainloop.sweep.workers import SweepLog, config_of, workers
    from trainloop.training.resume import Parent

    folder, log = Path(config.run.output_dir).expanduser().absolute(), SweepLog()
    config = as_begun(config, folder)
    shared = with_absolute_paths(config.explicit_settings()) | {"num_devices": None}
    trial_configs = [config_from_dict(variant, shared) for variant in variants]  # so that a mistake shows now
    for each in trial_configs:
        _check_trial(each)
        check_can_be_repeated(each, "A sweep")
    scoring_configs = [config_of(scoring_settings(shared, variant)) for variant in variants]
    with log.only_warnings():
        fingerprints, test_rows = outline_trials(trial_configs, scoring_configs)

    begun = stored_plan(folder) if config.run.resume else {}
    prunes = prunes or begun.get("prune", False)
    start = 0
    if config.run.start_from:
        start = begun["first_step"] if "first_step" in begun else Parent.of(config).manifest["state"]["step"]
    plan = plan_of(config, fingerprints) | {"vary": list(grid.items()), "prune": prunes, "first_step": start}
    with own_folder(folder, plan, config) as owned, workers(config.hardware.num_devices, address, log) as run_segments:
        sweep = Sweep(folder, shared, run_segments, test_rows=test_rows, first_step=start)
        sweep.run(variants, PRUNING_ROUNDS if prunes and not grid.keys() & _SCHEDULE else [1.0])
        ranking, remarks = ranking_of(sweep), _remarks(sweep, grid)
        owned.write(REPORT, render_report([trial.folder for trial in sweep.trials], ranking, remarks))
        owned.link_best(sweep.best.folder)
    if as_json:
        print(json.dumps(_as_json(sweep), indent=2))
    else:
        print(as_text_table(ranking), "", *remarks, sep="\n")
    return 0


def _with_parents_config(given: dict[str, Any]) -> dict[str, Any]:
    """A resume reads the sweep's copy of the config.yaml behind --start-from, since that run may be gone."""
    copy = Path(given.get("output_dir") or "", PARENTS_CONFIG).expanduser()
    needs_it = given.get("resume") and given.get("start_from") and not given.get("config")
    return given | {"config": str(copy)} if needs_it and copy.is_file() else given


def _read_grid(varied: list[str], config: Config) -> dict[str, list[Any]]:
    if not varied:
        raise UsageError("Missing --vary, as in: --vary lr=1e-4,3e-4,1e-3.")
    grid: dict[str, list[Any]] = {}
    for entry in varied:
        name, _, values = entry.partition("=")
        if not all(values.split(",")):
            raise UsageError(f"--vary {entry} needs a name and values, as in lr=1e-4,3e-4.")
        parsed = [_parse_one(name, value, config) for value in values.split(",")]
        name = parsed[0][0]
        if name in grid or len({repr(value) for _, value in parsed}) < len(parsed):
            raise UsageError(f"--vary has {name}, or one of its values, twice. Drop one.")
        check_can_vary(name)
        grid[name] = [value for _, value in parsed]
    if math.prod(map(len, grid.values())) > MOST_TRIALS:
        raise UsageError(f"--vary gives more than {MOST_TRIALS} trials. Try fewer values.")
    return grid


def check_can_vary(name: str) -> None:
    traits = SETTINGS[name].metadata
    only_evaluates = traits["needs_test_rows"] and not traits["stops_below"]
    if only_evaluates or name in (*names_in(RunSettings), "num_devices", "keep_rollouts"):
        raise UsageError(f"{flag(name)} is no part of what a trial learns, so it cannot vary. Give it as a flag.")
    if name in _FIXED and name != "train_weights":
        raise UsageError(f"All trials train and are scored alike, on the same rows, so {flag(name)} cannot vary.")


def _parse_one(name: str, value: str, config: Config) -> tuple[str, Any]:
    parser = settings_parser()
    name = name.strip().lstrip("-")
    given = parser.parse([f"--task={config.model.task}", "-bs" if name == "bs" else flag(name), *value.split()])
    parsed = for_task(with_our_names(given), config.model.task)
    if name != "task":
        del parsed["task"]
    if len(parsed) != 1 or not parsed.keys() <= SETTINGS.keys():
        raise UsageError(f"--vary {name} is no single setting of trainloop's. See `trainloop finetune --help`.")
    return next(iter(parsed.items()))


def _check_trial(config: Config) -> None:
    if not (config.data.test_path or config.data.test_size or config.data.validation_size):
        raise UsageError("A sweep ranks its trials on test rows. Add --test-path or --test-size.")
    if config.optim.find_lr:
        raise UsageError("--lr auto is a sweep of its own. Give rates, as in --vary lr=1e-4,3e-4,1e-3.")


def _as_json(sweep: "Sweep") -> dict[str, Any]:
    trials = [
        {"settings": trial.settings, "status": trial.status, "steps": trial.score.steps, "score": trial.score.value}
        for trial in sweep.trials
        if trial.score
    ]
    return {"best": str(sweep.best.folder), "trials": trials}


def _remarks(sweep: "Sweep", grid: dict[str, list[Any]]) -> list[str]:
    best = sweep.best
    remarks = [f"The best is {best.name}, in {sweep.folder / 'best'}."]
    rivals = [trial for trial in sweep.with_status("completed") if trial is not best]
    if close := [trial.name for trial in rivals if not (trial.behind and trial.behind.is_beyond_noise)]:
        remarks.append(f"These test rows cannot tell it apart from {'; '.join(close)}.")
    for name, values in grid.items():
        is_a_range = len(values) > 1 and all(type(value) in (int, float) for value in values)
        if is_a_range and best.settings[name] in (min(values), max(values)):
            remarks.append(f"Its {name} lies at the edge of the grid, so a value beyond that may be better.")
    return [*remarks, "Its score is optimistic, since it was chosen on these rows. For a fair one, evaluate on others."]
