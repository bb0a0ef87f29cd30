"""Which checkpoints to keep."""

from collections.abc import Collection

TIMED_SAVES_KEPT = 2


def steps_to_keep(
    steps: Collection[int], timed: Collection[int], scores: dict[int, float], limit: int | None
) -> set[int]:
    """`scores` has the best lowest. `timed` are the saves that only the clock asked for."""
    newest_first = sorted(steps, reverse=True)
    if limit is None:  # all, but a week of half-hourly saves would fill any disk
        return set(steps) - set(timed) | set(newest_first[:TIMED_SAVES_KEPT])
    best_first = sorted((step for step in sorted(steps) if step in scores), key=scores.__getitem__)
    unscored = [step for step in newest_first if step not in scores]
    return {*(best_first + unscored)[:limit], *newest_first[:1]}
