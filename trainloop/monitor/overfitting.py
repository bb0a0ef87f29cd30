"""Notices a test loss that has turned up again."""

import math
from statistics import fmean

from trainloop.monitor.metrics import Event

RISE = 1.02  # smaller ones come and go
TRAINING_RISE = 1.1  # its rows differ from one update to the next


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
