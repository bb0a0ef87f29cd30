"""The output head in chunks, on labelled positions only, so that the logits are never whole in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainloop.models.device_setup import full_shape
from trainloop.models.fast.linear import compute_dtype
from trainloop.models.fast.matmul import product, transposed_product

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output. The start-up check catches a model that does something else."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        def value(*names: str) -> float | None:
            return next(filter(None, (getattr(config.get_text_config(), name, None) for name in names)), None)

        scale = (value("logit_scale", "lm_head_multiplier") or 1.0) / (value("logits_scaling") or 1.0)
        return cls(scale, value("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def pick_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def head_logprobs(
    head: nn.Module,
    forward: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    *,
    sharded: bool,
    summed: bool,
    onednn: bool,
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, (labels,), and their sum. `forward` is the head's own.

    `summed` is a hint that only the sum will be differentiated, which saves a trained head a second pass.
    """
    if matrix := _as_matrix(head):
        hidden = hidden.to(compute_dtype(hidden, matrix[0]))
        with torch.autocast(hidden.device.type, enabled=False):
            return _ChunkedHead.apply(hidden, *matrix, targets, transform, torch.is_grad_enabled(), summed, onednn)

    def through_module(hidden: Tensor, targets: Tensor) -> Tensor:
        return pick_logprobs(transform(forward(hidden)), targets)

    if sharded:  # each call gathers weights, and the ranks' chunk counts would differ
        logprobs = through_module(hidden, targets)
    else:
        rows = _rows_per_chunk(hidden, full_shape(head.weight)[0])  # type: ignore[arg-type]
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        logprobs = torch.cat([checkpoint(through_module, *chunk, use_reentrant=False) for chunk in chunks])
    return logprobs, logprobs.sum()


def _as_matrix(head: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if the head is exactly one matrix product. One with an adapter is not."""
    if type(head) is nn.Linear:
        return head.weight, head.bias
    if isinstance(head, ModulesToSaveWrapper):
        return _as_matrix(head.original_module if head.disable_adapters else head.modules_to_save["default"])
    if isinstance(head, TrainableTokensWrapper) and type((rows := head.token_adapter).base_layer) is nn.Linear:
        return rows.get_merged_weights([] if rows.disable_adapters else ["default"]), rows.base_layer.bias
    return None


def _rows_per_chunk(hidden: Tensor, vocabulary: int) -> int:
    """Even chunks: each reads the whole weight, however few rows it has."""
    most = max(64, LOGITS_PER_CHUNK.get(hidden.device.type, 2**26) // vocabulary)
    return max(1, math.ceil(len(hidden) / max(1, math.ceil(len(hidden) / most))))


def _score_chunk(
    logits: Tensor, targets: Tensor, transform: LogitTransform, with_slope: bool
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities, and each one's derivative by its own row of raw logits, which it overwrites."""
    dtype, logits = logits.dtype, transform(logits)
    uncapped_share = 1 - (logits / transform.cap).square_() if with_slope and transform.cap else None
    all_logprobs = torch.log_softmax(logits, dim=1, out=logits)
    logprobs = all_logprobs.gather(1, targets[:, None])
    if not with_slope:
        return logprobs[:, 0], None
    # The negative of the slope: this way it takes one pass over the logits, not two.
    slope = all_logprobs.exp_().scatter_(1, targets[:, None], logprobs.expm1())
    if uncapped_share is not None:
        slope *= uncapped_share
    return logprobs[:, 0], slope.to(dtype)


class _ChunkedHead(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist. The backward pass then only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        differentiate: bool,
        summed: bool,
        onednn: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.onednn = onednn
        ctx.set_materialize_grads(False)
        ctx.transform, ctx.head_trains = transform, any(ctx.needs_input_grad[1:3])
        head_weights = hidden.new_ones(()) if differentiate and summed and ctx.head_trains else None
        logprobs, by_hidden, by_weight, by_bias = _ChunkedHead._sweep(
            ctx, hidden, weight, bias, targets, for_hidden=differentiate, head_weights=head_weights
        )
        ctx.save_for_backward(hidden, weight, bias, targets, by_hidden)
        ctx.summed_gradients = None if head_weights is None else (by_weight, by_bias)
        return logprobs, logprobs.sum()

    @staticmethod
    def backward(ctx: Any, by_logprobs: Tensor | None, by_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, by_hidden = ctx.saved_tensors
        factor = -ctx.transform.scale * sum(upstream for upstream in (by_logprobs, by_sum) if upstream is not None)
        head_gradients: list[Tensor | None] = [None, None]
        if by_logprobs is None and ctx.summed_gradients:
            head_gradients = [None if part is None else part.mul_(factor) for part in ctx.summed_gradients]
        elif ctx.head_trains:
            _, _, *head_gradients = _ChunkedHead._sweep(ctx, hidden, weight, bias, targets, False, factor)
        ctx.summed_gradients = None
        return (by_hidden * factor.reshape(-1, 1)).to(hidden.dtype), *head_gradients, None, None, None, None, None

    @staticmethod
    def _sweep(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        for_hidden: bool,
        head_weights: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """One pass over the chunks. With `head_weights`, one per label or one for all, also the head's gradients."""
        for_head = head_weights is not None
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        by_hidden = torch.empty_like(hidden) if for_hidden else None
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if for_head and ctx.needs_input_grad[1] else None
        by_bias = logprobs.new_zeros(len(weight)) if for_head and ctx.needs_input_grad[2] else None
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        rows = _rows_per_chunk(hidden, len(weight))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = product(hidden[chunk], weight.T, ctx.onednn, bias)
            logprobs[chunk], slope = _score_chunk(logits, targets[chunk], ctx.transform, for_hidden or for_head)
            if slope is None:
                continue
            if by_hidden is not None:
                by_hidden[chunk] = product(slope, weight, ctx.onednn)
            if head_weights is not None:
                weights = head_weights.expand(len(hidden))[chunk].to(hidden.dtype)
                if by_weight is not None:
                    by_weight += transposed_product(slope, hidden[chunk] * weights[:, None], ctx.onednn)
                if by_bias is not None:
                    by_bias += weights @ slope
        return logprobs, by_hidden, by_weight, by_bias
