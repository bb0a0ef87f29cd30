"""One leg of one trial: an ordinary run that resumes and trains up to a share of its length, and then its scoring."""

import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import write_file
from trainloop.checkpoint.folder import FINISHED, OutputFolder
from trainloop.checkpoint.format import read_manifest
from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.errors import Diverged, UsageError
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.curves import describe_divergence
from trainloop.monitor.metrics import Event, read_events
from trainloop.monitor.progress import collecting_warnings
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
    run = _TrialRun(leg)
    try:
        summary = run.execute()
    except Diverged:
        assert run.trainer is not None
        return Score(run.trainer.state.step, has_diverged=True)
    if summary["status"] == "interrupted" or (run.trainer and run.trainer.stopping.signal.received):
        return None
    checkpoint = run.folder.checkpoints[summary["exported_step"] or summary["steps"]]
    if not checkpoint.is_dir():
        raise UsageError(f"{checkpoint} is gone, so its trial cannot be scored. Begin anew with --overwrite.")
    folder, trained_on = run.folder, run.data.train
    del run
    release_memory()

    evaluator, evaluation = evaluate_checkpoint(checkpoint, config_of(leg.scoring_settings), trained_on, leg.test_rows)
    score = score_of(summary["steps"], evaluator, evaluation, prefers_loss=leg.is_a_search)
    score.is_finished = leg.is_a_search or summary["status"] in FINISHED
    score.has_diverged |= _divergence(folder, read_manifest(checkpoint)["settings"]["global_batch_size"]) is not None
    return score


def _divergence(folder: OutputFolder, rows_per_update: int) -> str | None:
    steps = [event for event in read_events(folder.metrics) if event["event"] == "step"]
    return describe_divergence(steps, rows_per_update)


class _TrialRun(Run):
    def __init__(self, leg: Leg) -> None:
        started = time.monotonic() - (time.time() - leg.sweep_started)
        super().__init__(config_of(leg.settings), started, sinks=[self._stop_if_diverged])
        self.leg = leg

    def pause_at(self, total_steps: int) -> int:
        return self._step_at(self.leg.share, total_steps)

    def train(self, trainer: Trainer) -> str:
        trainer.stopping.stop_file = self.leg.stop_file
        status = trainer.train()
        return "paused" if self.leg.is_a_search and status != "interrupted" else status

    def _stop_if_diverged(self, event: Event) -> None:
        """Halfway, since a spike at the end of the warm-up often passes."""
        assert self.trainer is not None
        step = max(self._step_at(0.5, self.trainer.batches.total_steps), FEWEST_STEPS_TO_DIVERGE)
        is_due = event["event"] == "step" and event["step"] == step
        if is_due and (divergence := _divergence(self.folder, self.trainer.config.batch.global_batch_size)):
            raise Diverged(divergence)

    def _step_at(self, share: float, total_steps: int) -> int:
        return self.leg.first_step + math.ceil(share * (total_steps - self.leg.first_step))
