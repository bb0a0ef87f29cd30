"""Sets models' evaluations against the base model's, row by row, and says which differences are more than noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainloop.data.dataset import Examples
from trainloop.tasks.metrics import perplexity_of
from trainloop.tasks.row_metrics import Counts, RowMetric, ratio
from trainloop.training.evaluation import Evaluation

RESAMPLES = 2000
# If five rows differ, all the same way, a coin would do that once in sixteen times. A bootstrap cannot know.
FEWEST_DIFFERING_ROWS = 6
ROUNDING = 1e-5

_LOSS = RowMetric("eval_loss", lambda answer: None, higher_is_better=False)
_PERPLEXITY = RowMetric("perplexity", _LOSS.count, lambda sums: perplexity_of(ratio(sums)), higher_is_better=False)


@dataclass
class Scored:
    """One model's evaluation."""

    evaluation: Evaluation
    row_metrics: Sequence[RowMetric]
    tests: dict[str, Examples]

    def numbers(self, set_name: str) -> dict[str, float]:
        """The metrics of one test set, less those that only count."""
        prefix = f"{set_name}/" if len(self.tests) > 1 else ""
        metrics = self.evaluation.metrics.items()
        found = {name.removeprefix(prefix): value for name, value in metrics if name.startswith(prefix)}
        return {name: value for name, value in found.items() if isinstance(value, float) and "/" not in name}

    def counts(self, set_name: str, metric: str) -> dict[int, Counts]:
        """By row. Empty for a metric that is not made of rows' counts."""
        answers = self.evaluation.answers.get(set_name, [])
        by_row = {answer.row: answer.counts[metric] for answer in answers if metric in answer.counts}
        if by_row or metric not in (_LOSS.name, _PERPLEXITY.name):
            return by_row
        for loss in self.evaluation.losses.get(set_name, []):
            total, units = by_row.get(loss.row, (0, 0))
            by_row[loss.row] = (total + loss.total, units + loss.units)
        # A task may weigh its rows in some way of its own.
        from_rows = (_LOSS if metric == _LOSS.name else _PERPLEXITY).over(by_row.values()) if by_row else np.nan
        return by_row if np.isclose(from_rows, self.numbers(set_name)[metric], rtol=1e-3) else {}

    def labels(self, set_name: str, rows: set[int]) -> set[tuple[int, int]]:
        return {(loss.row, loss.labels) for loss in self.evaluation.losses.get(set_name, []) if loss.row in rows}


@dataclass
class Difference:
    """Of one run from the base model."""

    value: float
    change: float
    verdict: str
    interval: tuple[float, float] | None = None
    gain_by_row: dict[int, float] = field(default_factory=dict)  # above 0 where the run is better


@dataclass
class Line:
    metric: str
    base: float
    runs: dict[str, Difference]


def compare_on(set_name: str, base: Scored, runs: dict[str, Scored]) -> list[Line]:
    """A line for each metric that all models have: first those of the answers."""
    models = [base, *runs.values()]
    known = {metric.name: metric for metric in [*base.row_metrics, _PERPLEXITY, _LOSS]}
    names = [name for name in base.numbers(set_name) if all(name in model.numbers(set_name) for model in models)]
    if _PERPLEXITY.name in names and _LOSS.name in names:  # the two say the same
        names.remove(_LOSS.name)
    lines = []
    for name in dict.fromkeys([*(name for name in known if name in names), *names]):
        rows = set.intersection(*(set(model.counts(set_name, name)) for model in models))
        if rows:
            lines.append(_paired_line(set_name, known[name], rows, base, runs))
            continue
        before = base.numbers(set_name)[name]
        values = {run: scored.numbers(set_name)[name] for run, scored in runs.items()}
        unpaired = "no interval, as this metric has no score for each row"
        lines.append(
            Line(name, before, {run: Difference(value, value - before, unpaired) for run, value in values.items()})
        )
    return lines


def _paired_line(set_name: str, metric: RowMetric, rows: set[int], base: Scored, runs: dict[str, Scored]) -> Line:
    """On the rows that all models have scored."""
    ordered = sorted(rows)

    def table(model: Scored) -> np.ndarray:
        counts = model.counts(set_name, metric.name)
        return np.array([counts[row] for row in ordered], dtype=np.float64)

    before = table(base)
    line = Line(metric.name, metric.over(before), {})
    for run, scored in runs.items():
        after = table(scored)
        value = metric.over(after)
        if metric in (_LOSS, _PERPLEXITY) and scored.labels(set_name, rows) != base.labels(set_name, rows):
            line.runs[run] = Difference(value, value - line.base, "not comparable, as the two score other tokens")
            continue
        sign = 1 if metric.higher_is_better else -1
        of_row = ratio if metric is _PERPLEXITY else metric.of_sums  # by loss, or the hardest rows would lead
        gains = [sign * (of_row(new.tolist()) - of_row(old.tolist())) for old, new in zip(before, after, strict=True)]
        gain_by_row = {row: gain if abs(gain) > ROUNDING else 0.0 for row, gain in zip(ordered, gains, strict=True)}
        low, high = paired_interval(metric, before, after)
        # A correlation has no value for a single row.
        differs = np.where(np.isnan(gains), (before != after).any(axis=1), np.abs(gains) > ROUNDING)
        if differs.sum() < FEWEST_DIFFERING_ROWS or not (low > 0 or high < 0):
            verdict = "within noise"
        else:
            verdict = "better" if sign * low > 0 else "worse"
        line.runs[run] = Difference(value, value - line.base, verdict, (low, high), gain_by_row)
    return line


def paired_interval(metric: RowMetric, before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the difference, when rows are drawn with replacement, the same ones for both models."""
    generator, rows = np.random.default_rng(0), len(before)
    differences = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(generator.integers(rows, size=rows), minlength=rows)
        old, new = ((times_drawn @ counts).tolist() for counts in (before, after))
        differences.append(metric.of_sums(new) - metric.of_sums(old))
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)
