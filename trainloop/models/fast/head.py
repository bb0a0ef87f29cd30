"""The output head in chunks, on labelled positions only, so that the logits are never whole in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainloop.models.device_setup import full_shape
from trainloop.models.fast.kernels import own_class, swap_forward
from trainloop.models.fast.linear import add_product, compute_dtype, product
from trainloop.models.memory.fake import FakeTensor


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

    def at(self, temperature: float) -> "LogitTransform":
        """The same, with its result divided by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def pick_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")


@dataclass(frozen=True)
class HeadOptions:
    transform: LogitTransform
    logits_per_chunk: int
    sharded: bool  # each call of the head gathers its weights
    summed: bool  # a hint that only the sum will be differentiated, which saves a trained head a second pass
    onednn: bool
    fused_softmax: bool = False

    def rows_per_chunk(self, labels: int, vocabulary: int) -> int:
        """Even chunks: each reads the whole weight, however few rows it has."""
        most = max(64, self.logits_per_chunk // vocabulary)
        return max(1, math.ceil(labels / max(1, math.ceil(labels / most))))


# Gets the head, its own forward, hidden states and options.
HeadReplacement = Callable[[nn.Module, Callable[[Tensor], Tensor], Tensor, HeadOptions], tuple[Tensor, ...]]


def install_head(model: Any) -> None:
    """From now on, `head(hidden, replacement, options)` runs the replacement. `head(hidden)` still gives logits.

    That stays a call of the module, so that ZeRO-3 gathers its weight, and does so once for all chunks.
    """
    swap_forward(model.get_output_embeddings(), _head_forward)


def _head_forward(
    self: Any, hidden: Tensor, replacement: HeadReplacement | None = None, options: HeadOptions | None = None
) -> Any:
    own_forward = partial(self.replaces.forward, self)
    if replacement is None or options is None:
        return own_forward(hidden)
    return replacement(self, own_forward, hidden, options)


def head_logprobs(
    head: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor, options: HeadOptions, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, (labels,), and their sum. `forward` is the head's own."""
    if matrix := as_matrix(head):
        hidden = hidden.to(compute_dtype(hidden, matrix[0]))
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.dtype == torch.float16:
                return _LossScaledHead.apply(hidden, *matrix, targets, options)
            return _ChunkedHead.apply(hidden, *matrix, targets, options, torch.is_grad_enabled())

    def through_module(hidden: Tensor, targets: Tensor) -> Tensor:
        return pick_logprobs(options.transform(forward(hidden)), targets)

    if options.sharded:  # the ranks' chunk counts would differ
        logprobs = through_module(hidden, targets)
    else:
        rows = options.rows_per_chunk(len(hidden), full_shape(head.weight)[0])  # type: ignore[arg-type]
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        logprobs = torch.cat([checkpoint(through_module, *chunk, use_reentrant=False) for chunk in chunks])
    return logprobs, logprobs.sum()


def as_matrix(head: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if the head is exactly one matrix product. One with an adapter is not."""
    if own_class(head) is nn.Linear:
        return head.weight, head.bias
    if isinstance(head, ModulesToSaveWrapper):
        return as_matrix(head.original_module if head.disable_adapters else head.modules_to_save["default"])
    if isinstance(head, TrainableTokensWrapper) and type((rows := head.token_adapter).base_layer) is nn.Linear:
        return rows.get_merged_weights([] if rows.disable_adapters else ["default"]), rows.base_layer.bias
    return None


def _score_chunk(
    logits: Tensor, targets: Tensor, options: HeadOptions, with_gradient: bool, row_weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities, and each one's weighted derivative by its own row of raw logits. It overwrites those."""
    transform, dtype = options.transform, logits.dtype
    if options.fused_softmax and isinstance(logits, FakeTensor):  # Triton needs values, and may be missing
        return logits.new_empty(len(logits), dtype=torch.float32), logits if with_gradient else None
    if options.fused_softmax:
        from trainloop.models.fast.softmax_kernel import score_in_place

        logprobs = score_in_place(logits, targets, transform.scale, transform.cap, with_gradient, row_weights)
        return logprobs, logits if with_gradient else None

    logits = transform(logits)
    uncapped_share = 1 - (logits / transform.cap).square_() if with_gradient and transform.cap else None
    all_logprobs = torch.log_softmax(logits, dim=1, out=logits)
    logprobs = all_logprobs.gather(1, targets[:, None])
    if not with_gradient:
        return logprobs[:, 0], None
    # The negative of the gradient: this way it takes one pass over the logits, not two.
    gradient = all_logprobs.exp_().scatter_(1, targets[:, None], logprobs.expm1())
    if uncapped_share is not None:
        gradient *= uncapped_share
    if row_weights is not None:
        gradient *= row_weights[:, None]
    return logprobs[:, 0], gradient.to(dtype)


class HeadGradients:
    """Of a head's input, weight and bias, gathered chunk by chunk. Those that are not `wanted` stay None."""

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool], onednn: bool) -> None:
        self.hidden, self.weight, self.onednn = hidden, weight, onednn
        self.by_hidden = torch.empty_like(hidden) if wanted[0] else None
        self.by_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        self.by_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None

    def add(self, chunk: slice, by_logits: Tensor) -> None:
        if self.by_hidden is not None:
            self.by_hidden[chunk] = product(by_logits, self.weight, self.onednn)
        if self.by_weight is not None:
            add_product(self.by_weight, by_logits.T, self.hidden[chunk])
        if self.by_bias is not None:
            self.by_bias += by_logits.sum(0, dtype=torch.float32)

    def result(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.by_hidden, self.by_weight, self.by_bias


def _sweep(
    ctx: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    for_hidden: bool = False,
    for_head: bool = False,
    label_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """One pass over the chunks: the log-probabilities, and the gradients that are asked for."""
    options: HeadOptions = ctx.options
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    wanted = [for_hidden, *(for_head and trains for trains in ctx.needs_input_grad[1:3])]
    gradients = HeadGradients(hidden, weight, wanted, options.onednn)
    rows = options.rows_per_chunk(len(hidden), len(weight))
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        row_weights = None if label_weights is None else label_weights.expand(len(hidden))[chunk]
        logprobs[chunk], by_logits = _score_chunk(
            product(hidden[chunk], weight.T, options.onednn, bias),  # unnamed, so that a copy in fp32 frees it
            targets[chunk],
            options,
            for_hidden or for_head,
            row_weights,
        )
        if by_logits is not None:
            gradients.add(chunk, by_logits)
        del by_logits
    return logprobs, *gradients.result()


def _label_weights(ctx: Any, by_logprobs: Tensor | None, by_sum: Tensor | None) -> Any:
    """What each label's gradient counts for, or one number for all."""
    return -ctx.options.transform.scale * sum(upstream for upstream in (by_logprobs, by_sum) if upstream is not None)


class _ChunkedHead(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist. The backward pass then only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: HeadOptions,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.head_trains = options, any(ctx.needs_input_grad[1:3])
        for_head = differentiate and options.summed and ctx.head_trains
        logprobs, by_hidden, by_weight, by_bias = _sweep(
            ctx, hidden, weight, bias, targets, for_hidden=differentiate, for_head=for_head
        )
        ctx.save_for_backward(hidden, weight, bias, targets, by_hidden)
        ctx.summed_gradients = (by_weight, by_bias) if for_head else None
        return logprobs, logprobs.sum()

    @staticmethod
    def backward(ctx: Any, by_logprobs: Tensor | None, by_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, by_hidden = ctx.saved_tensors
        weights = _label_weights(ctx, by_logprobs, by_sum)
        head_gradients: list[Tensor | None] = [None, None]
        if by_logprobs is None and ctx.summed_gradients:
            head_gradients = [None if part is None else part.mul_(weights) for part in ctx.summed_gradients]
        elif ctx.head_trains:
            _, _, *head_gradients = _sweep(ctx, *inputs, for_head=True, label_weights=weights)
        ctx.summed_gradients = None
        return (by_hidden * weights.reshape(-1, 1)).to(by_hidden.dtype), *head_gradients, None, None, None


class _LossScaledHead(torch.autograd.Function):
    """For fp16, whose gradients stay in range only under the loss scale. So they wait for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, targets)
        logprobs, *_ = _sweep(ctx, hidden, weight, bias, targets)
        return logprobs, logprobs.sum()

    @staticmethod
    def backward(ctx: Any, by_logprobs: Tensor | None, by_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        weights = _label_weights(ctx, by_logprobs, by_sum)
        _, *gradients = _sweep(ctx, *ctx.saved_tensors, for_hidden=True, for_head=True, label_weights=weights)
        return *gradients, None, None
