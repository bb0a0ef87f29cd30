"""Sets models' evaluations against a baseline's, row by row, and says which differences are more than noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainloop.data.dataset import Examples
from trainloop.data.splits import find_groups
from trainloop.evaluation.bootstrap import groups_of, paired_interval
from trainloop.grading.row_metrics import LOSS, Counts, CountTable, RowMetric, dense, ratio
from trainloop.tasks.metrics import perplexity_of
from trainloop.training.evaluation import Evaluation

ROUNDING = 1e-5
TOO_FEW = "too few rows"
Slices = dict[str, set[int]]  # the rows of each, by its name

PERPLEXITY = RowMetric("perplexity", LOSS.count, lambda sums: perplexity_of(ratio(sums)), higher_is_better=False)


@dataclass
class Scored:
    """One model's evaluation."""

    evaluation: Evaluation
    row_metrics: Sequence[RowMetric]
    tests: dict[str, Examples]
    general_loss: float | None = None
    general_token_ids: Sequence[int] = ()  # that loss compares only with one on the same tokens

    def results(self, set_name: str) -> dict[str, Any]:
        """Those of one test set."""
        prefix = f"{set_name}/" if len(self.tests) > 1 else ""
        metrics = self.evaluation.metrics.items()
        return {name.removeprefix(prefix): value for name, value in metrics if name.startswith(prefix)}

    def numbers(self, set_name: str) -> dict[str, float]:
        """The metrics of one test set, less those that only count."""
        results = self.results(set_name).items()
        return {name: value for name, value in results if isinstance(value, float) and "/" not in name}

    def counts(self, set_name: str, metric: str) -> dict[int, Counts]:
        """By row. Empty for a metric that is not made of rows' counts."""
        answers = self.evaluation.answers.get(set_name, [])
        if of_answers := {answer.row: answer.counts[metric] for answer in answers if metric in answer.counts}:
            return of_answers
        is_loss = metric in (LOSS.name, PERPLEXITY.name)
        by_row: dict[int, Counts] = {}
        for loss in self.evaluation.losses.get(set_name, []):
            total, units = (loss.total, loss.units) if is_loss else loss.ratios.get(metric, (0, 0))
            if units:
                earlier = by_row.get(loss.row, (0, 0))
                by_row[loss.row] = (earlier[0] + total, earlier[1] + units)
        if not by_row:
            return {}
        # A task may weigh its rows in some way of its own.
        from_rows = (PERPLEXITY if metric == PERPLEXITY.name else LOSS).over(by_row.values())
        return by_row if np.isclose(from_rows, self.numbers(set_name)[metric], rtol=1e-3) else {}

    def labels(self, set_name: str, rows: set[int]) -> set[tuple[int, int]]:
        return {(loss.row, loss.labels) for loss in self.evaluation.losses.get(set_name, []) if loss.row in rows}

    def inputs(self, set_name: str) -> dict[int, int]:
        """By row, a hash that it shares with the rows that a split would keep together with it."""
        (part,) = self.tests[set_name].parts
        _, firsts, groups = np.unique(find_groups([part])[0], return_index=True, return_inverse=True)
        hashes = part.whole_inputs()[firsts]
        if len(set(hashes)) < len(hashes):  # all rows have one prompt
            hashes = part.column("hash")[firsts]
        return dict(zip(part.column("row").tolist(), hashes[groups].tolist(), strict=True))


@dataclass
class Difference:
    """Of one run from the baseline."""

    value: float
    change: float
    verdict: str
    interval: tuple[float, float] | None = None
    gain_by_row: dict[int, float] = field(default_factory=dict)  # above 0 where the run is better
    slices: dict[str, "Difference"] = field(default_factory=dict)

    def withhold_verdict(self, reason: str) -> None:
        for each in (self, *self.slices.values()):
            each.verdict = f"no verdict, as {reason}"


@dataclass
class Line:
    metric: str
    base: float
    runs: dict[str, Difference]


def compare_on(
    set_name: str, base: Scored, runs: dict[str, Scored], guesses: Sequence[Scored], slices: Slices
) -> list[Line]:
    """A line for each metric that all models have: first those of the answers.

    `guesses` answer without reading the rows. A run is better only if it also beats each of them. Where one of
    them is the baseline, a run is not worse for answering as another does, such as its own untrained start.
    """
    models = [base, *runs.values()]
    known = {metric.name: metric for metric in [*models[-1].row_metrics, PERPLEXITY, LOSS]}
    names = [name for name in base.numbers(set_name) if all(name in model.numbers(set_name) for model in models)]
    if PERPLEXITY.name in names and LOSS.name in names:  # the two say the same
        names.remove(LOSS.name)
    lines, inputs = [], models[-1].inputs(set_name)
    for name in dict.fromkeys([*(name for name in known if name in names), *names]):
        rows = set.intersection(*(set(model.counts(set_name, name)) for model in models))
        if rows:
            lines.append(Pairing(set_name, known[name], rows, inputs).line(base, runs, guesses, slices))
        else:
            lines.append(_unpaired_line(set_name, name, base, runs))
    return lines


def _unpaired_line(set_name: str, metric: str, base: Scored, runs: dict[str, Scored]) -> Line:
    line = Line(metric, base.numbers(set_name)[metric], {})
    for name, run in runs.items():
        value = run.numbers(set_name)[metric]
        line.runs[name] = Difference(value, value - line.base, "no interval, as this metric has no score for each row")
    return line


@dataclass
class Pairing:
    """One metric, on the rows that all models have scored."""

    set_name: str
    metric: RowMetric
    rows: set[int]
    inputs: dict[int, int]  # by row
    num_slices: int = 0  # how many there are, if its rows are a slice

    def line(self, base: Scored, runs: dict[str, Scored], guesses: Sequence[Scored], slices: Slices) -> Line:
        line = Line(self.metric.name, self._value(base), {})
        guesses = [guess for guess in guesses if self.metric.name in guess.numbers(self.set_name)]
        for name, run in runs.items():
            found = line.runs[name] = self._judge(base, run, guesses)
            for of_slice, pairing in self.sliced(slices).items():
                found.slices[of_slice] = pairing._judge(base, run, guesses)
        return line

    def sliced(self, slices: Slices) -> dict[str, "Pairing"]:
        slices = {name: rows & self.rows for name, rows in slices.items() if rows & self.rows}
        return {name: replace(self, rows=rows, num_slices=len(slices)) for name, rows in slices.items()}

    def _judge(self, base: Scored, run: Scored, guesses: Sequence[Scored]) -> Difference:
        found = self._difference(base, run)
        if found.verdict == "better":
            stronger = [guess for guess in guesses if self._sign * (self._value(guess) - self._value(base)) > 0]
            if any(self._difference(guess, run).verdict != "better" for guess in stronger):
                found.verdict = "within chance"
        elif found.verdict == "worse" and any(guess is base for guess in guesses):
            answers_as_a_guess = any(self._difference(guess, run).verdict == TOO_FEW for guess in guesses)
            if answers_as_a_guess:
                found.verdict = "within chance"
        return found

    @property
    def _sign(self) -> int:
        return 1 if self.metric.higher_is_better else -1

    def _counts(self, model: Scored) -> list[Counts]:
        by_row = model.counts(self.set_name, self.metric.name)
        return [by_row[row] for row in sorted(self.rows)]

    def _value(self, model: Scored) -> float:
        return self.metric.over(self._counts(model))

    def _difference(self, base: Scored, run: Scored) -> Difference:
        found = self.difference_of(self._counts(base), self._counts(run))
        labels = [model.labels(self.set_name, self.rows) for model in (base, run)]
        if not self._is_of_answers(run) and all(labels) and labels[0] != labels[1]:
            return Difference(found.value, found.change, "not comparable, as the two score other tokens")
        return found

    def difference_of(self, before: Sequence[Counts], after: Sequence[Counts]) -> Difference:
        """From the counts of its rows, in order."""
        value = self.metric.over(after)
        change = value - self.metric.over(before)
        gains = np.array([self._gain(old, new) for old, new in zip(before, after, strict=True)])
        differs = ~(np.abs(gains) <= ROUNDING)  # a correlation has no value for a single row
        in_order = [self.inputs[row] for row in sorted(self.rows)]
        interval = paired_interval(self.metric, CountTable(before), CountTable(after), in_order, differs)
        if self.num_slices:
            groups = groups_of(in_order)
            interval = interval.among_slices(self.num_slices, change, len(set(groups)), len(set(groups[differs])))
        if not interval.has_enough_rows:
            verdict = TOO_FEW
        elif not interval.is_beyond_noise:
            verdict = "within noise"
        elif not self.metric.is_judged:
            verdict = "differs"
        else:
            verdict = "better" if self._sign * interval.low > 0 else "worse"
        gain_by_row = dict(zip(sorted(self.rows), np.where(np.abs(gains) > ROUNDING, gains, 0).tolist(), strict=True))
        return Difference(value, change, verdict, (interval.low, interval.high), gain_by_row)

    def _is_of_answers(self, model: Scored) -> bool:
        return any(self.metric.name in answer.counts for answer in model.evaluation.answers.get(self.set_name, []))

    def _gain(self, old: Counts, new: Counts) -> float:
        if np.array_equal(old, new):  # type: ignore[arg-type]
            return 0.0
        of_row = ratio if self.metric is PERPLEXITY else self.metric.of_sums  # by loss, or the hardest rows would lead
        return self._sign * (of_row(dense(new)) - of_row(dense(old)))
