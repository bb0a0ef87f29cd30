"""A trial's score, with all that is needed to set it against another's, in a form that a file can hold."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from trainloop.checkpoint.state import Ranking
from trainloop.errors import UsageError
from trainloop.evaluation.bootstrap import Interval, groups_of, resampled
from trainloop.evaluation.verdicts import LOSS, PERPLEXITY, Scored
from trainloop.grading.row_metrics import METRICS_VERSION, CountTable, RowMetric
from trainloop.training.evaluation import Evaluation, Evaluator


@dataclass
class Score:
    steps: int
    is_finished: bool = False
    has_diverged: bool = False
    metric: str = ""
    value: float | None = None
    higher_is_better: bool = False
    # Empty for a metric that has no score for each row:
    rows: int = 0  # a checksum of the rows that were scored
    by_input: list[int] = field(default_factory=list)  # a checksum of the results of the rows that share each input
    resampled: list[float] = field(default_factory=list)  # its values on draws of rows that are the same for all trials
    definition: int = 1  # the first, which no file names

    @property
    def badness(self) -> float:
        if self.has_diverged or self.value is None:
            return math.inf
        return -self.value if self.higher_is_better else self.value

    def minus(self, other: "Score") -> Interval | None:
        """The paired 95% interval of the difference."""
        if not (self.resampled and other.resampled and self.rows == other.rows):
            return None
        differing = sum(own != theirs for own, theirs in zip(self.by_input, other.by_input, strict=True))
        return Interval.of(np.subtract(self.resampled, other.resampled), differing)


def score_of(steps: int, ranking: Ranking, evaluator: Evaluator, evaluation: Evaluation, prefers_loss: bool) -> Score:
    if prefers_loss and not evaluator.task.config.run.best_metric and LOSS.name in evaluation.metrics:
        ranking = Ranking(LOSS.name, higher_is_better=False)
    name = ranking.metric
    if not isinstance(value := evaluation.metrics.get(name), int | float):
        raise UsageError(f"The evaluation does not measure {name}. Name what ranks the trials with --best-metric.")
    if not math.isfinite(value):
        return Score(steps, has_diverged=True, metric=name)
    score = Score(
        steps, metric=name, value=value, higher_is_better=ranking.higher_is_better, definition=METRICS_VERSION
    )

    set_name, _, own_name = name.rpartition("/")
    scored, counts, inputs = Scored(evaluation, evaluator.row_metrics, evaluator.tests), [], []
    for each in [set_name] if set_name else evaluator.tests:
        by_row, inputs_by_row = scored.counts(each, own_name), scored.inputs(each)
        counts += [by_row[row] for row in sorted(by_row)]
        inputs += [inputs_by_row[row] for row in sorted(by_row)]
    if counts:
        known = {metric.name: metric for metric in (*evaluator.row_metrics, PERPLEXITY)}
        metric = known.get(own_name, RowMetric(own_name, LOSS.count))
        by_input: dict[int, list[object]] = {}
        for group, count in zip(groups_of(inputs), counts, strict=True):
            by_input.setdefault(group, []).append(count)
        score.rows, score.by_input = _checksum(inputs), list(map(_checksum, by_input.values()))
        score.resampled = resampled(metric, CountTable(counts), inputs).tolist()
    return score


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())
