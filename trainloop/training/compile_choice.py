"""Settles --compile auto."""

import math

import torch

from trainloop.checkpoint.format import Manifest
from trainloop.config.config import Config

# Compiling takes up to a minute. It is expected to save 50 ms or more on each micro-batch, or on each so many tokens.
PASSES_THAT_REPAY_IT = 1000
TOKENS_PER_PASS = 4096
DECODE_STEPS_PER_PASS = 8  # each saves less, and most answers end before their limit


def should_compile(
    config: Config,
    device: torch.device,
    num_replicas: int,
    total_steps: int,
    row_tokens: float,
    manifest: Manifest | None,
    sampled_tokens: int = 0,
) -> bool:
    """`row_tokens` is the mean length of a row, and `manifest` that of the checkpoint that is resumed."""
    if config.hardware.compile != "auto":
        return bool(config.hardware.compile)
    if manifest:  # compiled kernels round in their own way
        return manifest["settings"].get("compile", False)
    if device.type != "cuda":
        return False
    rows_per_rank = config.batch.global_batch_size / num_replicas
    micro_batches = math.ceil(rows_per_rank / config.batch.batch_size_per_device)
    passes_per_update = max(micro_batches, rows_per_rank * row_tokens / TOKENS_PER_PASS)
    passes_per_update += sampled_tokens / DECODE_STEPS_PER_PASS
    return total_steps * passes_per_update >= PASSES_THAT_REPAY_IT
