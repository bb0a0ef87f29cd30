"""--lr auto: short runs at rates around the default, scored on rows that are held out of them."""

import logging
import math
from pathlib import Path
from typing import Any

from trainloop.checkpoint.folder import LR_SEARCH, OutputFolder
from trainloop.checkpoint.owned import locked
from trainloop.config.config import Config
from trainloop.config.migrations import first_trial
from trainloop.config.stored import run_settings
from trainloop.config.tasks import SETTINGS
from trainloop.config.tasks.shared import split_direction
from trainloop.errors import TrainingError, UsageError
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.report import as_text_table
from trainloop.sweep.folder import as_begun, own_folder, plan_of
from trainloop.sweep.scoring import plan_trial
from trainloop.sweep.sweep import Sweep, Trial, check_can_be_repeated, ranking_of
from trainloop.sweep.workers import SweepLog, workers
from trainloop.training.plan import Plan

logger = logging.getLogger(__name__)

FACTOR, MOST_TRIALS = 3, 4
SHARE_OF_THE_RUN, FEWEST_STEPS = 0.15, 8  # so that all trials together train less than a long run does
SHARE_HELD_OUT, MOST_HELD_OUT = 0.1, 500
# Trials keep --test-path, so that a glob passes over its files. They are scored on their held-out rows instead.
_NOT_IN_TRIALS = ["max_test_rows", "eval_steps", "save_steps", "eval_at_start", "num_samples", "patience"]
_NOT_IN_TRIALS += ["export_best", "report_to", "profile", "num_devices", "find_lr", "num_epochs", "grad_accum"]


def with_found_rate(config: Config) -> Config:
    configure_logging(is_main=True)
    check_can_be_repeated(config, "--lr auto")
    if config.data.streaming or config.run.start_from:
        raise UsageError(
            "--lr auto holds rows out of new runs, so it excludes --streaming and --start-from. Use a sweep."
        )
    folder = OutputFolder(config.run.output_dir)
    with locked(folder.path):
        folder.check_usable(config)
        has_begun = config.run.resume and not folder.lr_trials.exists()
        begun = run_settings(folder.path) if has_begun else {}
        betas = config.optim.adam_betas or begun.get("adam_betas")
        chosen = {"lr": begun.get("lr"), "adam_betas": betas, "find_lr": False}
        if not chosen["lr"]:
            config = as_begun(config, folder.path / LR_SEARCH)
            chosen |= _search(config, folder.path / LR_SEARCH)
            if config.run.resume and (folder.path / "config.yaml").exists():  # the search began with --overwrite
                chosen |= {"resume": False, "overwrite": True}
    return config.with_explicit(**chosen)


def _search(config: Config, folder: Path) -> dict[str, Any]:
    """The rate, with the betas at which it was found."""
    log = SweepLog()
    with log.only_warnings():
        run = plan_trial(config, config.hardware.num_devices or 1)
    default = run.config.optim.lr
    devices = 1 if config.objects.given() else config.hardware.num_devices or 1
    anew = config.replace(overwrite=not config.run.resume)
    with own_folder(folder, plan_of(config, run.data.fingerprints()), anew), workers(devices, log=log) as run_segments:
        settings = _trial_settings(config, run)
        if config.run.resume and (begun := first_trial(folder)):  # an earlier release's trials were longer
            settings |= {name: begun[name] for name in ("max_steps", "warmup_steps") if name in settings}
        sweep = Sweep(folder, settings, run_segments, is_a_search=True)
        sweep.stop_file.unlink(missing_ok=True)
        rates = [_rounded(default * FACTOR**power) for power in (-1, 0, 1)]
        sweep.run([{"lr": rate} for rate in rates])
        while len(rates) < MOST_TRIALS and (further := _beyond_the_edge(sweep, rates)):
            rates.append(further)
            sweep.run([{"lr": further}])
        chosen = nearest_to_default(sweep, default)
        rate = chosen.settings["lr"]
        table = as_text_table(ranking_of(sweep))
        logger.info("--lr auto chooses %g, the nearest to the default among the best:\n%s", rate, table)
        if chosen is sweep.best and _beyond_the_edge(sweep, rates):
            logger.warning("That rate is at the edge of those tried, so one beyond it may be better still.")
    return {"lr": rate, "adam_betas": run.config.optim.adam_betas}


def nearest_to_default(sweep: Sweep, default: float) -> Trial:
    """Of the trials that cannot be told apart from the best. Without an interval, only an equal score is such a tie."""
    best = sweep.best

    def ties(trial: Trial) -> bool:
        return not trial.behind.is_beyond_noise if trial.behind else trial.badness == best.badness

    def distance(trial: Trial) -> int:
        return abs(round(math.log(trial.settings["lr"] / default, FACTOR)))

    candidates = [trial for trial in sweep.with_status("completed") if ties(trial)]
    return min(candidates, key=lambda trial: (distance(trial), trial.badness))


def _beyond_the_edge(sweep: Sweep, rates: list[float]) -> float | None:
    try:
        best = sweep.best.settings["lr"]
    except TrainingError:  # all have diverged
        best = min(rates)
    if best == min(rates):
        return _rounded(best / FACTOR)
    return _rounded(best * FACTOR) if best == max(rates) else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def _trial_settings(config: Config, run: Plan) -> dict[str, Any]:
    """Each trial is a whole run, with its own warm-up and decay."""
    total_steps = run.schedule.total_steps
    steps = min(total_steps, max(FEWEST_STEPS, math.ceil(SHARE_OF_THE_RUN * total_steps)))
    settings: dict[str, Any] = config.explicit_settings()
    settings |= {name: SETTINGS[name].default for name in _NOT_IN_TRIALS}
    del settings["num_epochs"], settings["grad_accum"]
    settings |= {"max_steps": steps, "global_batch_size": run.config.batch.global_batch_size, "min_lr": 0.0}
    settings |= {"adam_betas": run.config.optim.adam_betas, "measure_forgetting": False}
    settings["validation_size"] = min(SHARE_HELD_OUT, MOST_HELD_OUT / len(run.data.train))
    if "warmup_steps" in settings:
        settings["warmup_steps"] = math.ceil(settings["warmup_steps"] * steps / total_steps)
    if not config.run.best_metric:
        settings.pop("metrics", None)
    else:  # without any test set's name
        name, _ = split_direction(config.run.best_metric)
        settings["best_metric"] = config.run.best_metric.removesuffix(name) + name.rpartition("/")[2]
    return config.objects.put_back(settings)
