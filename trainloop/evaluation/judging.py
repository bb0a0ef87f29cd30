"""`compare --judge`: each run's win rate against its baseline, and the trial of the judge itself."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trainloop.evaluation.bootstrap import fewest_differing
from trainloop.evaluation.verdicts import Difference, Line, Pairing, Scored, Slices
from trainloop.grading.row_metrics import Answer, Case, RowMetric, Said
from trainloop.tasks.judge.judges import LOSS, TIE, WIN, Judge, Judgement, Pair

logger = logging.getLogger(__name__)

WIN_RATE = RowMetric("win_rate", lambda answer: None)
ROWS_IN_THE_CONTROL = 100  # at most
UNREAD = "too many of the judge's replies are missing or unreadable"


class Answered(NamedTuple):
    case: Case
    said: Said


@dataclass
class Control:
    """Does the judge prefer a row's own text to another row's?"""

    judgements: list[Judgement]
    uses_references: bool

    @cached_property
    def why_no_verdict(self) -> str | None:
        scores = dict(enumerate(each.score for each in self.judgements))
        if _are_mostly_unread(self.judgements):
            return UNREAD
        if len(scores) < fewest_differing():
            return "too few rows can test the judge"
        if _wins(scores):
            return None
        read = {number: score for number, score in scores.items() if score is not None}
        return UNREAD if _wins(read) else "the judge fails its control"

    def describe(self) -> list[str]:
        if not self.judgements:
            return []
        scores, own = [each.score for each in self.judgements], "reference" if self.uses_references else "answer"
        return [
            f"In its control the judge prefers a row's own {own} in {scores.count(WIN)} of {len(scores)} pairs, "
            f"and another row's in {scores.count(LOSS)}."
        ]


def _are_mostly_unread(judgements: Sequence[Judgement]) -> bool:
    return sum(each.score is None for each in judgements) > len(judgements) / 2


def _wins(scores: Mapping[int, float | None]) -> bool:
    pairing = Pairing("", WIN_RATE, set(scores), inputs={number: number for number in scores})
    return _win_rate(pairing, scores).verdict == "better"


@dataclass
class Trial:
    """How the judge has behaved on one run's answers. Those that equal the baseline's were not put to it."""

    pairs: dict[int, Pair]  # by row
    judgements: dict[int, Judgement]
    control: Control

    @property
    def why_no_verdict(self) -> str | None:
        return UNREAD if _are_mostly_unread(list(self.judgements.values())) else self.control.why_no_verdict

    def _contradictions(self) -> list[bool]:
        return [not each.orders_agree for each in self.judgements.values() if each.orders_agree is not None]

    def _longer_wins(self) -> list[bool]:
        wins = []
        for row, (_, first, second) in self.pairs.items():
            score, longer_by = self.judgements[row].score, len(_as_text(first)) - len(_as_text(second))
            if longer_by and score in (WIN, LOSS):
                wins.append((longer_by > 0) == (score == WIN))
        return wins

    def shares(self) -> dict[str, float]:
        by_pair = {
            "judge_control": [each.score == WIN for each in self.control.judgements],
            "judge_contradictions": self._contradictions(),
            "judge_prefers_longer": self._longer_wins(),
            "judge_unread": [each.score is None for each in self.judgements.values()],
        }
        return {name: fmean(counts) for name, counts in by_pair.items() if counts}

    def describe(self, run: str) -> list[str]:
        habits = []
        if flips := self._contradictions():
            habits.append(f"contradicts itself in {sum(flips)} of {len(flips)} pairs when the answers change places")
        if wins := self._longer_wins():
            habits.append(f"prefers the longer answer in {sum(wins)} of {len(wins)} that it decides")
        return [f"On {run}, the judge {', and '.join(habits)}."] if habits else []


@dataclass
class Judged:
    """One test set."""

    line: Line
    control: Control
    trials: dict[str, Trial]  # by run

    def describe(self) -> list[str]:
        notes = self.control.describe() + [note for run, trial in self.trials.items() for note in trial.describe(run)]
        everything = [each for trial in self.trials.values() for each in trial.judgements.values()]
        everything += self.control.judgements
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


def judge_set(judge: Judge, set_name: str, base: Scored, runs: dict[str, Scored], slices: Slices) -> Judged | None:
    """None if its rows have no prompts."""
    before, *afters = (_answers_by_row(model, set_name) for model in (base, *runs.values()))
    rows, inputs = sorted(set(before).intersection(*afters)), base.inputs(set_name)
    if not rows:
        return None
    logger.info("The judge reads the answers to %s.", set_name)
    distinct = list({inputs[row]: row for row in rows}.values())
    control = run_control(judge, [[model[row] for row in distinct] for model in (before, *afters)])

    judged, pairing = Judged(Line(WIN_RATE.name, TIE, {}), control, {}), Pairing(set_name, WIN_RATE, set(rows), inputs)
    for run, after in zip(runs, afters, strict=True):
        differing = [row for row in rows if _differ(after[row].said, before[row].said)]
        pairs = {row: (after[row].case, after[row].said, before[row].said) for row in differing}
        judgements = dict(zip(pairs, judge.compare(list(pairs.values())), strict=True))
        trial = judged.trials[run] = Trial(pairs, judgements, control)
        scores = dict.fromkeys(rows, TIE) | {row: each.score for row, each in judgements.items()}
        found = judged.line.runs[run] = _win_rate(pairing, scores)
        found.slices = {name: _win_rate(of_slice, scores) for name, of_slice in pairing.sliced(slices).items()}
        if reason := trial.why_no_verdict:
            found.withhold_verdict(reason)
    return judged


def _as_text(said: Said) -> str:
    return said.strip() if isinstance(said, str) else "\n".join(turn.describe() for turn in said)


def _differ(first: Said, second: Said) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return first.strip() != second.strip()
    return first != second


def _answers_by_row(model: Scored, set_name: str) -> dict[int, Answered]:
    return {answer.row: _as_judged(answer) for answer in model.evaluation.answers.get(set_name, [])}


def _as_judged(answer: Answer) -> Answered:
    if answer.case is None:  # from the `Grader` of a user's task
        return Answered(Case(answer.prompt, [answer.reference] if answer.reference else []), answer.generated)
    return Answered(answer.case, answer.said)


def run_control(judge: Judge, answers_by_model: list[list[Answered]]) -> Control:
    """Where rows have no references, the models' own answers stand in, each model's on a share of the rows."""
    pairs = _swapped([Answered(case, case.references[0]) for case, _ in answers_by_model[-1] if case.references])
    uses_references = len(pairs) >= fewest_differing()
    if not uses_references:
        models = len(answers_by_model)
        shares = [answers[start:ROWS_IN_THE_CONTROL:models] for start, answers in enumerate(answers_by_model)]
        pairs = [pair for share in shares for pair in _swapped(share)]
    return Control(judge.compare(pairs[:ROWS_IN_THE_CONTROL]), uses_references)


def _swapped(rows: list[Answered]) -> list[Pair]:
    """Two rows at a time swap their texts, so a judge that ignores the prompt is right exactly as often as wrong.

    It is shown no reference, which would give the answer away.
    """
    pairs: list[Pair] = []
    unpaired: list[Answered] = []  # all have one text
    for index in np.random.default_rng(0).permutation(len(rows)):
        case, text = rows[index]
        if not _as_text(text):
            continue
        case = replace(case, references=())
        if unpaired and _differ(unpaired[-1].said, text):
            other_case, other = unpaired.pop()
            pairs += [(case, text, other), (other_case, other, text)]
        else:
            unpaired.append(Answered(case, text))
    return pairs


def _win_rate(pairing: Pairing, scores: Mapping[int, float | None]) -> Difference:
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
