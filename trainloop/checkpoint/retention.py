"""Which checkpoints to keep."""

from collections.abc import Collection
from contextlib import suppress

from trainloop.checkpoint.checkpoints import Checkpoints
from trainloop.checkpoint.format import Damaged, read_manifest
from trainloop.checkpoint.state import Ranking, TrainState

TIMED_SAVES_KEPT = 2


class Retention:
    """It reads the folder once, so that a save costs the same however many came before."""

    def __init__(self, checkpoints: Checkpoints, limit: int | None, ranking: Ranking) -> None:
        self.checkpoints = checkpoints
        self.limit = limit
        self.ranking = ranking
        self._steps: set[int] = set()  # without a limit, only those that may still be removed, and the newest
        self._timed: set[int] = set()
        self._scores: dict[int, float] = {}
        for step in checkpoints.steps():
            self._steps.add(step)
            with suppress(Damaged):
                manifest = read_manifest(checkpoints[step])
                self._note(TrainState(**manifest["state"]), manifest["timed"])

    def add(self, state: TrainState, timed: bool) -> None:
        """Call it once the checkpoint of this state is whole. It removes those that are no longer wanted."""
        self._steps.add(state.step)
        self._note(state, timed)
        self._scores |= {int(step): score for step, score in state.rescored.items()}
        kept = steps_to_keep(self._steps, self._timed, self._scores, self.limit)
        for step in sorted(self._steps - kept):
            self.checkpoints.remove(step)
        if self.limit is None:
            kept = (kept & self._timed) | set(sorted(kept)[-TIMED_SAVES_KEPT:])
        self._steps = kept
        self._timed &= kept
        self._scores = {step: score for step, score in self._scores.items() if step in kept}

    def _note(self, state: TrainState, timed: bool) -> None:
        if timed:
            self._timed.add(state.step)
        else:
            self._timed.discard(state.step)
        score = state.scores(self.ranking).get(state.step)
        if score is not None:
            self._scores[state.step] = score


def steps_to_keep(
    steps: Collection[int], timed: Collection[int], scores: dict[int, float], limit: int | None
) -> set[int]:
    """`scores` has the best lowest. `timed` are the saves that only the clock asked for."""
    newest_first = sorted(steps, reverse=True)
    if limit is None:  # all, but a week of half-hourly saves would fill any disk
        return set(steps) - set(timed) | set(newest_first[:TIMED_SAVES_KEPT])
    best_first = sorted((step for step in sorted(steps) if step in scores), key=scores.__getitem__)
    unscored = [step for step in newest_first if step not in scores]
    unscored.sort(key=lambda step: step in timed and step != newest_first[0])  # those that were asked for come first
    return {*(best_first + unscored)[:limit], *newest_first[:1]}
