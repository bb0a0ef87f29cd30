"""The terms that objectives with rewards share."""

import statistics
from collections.abc import Callable, Sequence

from torch import Tensor

Spread = Callable[[list[float]], float]


def advantages(rewards: Sequence[float | None], spread: Spread | None) -> list[float]:
    """Each reward less its group's mean, over the group's `spread` if there is one. No reward gives 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(known) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(known)  # exact, so equal rewards give exactly 0
    scale = spread(known) + 1e-4 if spread else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy || reference), for each token."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
