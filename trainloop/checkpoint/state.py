"""Where a run stands, apart from its tensors."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class TrainState:
    step: int = 0  # updates done; with the seed and the global batch size, this is the position in the data
    settled: bool = True  # whether this step's evaluation, if it has one, is done
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # each with its "step"
    totals: dict[str, dict[str, float]] = field(default_factory=lambda: {"run": {}, "epoch": {}})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def scores(self, metric: str, higher_is_better: bool) -> dict[int, float]:
        """By step, with the best lowest. A result that is not finite is no score."""
        values = {evaluation["step"]: evaluation.get(metric) for evaluation in self.evaluations}
        sign = -1 if higher_is_better else 1
        return {step: sign * value for step, value in values.items() if value is not None and math.isfinite(value)}

    def best_step(self, metric: str, higher_is_better: bool) -> int | None:
        """The earliest of the best evaluated steps, the untrained start aside."""
        scores = self.scores(metric, higher_is_better)
        return min(sorted(scores.keys() - {0}), key=scores.__getitem__, default=None)

    def evaluation_at(self, step: int) -> dict[str, Any]:
        return next((evaluation for evaluation in reversed(self.evaluations) if evaluation["step"] == step), {})
