"""The head's softmax as one Triton kernel. It reads each logit twice and writes it once, without a copy in fp32.

Triton comes with torch's CUDA builds only, so import this module where it is used.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192  # logits at a time


def score_in_place(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, with_gradient: bool, row_weights: Tensor | None
) -> Tensor:
    """Each target's log-probability. `with_gradient` replaces each row of logits by its weighted negative gradient."""
    rows, vocabulary = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    block = min(BLOCK, triton.next_power_of_2(vocabulary))
    _score_row[(rows,)](
        logits,
        targets.contiguous(),
        None if row_weights is None else row_weights.contiguous(),
        logprobs,
        vocabulary,
        SCALE=scale,
        CAP=cap,
        WITH_GRADIENT=with_gradient,
        BLOCK=block,
        num_warps=max(1, block // 512),
    )
    return logprobs


@triton.jit
def _transformed(raw: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * SCALE
    if CAP is not None:
        logits = CAP * (2 * tl.sigmoid(2 * logits / CAP) - 1)  # tanh
    return logits


@triton.jit
def _score_row(
    all_logits: tl.tensor,
    targets: tl.tensor,
    row_weights: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = all_logits + index.to(tl.int64) * VOCABULARY
    target = tl.load(targets + index)
    of_target = _transformed(tl.load(row + target), SCALE, CAP)

    largest = -1e30  # not infinite, or a block of banned tokens would give inf - inf
    total = 0.0  # of exp(logit - largest)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        logits = _transformed(tl.load(row + columns, mask=inside, other=0), SCALE, CAP)
        logits = tl.where(inside, logits, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest))
        largest = new_largest
    tl.store(logprobs + index, of_target - largest - tl.log(total))

    if WITH_GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < VOCABULARY
            logits = _transformed(tl.load(row + columns, mask=inside, other=0), SCALE, CAP)
            gradient = tl.exp(logits - largest) / total - tl.where(columns == target, 1.0, 0.0)
            if CAP is not None:
                gradient *= 1 - (logits / CAP) * (logits / CAP)
            if row_weights is not None:
                gradient *= tl.load(row_weights + index)
            tl.store(row + columns, gradient, mask=inside)
