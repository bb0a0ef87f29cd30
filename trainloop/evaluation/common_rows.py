"""Brings the models of an evaluation onto the same test rows, and accounts for those that are left out."""

import logging
from dataclasses import dataclass

import numpy as np

from trainloop.config.groups import DataSettings
from trainloop.data.dataset import Examples, Part
from trainloop.data.seen import choose_test_rows, note_seen_turns, occurs_in
from trainloop.errors import UsageError
from trainloop.export.history import History

logger = logging.getLogger(__name__)


@dataclass
class Account:
    """Of one test set."""

    rows: int  # in its files
    left_out: int
    reasons: list[str]
    training_rows_scored: int
    keeps_seen: bool
    gaps: list[str]  # a sentence for each model with a stage whose rows are unknown

    def sentences(self) -> list[str]:
        sentences = []
        if self.left_out:
            sentences.append(f"{self.left_out} of {self.rows} rows are left out: {'; '.join(self.reasons)}.")
        if self.training_rows_scored:
            sentences.append(
                f"{self.training_rows_scored} of the scored rows are training rows, which say nothing about new ones."
            )
        return sentences + self.gaps

    def why_no_verdict(self) -> str | None:
        if self.training_rows_scored and not self.keeps_seen:
            return "these are training rows"
        if self.left_out > self.rows / 2:
            return "most rows are left out"
        return None


def choose_rows(
    tests: dict[str, dict[str, Examples]], histories: dict[str, History], settings: DataSettings
) -> dict[str, Account]:
    """`tests` holds each model's test sets, which this narrows down."""
    inputs = np.concatenate([history.inputs for history in histories.values()])
    gaps = [gap for name, each in histories.items() for gap in each.describe_unknown_rows(name, settings.group_by)]
    for gap in gaps:
        logger.warning("%s", gap)
    accounts = {}
    for set_name in next(iter(tests.values())):
        parts = {name: sets[set_name].parts[0] for name, sets in tests.items()}
        accounts[set_name] = _agree_on_rows(parts, inputs, gaps, settings)
        for name, part in parts.items():
            tests[name][set_name] = Examples([part])
    return accounts


def _agree_on_rows(parts: dict[str, Part], inputs: np.ndarray, gaps: list[str], settings: DataSettings) -> Account:
    """`parts` holds one test set as each model encodes it. Each keeps the rows that all can score and none has seen."""
    first = next(iter(parts.values()))
    rows = first.count_rows() + first.statistics.bad + sum(first.statistics.dropped.values())
    common = sorted(set.intersection(*(set(part.column("row").tolist()) for part in parts.values())))
    reasons = _why_unusable(parts)
    if not common:
        raise UsageError(f"No row of {first.name} can be scored by all models: {'; '.join(reasons)}.")

    seen: set[int] = set()
    for part in parts.values():
        numbers, is_seen = part.column("row"), occurs_in(inputs, part)
        seen |= set(numbers[is_seen].tolist()) - set(numbers[~is_seen].tolist())  # all pieces of a long row
    for part in parts.values():
        part.positions = part.positions[np.isin(part.column("row"), common)]
        warning = choose_test_rows(part, np.isin(part.column("row"), list(seen)), settings)
        if warning and part is first:
            logger.warning("%s", warning)
        note_seen_turns(part, inputs, settings)

    kept = first.count_rows()
    if kept < len(common):
        reasons.append(f"{len(common) - kept} also occur in training")
    return Account(rows, rows - kept, reasons, first.seen_scored, settings.keep_seen_test_rows, gaps)


def _why_unusable(parts: dict[str, Part]) -> list[str]:
    models_by_reason: dict[str, list[str]] = {}
    for name, part in parts.items():
        reasons = [f"{count} because {reason}" for reason, count in part.statistics.dropped.items()]
        if part.statistics.bad:
            *_, fault = part.statistics.bad_rows[0]
            cause = fault.partition(". ")[0].rstrip(".")
            reasons.append(f"{part.statistics.bad} are bad rows, the first because {cause}")
        for reason in reasons:
            models_by_reason.setdefault(reason, []).append(name)
    return [
        reason if len(models) == len(parts) else f"for {' and '.join(models)}, {reason}"
        for reason, models in models_by_reason.items()
    ]
