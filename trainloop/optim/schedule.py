"""The learning rate of each update."""

import math

from trainloop.errors import UsageError


def learning_rate(
    step: int,
    total_steps: int,
    lr: float,
    *,
    warmup_steps: int = 10,
    lr_scheduler: str = "linear",
    min_lr: float = 0.0,
    decay_ratio: float = 0.2,
) -> float:
    """The rate of update `step`, counted from 1. It would be `min_lr` at step 0 and one step after the last."""
    if lr_scheduler not in ("linear", "cosine", "constant", "wsd"):
        raise UsageError(f"lr_scheduler is {lr_scheduler!r}. Use linear, cosine, constant or wsd.")
    warmup_steps = max(warmup_steps, 1)
    if step <= warmup_steps:
        share = step / warmup_steps
    elif lr_scheduler == "constant":
        share = 1.0
    elif lr_scheduler == "wsd":
        decay_steps = min(round(decay_ratio * total_steps), total_steps - warmup_steps)
        share = min(1.0, (total_steps + 1 - step) / (decay_steps + 1))
    else:
        progress = (step - warmup_steps) / (total_steps + 1 - warmup_steps)
        share = 1 - progress if lr_scheduler == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return min_lr + (lr - min_lr) * share
