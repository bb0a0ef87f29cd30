"""The ranking of a sweep's trials, for people to read."""

from trainloop.sweep.sweep import Sweep


def table_of(sweep: Sweep) -> str:
    assert sweep.best.score
    rows = [
        ["Trial", "Status", "Updates", sweep.best.score.metric, "Difference from the best at the time (95% interval)"]
    ]
    order = ["completed", "stopped", "diverged"]
    for trial in sorted(sweep.trials, key=lambda each: (order.index(each.status), each.badness)):
        score, difference = trial.score, ""
        assert score
        if trial is not sweep.best and trial.status != "diverged" and trial.leader:
            difference = f"{(score.value or 0) - (trial.leader.value or 0):+.3g}"
            difference += f" ({trial.behind.low:+.3g} to {trial.behind.high:+.3g})" if trial.behind else ""
        rows.append(
            [
                trial.name,
                trial.status,
                str(score.steps),
                "-" if score.value is None else f"{score.value:.4g}",
                difference,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
