"""DP-SGD on one process: each row's gradient is clipped, and their sum gets noise once."""

import math

import torch
from torch import nn

from trainloop.tasks.links.secure_random import SecureRandom


class PrivateGradient:
    """That of one update."""

    def __init__(self, parameters: list[nn.Parameter], clip: float) -> None:
        self.parameters = parameters
        self.clip = clip
        self.totals = [torch.zeros_like(parameter) for parameter in parameters]

    def take_row(self) -> None:
        """Move the gradient that one row's backward pass has left in the parameters into the sum."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients))
        for parameter, total in zip(self.parameters, self.totals, strict=True):
            # A gradient that is not finite is left out. Skipping the whole update would give the row away.
            if parameter.grad is not None and math.isfinite(norm):
                total.add_(parameter.grad, alpha=self.clip / max(norm, self.clip))
            parameter.grad = None

    def release(self, noise_multiplier: float, expected_rows: int, random: SecureRandom) -> None:
        """Leave the noisy mean in the parameters, for the optimiser."""
        for parameter, total in zip(self.parameters, self.totals, strict=True):
            noise = torch.as_tensor(random.standard_normal(total.shape)).to(total)
            parameter.grad = total.add_(noise, alpha=noise_multiplier * self.clip).div_(expected_rows)
