"""Trains and ranks all trials. What it decides follows from the stored scores alone, so a resume decides alike."""

import logging
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainloop.checkpoint.folder import STOP
from trainloop.config.config import Config
from trainloop.config.defaults import DERIVED
from trainloop.config.files import read_settings_file
from trainloop.config.flags import not_overruled
from trainloop.errors import TrainingError, UsageError
from trainloop.evaluation.bootstrap import Interval
from trainloop.grading.row_metrics import METRICS_VERSION
from trainloop.sweep.folder import SweepFolder
from trainloop.sweep.scoring import Score, TestRows, scoring_settings
from trainloop.sweep.workers import RunSegments, Segment

logger = logging.getLogger(__name__)

PRUNING_ROUNDS = (0.25, 0.5, 1.0)  # the shares of their length at which trials are compared


@dataclass
class Trial:
    settings: dict[str, Any]  # those that vary
    folder: Path
    status: str = "running"  # then completed, stopped or diverged
    score: Score | None = None
    behind: Interval | None = None  # its score less the leader's, when it last took part
    leader: Score | None = None

    @property
    def name(self) -> str:
        return " ".join(f"{name}={'default' if value is None else value}" for name, value in self.settings.items())

    @property
    def derived(self) -> list[str]:
        """Each as NAME=VALUE. A default may follow from a setting that varies, as the rate does from the alpha."""
        file = self.folder / "config.yaml"
        stored = read_settings_file(file) if file.is_file() else {}
        return [f"{name}={stored[name]}" for name in DERIVED if stored.get(name) and name not in self.settings]

    @property
    def badness(self) -> float:
        return self.score.badness if self.score else math.inf


@dataclass
class Sweep:
    folder: Path
    shared: dict[str, Any]
    run_segments: RunSegments
    is_a_search: bool = False  # that of --lr auto, which lies inside a run's folder
    test_rows: TestRows | None = None  # None for all
    first_step: int = 0  # that of --start-from
    trials: list[Trial] = field(default_factory=list)
    started: float = field(default_factory=time.time)

    @property
    def stop_file(self) -> Path:
        return (self.folder.parent if self.is_a_search else self.folder) / STOP

    def run(self, variants: Sequence[dict[str, Any]], rounds: Sequence[float] = (1.0,)) -> None:
        """Raises KeyboardInterrupt once an interrupted trial has saved."""
        for settings in variants:
            name = re.sub(r"[^\w.=+-]+", "_", "_".join(f"{key}={value}" for key, value in settings.items()))[:100]
            self.trials.append(Trial(settings, self.folder / "trials" / f"{len(self.trials) + 1}-{name}"))
        (self.folder / "scores").mkdir(exist_ok=True)
        self._run_rounds(rounds)
        while not self.with_status("completed") and (stopped := self.with_status("stopped")):
            for trial in stopped:  # the leader, for whose sake they were stopped, has diverged since
                trial.status = "running"
            self._run_rounds(rounds)

    def _run_rounds(self, rounds: Sequence[float]) -> None:
        for share in rounds:
            taking_part = self.with_status("running", "completed")
            segments = [self._segment(trial, share) for trial in taking_part]
            SweepFolder(self.folder).reserve([f"scores/{segment.score_file.name}" for segment in segments])
            if to_run := _to_run(segments):
                logger.info("Sweep: training %d trials up to %.0f%% of their length.", len(to_run), 100 * share)
                if not self.run_segments(to_run):
                    logger.info("To go on, run the same command with --resume.")
                    raise KeyboardInterrupt
            for trial, segment in zip(taking_part, segments, strict=True):
                trial.score = segment.score()
            self._judge()

    def with_status(self, *statuses: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.status in statuses]

    @property
    def best(self) -> Trial:
        candidates = self.with_status("running", "completed")
        if not candidates:
            raise TrainingError("Every trial has diverged. Try lower rates.")
        return min(candidates, key=lambda trial: trial.badness)

    def _segment(self, trial: Trial, share: float) -> Segment:
        own = {"output_dir": str(trial.folder), "run_name": trial.name, "resume": True, "overwrite": False}
        score_file = self.folder / "scores" / f"{trial.folder.name}-{share:.0%}.json"
        settings = not_overruled(self.shared, by=trial.settings) | trial.settings | own
        return Segment(
            settings=settings,
            share=share,
            score_file=score_file,
            is_a_search=self.is_a_search,
            sweep_started=self.started,
            stop_file=self.stop_file,
            scoring_settings=scoring_settings(self.shared, trial.settings),
            test_rows=self.test_rows,
            first_step=self.first_step,
        )

    def _judge(self) -> None:
        for trial in self.trials:
            if trial.score and trial.score.has_diverged:
                trial.status = "diverged"
            elif trial.score and trial.score.is_finished:
                trial.status = "completed"
        for trial in self.with_status("running", "completed"):
            trial.leader = self.best.score
            assert trial.score and trial.leader
            trial.behind = trial.score.minus(trial.leader)
            # One that has finished early is no fair rival for those that have not.
            is_fair = trial.status == "running" and not trial.leader.is_finished
            if is_fair and trial.behind and trial.behind.is_beyond_noise:
                trial.status = "stopped"


def _to_run(segments: list[Segment]) -> list[Segment]:
    """Scores of an earlier definition stand only where the whole round has them. Otherwise they are made again."""
    definitions = {}  # by the number of each segment that has not diverged; 0 if it has no score
    for number, segment in enumerate(segments):
        score = segment.score()
        if score is None:
            definitions[number] = 0
        elif not score.has_diverged:
            definitions[number] = score.definition
    if len(set(definitions.values())) == 1 and 0 not in definitions.values():
        return []
    return [segments[number] for number, definition in definitions.items() if definition != METRICS_VERSION]


def check_can_be_repeated(config: Config, what: str) -> None:
    if config.settings()["private"]:
        raise UsageError(f"{what} would spend the budget of --private without recording it. Drop one of them.")
    if config.objects.model is not None:
        raise UsageError(f"{what} trains several times, and model= is trained in place. Give model_name= instead.")
    if config.hardware.sequence_parallel > 1 or config.hardware.fsdp or config.hardware.ds_config:
        raise UsageError(f"{what} gives each trial one device. Drop --fsdp, --ds-config and --sequence-parallel.")


def ranking_of(sweep: Sweep) -> list[list[str]]:
    """The cells of a table, with the header first and then the best trial."""
    assert sweep.best.score
    metric = sweep.best.score.metric
    rows = [["Trial", "Status", "Updates", metric, "Difference from the best at the time (95% interval)"]]
    order = ["completed", "stopped", "diverged"]
    in_all = set.intersection(*(set(trial.derived) for trial in sweep.trials))
    for trial in sorted(sweep.trials, key=lambda each: (order.index(each.status), each.badness)):
        score, difference = trial.score, ""
        assert score
        if trial is not sweep.best and trial.status != "diverged" and trial.leader:
            difference = f"{(score.value or 0) - (trial.leader.value or 0):+.3g}"
            difference += f" ({trial.behind.low:+.3g} to {trial.behind.high:+.3g})" if trial.behind else ""
        value = "-" if score.value is None else f"{score.value:.4g}"
        name = trial.name
        if differing := [each for each in trial.derived if each not in in_all]:
            name += f" (so {' '.join(differing)})"
        rows.append([name, trial.status, str(score.steps), value, difference])
    return rows
