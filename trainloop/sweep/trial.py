"""One leg of one trial: an ordinary run that resumes and trains up to a share of its length, and then its scoring."""

import json
import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import write_file
from trainloop.checkpoint.folder import FINISHED, OutputFolder
from trainloop.checkpoint.format import read_manifest
from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.errors import Diverged, UsageError
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.events import Event, read_events
from trainloop.monitor.progress import collecting_warnings
from trainloop.monitor.report import describe_divergence
from trainloop.sweep.outline import TestRows
from trainloop.sweep.scores import Score, score_of
from trainloop.sweep.scoring import evaluate_checkpoint
from trainloop.training.loop import Trainer
from trainloop.training.run import Run

FEWEST_STEPS_TO_DIVERGE = 4  # with fewer, one hard batch would decide


@dataclass
class Leg:
    settings: dict[str, Any]
    share: float
    score_file: Path
    is_a_search: bool  # it is scored by its loss, and exports nothing
    sweep_started: float  # on the wall clock, which all nodes share; --max-time counts from there
    stop_file: Path
    scoring_settings: dict[str, Any]
    test_rows: TestRows | None = None  # None for all
    first_step: int = 0  # that of --start-from

    def score(self) -> Score | None:
        """None until it has been run."""
        return Score(**json.loads(self.score_file.read_bytes())) if self.score_file.exists() else None


@dataclass
class Outcome:
    score: Score | None  # None if a signal or a time limit has interrupted the leg. Run again, it goes on from there.
    warnings: list[str]


def run_leg(leg: Leg) -> Outcome:
    with collecting_warnings() as warnings:
        score = _train_and_score(leg)
    release_memory()  # a model is held by cycles, and Python's collector does not know how large it is
    if score:
        write_file(leg.score_file, json.dumps(asdict(score)))
    return Outcome(score, warnings)


def config_of(settings: dict[str, Any]) -> Config:
    """They hold all that a parent's config.yaml has given, so that file is not read again and need not exist."""
    others = {name: value for name, value in settings.items() if name != "start_from"}
    return config_from_dict(others, fallback={"start_from": settings.get("start_from")}, required=())


def _train_and_score(leg: Leg) -> Score | None:
    started = time.monotonic() - (time.time() - leg.sweep_started)
    run = Run(config_of(leg.settings), started, stop_file=leg.stop_file)
    try:
        summary = run.execute(train=partial(_train, leg))
    except Diverged:
        assert run.trainer is not None
        return Score(run.trainer.state.step, has_diverged=True)
    if summary["status"] == "interrupted" or (run.trainer and run.trainer.stopping.signal.received):
        return None
    checkpoint = run.folder.checkpoints[summary["exported_step"] or summary["steps"]]
    if not checkpoint.is_dir():
        raise UsageError(f"{checkpoint} is gone, so its trial cannot be scored. Begin anew with --overwrite.")
    folder, trained_on = run.folder, run.plan.data.train
    del run
    release_memory()

    scored = evaluate_checkpoint(checkpoint, config_of(leg.scoring_settings), trained_on, leg.test_rows)
    score = score_of(summary["steps"], *scored, prefers_loss=leg.is_a_search)
    score.is_finished = leg.is_a_search or summary["status"] in FINISHED
    score.has_diverged |= _divergence(folder, read_manifest(checkpoint)["settings"]["global_batch_size"]) is not None
    return score


def _divergence(folder: OutputFolder, rows_per_update: int) -> str | None:
    steps = [event for event in read_events(folder.metrics) if event["event"] == "step"]
    return describe_divergence(steps, rows_per_update)


def _train(leg: Leg, trainer: Trainer) -> str:
    def step_at(share: float) -> int:
        return leg.first_step + math.ceil(share * (trainer.batches.total_steps - leg.first_step))

    def stop_if_diverged(event: Event) -> None:
        """Halfway, since a spike at the end of the warm-up often passes."""
        is_due = event["event"] == "step" and event["step"] == max(step_at(0.5), FEWEST_STEPS_TO_DIVERGE)
        if is_due and (divergence := _divergence(trainer.checkpointer.folder, trainer.config.batch.global_batch_size)):
            raise Diverged(divergence)

    trainer.log.recorder.sinks.append(stop_if_diverged)
    status = trainer.train(pause_at=step_at(leg.share))
    return "paused" if leg.is_a_search and status != "interrupted" else status
