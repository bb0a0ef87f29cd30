"""`compare --judge`: each run's win rate against its baseline, and the trial of the judge itself."""

import logging
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainloop.evaluation.bootstrap import fewest_differing
from trainloop.evaluation.verdicts import Difference, Line, Pairing, Scored, Slices
from trainloop.grading.row_metrics import Answer, Case, RowMetric
from trainloop.tasks.judge.judges import LOSS, TIE, WIN, Judge, Judgement, Pair

logger = logging.getLogger(__name__)

WIN_RATE = RowMetric("win_rate", lambda answer: None)
ROWS_IN_THE_CONTROL = 100  # at most


class Answered(NamedTuple):
    case: Case
    said: str


@dataclass
class Trial:
    """How the judge has behaved on one test set."""

    pairs: list[Pair]  # those of the runs with their baseline that differ
    judgements: list[Judgement]
    control: list[Judgement]  # of a row's own answer against another row's
    control_uses_references: bool

    @property
    def why_no_verdict(self) -> str | None:
        for judgements in (self.judgements, self.control):
            if sum(each.score is None for each in judgements) > len(judgements) / 2:
                return "most of the judge's replies are missing or unreadable"
        if len(self.control) < fewest_differing():
            return "too few rows can test the judge"
        scores = {number: each.score for number, each in enumerate(self.control)}
        pairing = Pairing("", WIN_RATE, set(scores), inputs={number: number for number in scores})
        return None if _win_rate(pairing, scores).verdict == "better" else "the judge fails its control"

    @property
    def _counts(self) -> dict[str, list[bool]]:
        """For each share, whether each of its pairs counts."""
        judged = zip(self.pairs, self.judgements, strict=True)
        decided = [
            (len(a.strip()), len(b.strip()), each.score) for (_, a, b), each in judged if each.score in (WIN, LOSS)
        ]
        return {
            "contradictions": [not each.orders_agree for each in self.judgements if each.orders_agree is not None],
            "prefers_longer": [(a > b) == (score == WIN) for a, b, score in decided if a != b],
            "unread": [each.score is None for each in self.judgements],
            "control": [each.score == WIN for each in self.control],
        }

    def shares(self) -> dict[str, float]:
        return {f"judge_{name}": fmean(counts) for name, counts in self._counts.items() if counts}

    def describe(self) -> list[str]:
        own = "reference" if self.control_uses_references else "answer"
        others = sum(each.score == LOSS for each in self.control)
        sentences = {
            "control": f"In its control the judge prefers a row's own {own} in {{}}, and another row's in {others}.",
            "contradictions": "It contradicts itself when the answers change places in {}, which count as ties.",
            "prefers_longer": "It prefers the longer answer in {} that it decides.",
        }
        counts = self._counts
        notes = [
            sentence.format(f"{sum(counts[name])} of {len(counts[name])} pairs")
            for name, sentence in sentences.items()
            if counts[name]
        ]
        everything = [*self.judgements, *self.control]
        if failures := [each.failure for each in everything if each.failure]:
            notes.append(
                f"For {len(failures)} of all {len(everything)} pairs a request failed, the first with: {failures[0]}. "
                "The same command asks only those again."
            )
        if unreadable := sum(each.score is None and not each.failure for each in everything):
            notes.append(
                f"For {unreadable} of all {len(everything)} pairs a reply has no clear verdict. Use a stronger "
                "judge or, if the page shows that they are cut off, raise max_tokens in --judge-options."
            )
        return notes


@dataclass
class Judged:
    """One test set."""

    line: Line
    judgements: dict[str, dict[int, Judgement]]  # by run and row; equal answers have none
    trial: Trial


def judge_set(judge: Judge, set_name: str, base: Scored, runs: dict[str, Scored], slices: Slices) -> Judged | None:
    """None if its rows have no prompts."""
    before, *afters = (_answers_by_row(model, set_name) for model in (base, *runs.values()))
    rows = sorted(set(before).intersection(*afters))
    if not rows:
        return None
    pairs = {
        (run, row): (after[row].case, after[row].said, before[row].said)
        for run, after in zip(runs, afters, strict=True)
        for row in rows
        if after[row].said.strip() != before[row].said.strip()
    }
    inputs = base.inputs(set_name)
    distinct = list({inputs[row]: row for row in rows}.values())
    control, uses_references = control_of([[model[row] for row in distinct] for model in (before, *afters)])
    logger.info("The judge reads %d pairs of %s, and %d more as its control.", len(pairs), set_name, len(control))
    asked = list(pairs.values())
    judgements = judge.compare(asked + control)
    trial = Trial(asked, judgements[: len(asked)], judgements[len(asked) :], uses_references)

    judged = Judged(Line(WIN_RATE.name, TIE, {}), {run: {} for run in runs}, trial)
    for (run, row), judgement in zip(pairs, trial.judgements, strict=True):
        judged.judgements[run][row] = judgement
    pairing, why_no_verdict = Pairing(set_name, WIN_RATE, set(rows), inputs), trial.why_no_verdict
    for run, by_row in judged.judgements.items():
        scores = dict.fromkeys(rows, TIE) | {row: each.score for row, each in by_row.items()}
        found = judged.line.runs[run] = _win_rate(pairing, scores)
        found.slices = {name: _win_rate(of_slice, scores) for name, of_slice in pairing.sliced(slices).items()}
        if why_no_verdict:
            found.withhold_verdict(why_no_verdict)
    return judged


def _answers_by_row(model: Scored, set_name: str) -> dict[int, Answered]:
    return {answer.row: _as_judged(answer) for answer in model.evaluation.answers.get(set_name, [])}


def _as_judged(answer: Answer) -> Answered:
    if answer.case is None:  # from the `Grader` of a user's task
        return Answered(Case(answer.prompt, [answer.reference] if answer.reference else []), answer.generated)
    return Answered(answer.case, answer.said)


def control_of(answers_by_model: list[list[Answered]]) -> tuple[list[Pair], bool]:
    """Its pairs, and whether they are of references. Where rows have none, the models' own answers stand in."""
    of_references = _swapped(
        [Answered(case, case.references[0]) for case, _ in answers_by_model[-1] if case.references]
    )
    if len(of_references) >= fewest_differing():
        return of_references[:ROWS_IN_THE_CONTROL], True
    each = 2 * max(1, ROWS_IN_THE_CONTROL // 2 // len(answers_by_model))
    by_model = map(_swapped, answers_by_model)
    return [pair for pairs in by_model for pair in pairs[:each]], False


def _swapped(rows: list[Answered]) -> list[Pair]:
    """Two rows at a time swap their texts, so a judge that ignores the prompt is right exactly as often as wrong.

    It is shown no reference, which would give the answer away.
    """
    pairs: list[Pair] = []
    unpaired: list[Answered] = []  # all have one text
    for index in np.random.default_rng(0).permutation(len(rows)):
        case, text = rows[index]
        if not text.strip():
            continue
        case = replace(case, references=())
        if unpaired and unpaired[-1].said.strip() != text.strip():
            other_case, other = unpaired.pop()
            pairs += [(case, text, other), (other_case, other, text)]
        else:
            unpaired.append(Answered(case, text))
    return pairs


def _win_rate(pairing: Pairing, scores: dict[int, float | None]) -> Difference:
    """A row without a score counts as a tie, but the interval and the verdict hold whichever way it would have gone."""

    def counting_those_as(stand_in: float) -> Difference:
        by_row = [stand_in if (score := scores[row]) is None else score for row in sorted(pairing.rows)]
        return pairing.difference_of([(TIE, 1)] * len(by_row), [(score, 1) for score in by_row])

    found = counting_those_as(TIE)
    if any(scores[row] is None for row in pairing.rows):
        worst, best = counting_those_as(LOSS), counting_those_as(WIN)
        assert worst.interval and best.interval
        found.interval = (worst.interval[0], best.interval[1])
        if found.verdict in ("better", "worse") and not found.verdict == worst.verdict == best.verdict:
            found.verdict = "within noise"
    return found
