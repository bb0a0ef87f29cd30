"""What a sweep shows of its trials: a line for each, and each warning once."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from trainloop.monitor.progress import collecting_warnings
from trainloop.sweep.trial import Leg, Outcome

logger = logging.getLogger(__name__)


class SweepLog:
    def __init__(self) -> None:
        self.shown: set[str] = set()

    @contextmanager
    def only_warnings(self) -> Iterator[None]:
        with collecting_warnings() as warnings:
            yield
        self._warn(warnings)

    def show(self, leg: Leg, outcome: Outcome) -> None:
        name, score = leg.settings["run_name"], outcome.score
        if score and score.has_diverged:  # its warnings say the same, with advice for a single run
            logger.info("%s: diverged after %d updates.", name, score.steps)
            return
        if score:
            logger.info("%s: %s %.4g after %d updates.", name, score.metric, score.value, score.steps)
        self._warn(outcome.warnings, prefix=f"{name}: ")

    def _warn(self, warnings: Iterable[str], prefix: str = "") -> None:
        for warning in warnings:
            if warning not in self.shown:
                self.shown.add(warning)
                logger.warning("%s%s", prefix, warning)
