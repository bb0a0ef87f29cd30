"""Where a run stands, apart from its tensors."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self


class Ranking(NamedTuple):
    """What says which evaluation is best."""

    metric: str
    higher_is_better: bool


@dataclass
class TrainState:
    step: int = 0  # updates done; with the seed and the global batch size, this is the position in the data
    position: dict[str, Any] = field(default_factory=dict)  # but a stream needs more
    evaluation_done: bool = True  # that of this step, if it has one
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # the best and the last, each with its "step"
    dropped_since_best: int = 0  # how many evaluations lay between those two
    scoring: dict[str, Any] = field(default_factory=dict)  # all that their scores depend on, besides the weights
    rescored: dict[str, float] = field(default_factory=dict)  # by step, for checkpoints from before that last changed
    totals: dict[str, dict[str, float]] = field(default_factory=lambda: {"run": {}, "epoch": {}})
    tracker_runs: dict[str, str] = field(default_factory=dict)  # the id of this run at each tracker

    def to_json(self) -> dict[str, Any]:
        """In a manifest, `evaluation_done` is called "settled"."""
        stored = asdict(self)
        stored["settled"] = stored.pop("evaluation_done")
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = dict(stored)
        return cls(evaluation_done=fields.pop("settled", True), **fields)

    def count_update(self, was_applied: bool) -> None:
        self.step += 1
        self.evaluation_done = False
        if was_applied:
            self.skipped_in_a_row = 0
        else:
            self.skipped_updates += 1
            self.skipped_in_a_row += 1

    def add_evaluation(self, metrics: dict[str, Any], ranking: Ranking) -> None:
        """Of this step. Every checkpoint holds the list, so it must not grow with the run; metrics.jsonl has all."""
        self.evaluations.append({"step": self.step} | metrics)
        best_step = self.best_step(ranking)
        since_best = 0 if best_step == self.step else self.evaluations_since_best(ranking)
        self.evaluations = [kept for kept in self.evaluations if kept["step"] in (best_step, self.step)]
        self.dropped_since_best = max(0, since_best - 1)

    def evaluations_since_best(self, ranking: Ranking) -> int:
        best_step = self.best_step(ranking) or 0
        return self.dropped_since_best + sum(later["step"] > best_step for later in self.evaluations)

    def scores(self, ranking: Ranking) -> dict[int, float]:
        """By step, with the best lowest. A result that is not finite is no score."""
        values = {evaluation["step"]: evaluation.get(ranking.metric) for evaluation in self.evaluations}
        sign = -1 if ranking.higher_is_better else 1
        numbers = {step: value for step, value in values.items() if isinstance(value, int | float)}
        return {step: sign * value for step, value in numbers.items() if math.isfinite(value)}

    def best_step(self, ranking: Ranking) -> int | None:
        """The earliest of the best evaluated steps, the untrained start aside."""
        scores = self.scores(ranking)
        return min(sorted(scores.keys() - {0}), key=scores.__getitem__, default=None)

    def evaluation_at(self, step: int) -> dict[str, Any]:
        return next((evaluation for evaluation in reversed(self.evaluations) if evaluation["step"] == step), {})
