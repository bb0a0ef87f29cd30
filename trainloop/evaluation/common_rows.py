"""Brings the models of an evaluation onto the same test rows, and says which are left out."""

import logging
from dataclasses import dataclass

import numpy as np

from trainloop.config.groups import DataSettings
from trainloop.data.dataset import Examples, Part
from trainloop.data.seen import choose_test_rows, note_seen_turns, occurs_in
from trainloop.errors import UsageError
from trainloop.exports.history import History

logger = logging.getLogger(__name__)


@dataclass
class Caveats:
    """What a reader must know about the rows of one test set."""

    notes: list[str]
    why_no_verdict: str | None


def choose_rows(
    tests: dict[str, dict[str, Examples]], histories: dict[str, History], settings: DataSettings
) -> dict[str, Caveats]:
    """`tests` holds each model's test sets, which this narrows down."""
    inputs = np.concatenate([history.inputs for history in histories.values()])
    gaps = [gap for name, each in histories.items() for gap in each.describe_unknown_rows(name, settings.group_by)]
    for gap in gaps:
        logger.warning("%s", gap)
    caveats = {}
    for set_name in next(iter(tests.values())):
        parts = {name: sets[set_name].parts[0] for name, sets in tests.items()}
        caveats[set_name] = _agree_on_rows(parts, inputs, gaps, settings)
        for name, part in parts.items():
            tests[name][set_name] = Examples([part])
    return caveats


def _agree_on_rows(parts: dict[str, Part], inputs: np.ndarray, gaps: list[str], settings: DataSettings) -> Caveats:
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
    notes, why_no_verdict = [], None
    if kept < rows:
        notes.append(f"{rows - kept} of {rows} rows are left out: {'; '.join(reasons)}.")
    if first.seen_scored:
        notes.append(f"{first.seen_scored} of the scored rows are training rows, which say nothing about new ones.")
    if first.seen_scored and not settings.keep_seen_test_rows:
        why_no_verdict = "these are training rows"
    elif kept < rows / 2:
        why_no_verdict = "most rows are left out"
    return Caveats(notes + gaps, why_no_verdict)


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
