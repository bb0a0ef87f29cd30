"""Brings the models of an evaluation onto the same test rows, and accounts for those that are left out."""

import logging
from dataclasses import dataclass

import numpy as np

from trainloop.config.groups import DataSettings
from trainloop.data.dataset import Part
from trainloop.data.seen import choose_test_rows, occurs_in
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass
class Account:
    """Of one test set."""

    rows: int  # in its files
    left_out: int
    reasons: list[str]
    training_rows_scored: int
    keeps_seen: bool

    def sentences(self) -> list[str]:
        sentences = []
        if self.left_out:
            sentences.append(f"{self.left_out} of {self.rows} rows are left out: {'; '.join(self.reasons)}.")
        if self.training_rows_scored:
            sentences.append(
                f"{self.training_rows_scored} of the scored rows are training rows, which say nothing about new ones."
            )
        return sentences

    def why_no_verdict(self) -> str | None:
        if self.training_rows_scored and not self.keeps_seen:
            return "these are training rows"
        if self.left_out > self.rows / 2:
            return "most rows are left out"
        return None


def agree_on_rows(parts: dict[str, Part], training_inputs: dict[str, np.ndarray], settings: DataSettings) -> Account:
    """`parts` holds one test set as each model encodes it. Each keeps the rows that all can score and none has seen."""
    first = next(iter(parts.values()))
    rows = len(set(first.column("row"))) + first.statistics.bad + sum(first.statistics.dropped.values())
    common = sorted(set.intersection(*(set(part.column("row").tolist()) for part in parts.values())))
    reasons = _why_unusable(parts)
    if not common:
        raise UsageError(f"No row of {first.name} can be scored by all models: {'; '.join(reasons)}.")

    seen: set[int] = set()
    for name, inputs in training_inputs.items():
        numbers, is_seen = parts[name].column("row"), occurs_in(inputs, parts[name])
        seen |= set(numbers[is_seen].tolist()) - set(numbers[~is_seen].tolist())  # all pieces of a long row
    for part in parts.values():
        part.positions = part.positions[np.isin(part.column("row"), common)]
        warning = choose_test_rows(part, np.isin(part.column("row"), list(seen)), settings)
        if warning and part is first:
            logger.warning("%s", warning)

    kept = len(set(first.column("row")))
    if kept < len(common):
        reasons.append(f"{len(common) - kept} also occur in training")
    return Account(rows, rows - kept, reasons, first.seen_scored, settings.keep_seen_test_rows)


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
