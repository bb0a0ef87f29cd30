"""Notices a training loss that has diverged, and a test loss that has turned up again."""

import math
from statistics import fmean

from trainloop.monitor.metrics import Event

RISE = 1.02  # smaller ones come and go
TRAINING_RISE = 1.1  # its rows differ from one update to the next
FAR_ABOVE, LEAST_RISE = 1.25, 0.25  # a diverged loss is above its start by this factor, and this much besides
ROWS_AT_THE_START = 4  # fewer say too little about it


def describe_divergence(steps: list[Event], rows_per_update: int) -> str | None:
    losses = [event["train_loss_batch"] for event in steps if "train_loss_batch" in event and "reward" not in event]
    losses = [loss if isinstance(loss, int | float) and not math.isnan(loss) else math.inf for loss in losses]
    if len(losses) < 2:
        return None
    start = fmean(losses[: math.ceil(ROWS_AT_THE_START / rows_per_update)])
    last = sorted(losses[1:][-max(3, len(losses) // 10) :])
    end = last[len(last) // 3]  # not a spike, or a batch of hard rows
    if not end > FAR_ABOVE * abs(start) + LEAST_RISE:
        return None
    return (
        f"The training loss began at {start:.4g} and ends far above that, at {end:.4g}. The run has diverged, "
        "and the model is likely worse than before. Lower --lr."
    )


def describe_overfitting(steps: list[Event], evaluations: list[Event], exported_step: int | None) -> str | None:
    test_losses = _finite(evaluations, "eval_loss")
    if len(test_losses) < 2:
        return None
    best, last = min(test_losses, key=test_losses.__getitem__), max(test_losses)
    if not test_losses[last] > RISE * test_losses[best] > 0:
        return None
    lowest, latest = test_losses[best], test_losses[last]
    rise = f"The test loss was lowest at update {best}, and has risen from {lowest:.4g} to {latest:.4g}"

    training_losses = _finite(steps, "train_loss_batch")
    window = max(1, (last - best) // 3)
    then = [loss for step, loss in training_losses.items() if abs(step - best) <= window]
    now = [loss for step, loss in training_losses.items() if last - window < step <= last]
    if then and now and fmean(now) > TRAINING_RISE * fmean(then):
        return f"{rise}. The training loss has risen too, so --lr may be too high."
    if exported_step == best:
        return f"{rise}. That is overfitting, but the export is from before it."
    return f"{rise}. That is overfitting: train less, add rows, or use --export-best."


def _finite(events: list[Event], name: str) -> dict[int, float]:
    values = {event["step"]: event.get(name) for event in events}
    return {step: value for step, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}
