"""One leg of one trial: an ordinary run that resumes, trains up to a share of its length, and is scored."""

import json
import logging
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainloop.checkpoint.atomic import write_file
from trainloop.checkpoint.format import read_manifest
from trainloop.config.flags import config_from_dict
from trainloop.errors import Diverged
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.curves import describe_divergence
from trainloop.monitor.metrics import read_events
from trainloop.sweep.scores import Score, score_of
from trainloop.training.loop import Trainer
from trainloop.training.run import Run

logger = logging.getLogger(__name__)


@dataclass
class Leg:
    settings: dict[str, Any]
    share: float
    score_file: Path
    is_a_search: bool  # it is scored by its loss, and exports nothing
    sweep_started: float  # on the wall clock, which all nodes share; --max-time counts from there
    stop_file: Path

    def score(self) -> Score | None:
        """None until it has been run."""
        return Score(**json.loads(self.score_file.read_bytes())) if self.score_file.exists() else None


def run_leg(leg: Leg) -> bool:
    """False if a signal or a time limit has interrupted it. Run again, it goes on from there."""
    is_done = _execute(leg)
    release_memory()  # a run is held by cycles, and Python's collector does not know how large its model is
    return is_done


def _execute(leg: Leg) -> bool:
    run = _ScoredRun(leg)
    try:
        summary = run.execute()
    except Diverged:
        assert run.trainer is not None
        write_file(leg.score_file, json.dumps(asdict(Score(run.trainer.state.step, has_diverged=True))))
        return True
    if run.score is None and summary["status"] == "interrupted":
        return False
    _draft(leg).replace(leg.score_file)  # only now, since a finished trial must have its export
    return not (run.trainer and run.trainer.stopping.signal.received)


def _draft(leg: Leg) -> Path:
    return leg.score_file.with_suffix(".draft")


class _ScoredRun(Run):
    def __init__(self, leg: Leg) -> None:
        super().__init__(config_from_dict(leg.settings), time.monotonic() - (time.time() - leg.sweep_started))
        self.leg = leg
        self.score: Score | None = None

    def pause_at(self, total_steps: int) -> int:
        parent = self.requested.run.start_from
        first = read_manifest(Path(parent).expanduser())["state"]["step"] if parent else 0
        return first + math.ceil(self.leg.share * (total_steps - first))

    def train(self, trainer: Trainer) -> str:
        trainer.evaluator.keeps_rows = True
        trainer.stopping.stop_file = self.leg.stop_file
        status, state = trainer.train(), trainer.state
        if status == "interrupted":
            return status
        best_step = trainer.stopping.best_step() if trainer.config.run.export_best and status != "paused" else None
        evaluation = trainer.evaluator.latest if state.evaluation_at(state.step) else None
        if best_step not in (None, state.step):  # the export will be of that step
            checkpoint = self.folder.checkpoints[best_step]
            trainer.checkpointer.restore_weights(read_manifest(checkpoint), checkpoint)
            evaluation = None
        evaluation = evaluation or trainer.evaluator.run(replace(trainer.inference, stopping=None))

        self.score = score_of(trainer, evaluation, prefers_loss=self.leg.is_a_search)
        self.score.is_finished = status != "paused"
        steps = [event for event in read_events(self.folder.metrics) if event["event"] == "step"]
        self.score.has_diverged |= describe_divergence(steps, trainer.config.batch.global_batch_size) is not None
        write_file(_draft(self.leg), json.dumps(asdict(self.score)))
        return "paused" if self.leg.is_a_search else status
