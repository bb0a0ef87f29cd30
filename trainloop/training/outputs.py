"""Where rank 0 sends a run's events: the metrics file, the progress bar, the report, trackers, the profiler."""

import logging
import time
from dataclasses import replace
from typing import Any

from trainloop.checkpoint.atomic import explaining_write_errors, write_file
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.state import TrainState
from trainloop.config.config import Config
from trainloop.errors import describe
from trainloop.monitor.events import Event, MetricsFile
from trainloop.monitor.progress import Progress
from trainloop.monitor.report import read_run, render_run
from trainloop.monitor.timers import Profiler
from trainloop.monitor.trackers import Trackers

logger = logging.getLogger(__name__)

REPORT_SHARE = 0.02  # of the run's time, at most
SECONDS_BETWEEN_REPORTS = 15  # at least, but for one after an evaluation


class Outputs:
    def __init__(self, config: Config, folder: OutputFolder, state: TrainState, total_steps: int) -> None:
        first_step = state.step
        self.folder = folder
        self.metrics = MetricsFile(folder.metrics)
        self.total_steps = total_steps
        self._next_report = self._last_report = 0.0
        earlier_files = folder.tensorboard_files()
        self.trackers = Trackers(config, folder.path, first_step, state.tracker_runs)
        if new_files := folder.tensorboard_files() - earlier_files:  # it chooses their names itself
            folder.claim(dict.fromkeys(new_files))
        self.displays: list[Any] = [Progress(first_step, total_steps)]
        self.profiler = None
        if config.run.profile:
            self.profiler = Profiler(folder.path / "profile.json", first_step, total_steps)
            self.displays.append(self.profiler)
        self._write_report()

    def __call__(self, event: Event) -> None:
        with explaining_write_errors(self.folder.metrics):
            self.metrics(event)
        self.trackers(event)
        with explaining_write_errors(self.folder.path):
            for display in self.displays:
                display(event)
        ends_evaluation = event["event"] == "samples"
        is_stale = event["event"] == "step" and time.monotonic() > self._last_report + SECONDS_BETWEEN_REPORTS
        if (ends_evaluation or is_stale) and time.monotonic() > self._next_report:
            self._write_report()

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        self._close_displays()
        if self.profiler:
            summary = summary | {"costliest_operators": self.profiler.operators}
        if warning := replace(read_run(self.folder.path), summary=summary).warning():
            logger.warning("%s", warning)
            summary = summary | {"warning": warning}
        self.folder.write_summary(summary)
        self._write_report()
        self.trackers.close(summary["status"])
        return summary

    def close(self) -> None:
        """For a run that could not even `finish`."""
        self._close_displays()
        self.trackers.close("failed")

    def _close_displays(self) -> None:
        while self.displays:
            self.displays.pop().close()

    def _write_report(self) -> None:
        """It reads all events so far, so it is rewritten more rarely as the run grows."""
        started = time.monotonic()
        try:
            write_file(self.folder.path / "report.html", render_run(self.folder.path, self.total_steps))
        except Exception as error:  # `trainloop report` can make it again, so it is not worth a run
            logger.warning("report.html is not up to date: %s", describe(error))
        self._last_report = started
        self._next_report = started + (time.monotonic() - started) / REPORT_SHARE
