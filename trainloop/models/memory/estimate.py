"""Estimates a run's peak memory per device from shapes alone. docs/performance.md gives its error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from trainloop.config.config import Config
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.head import LOGITS_PER_CHUNK
from trainloop.models.loading import transformer_blocks
from trainloop.models.memory.budget import TOKEN_BUDGETS, USABLE_MEMORY

RUNTIME_BYTES = {"cpu": 0.65e9, "cuda": 1e9}  # the libraries, or the CUDA context
HEAP_OVERHEAD = {"cpu": 2.2, "cuda": 1.15}  # on activations, for temporaries and fragmentation


@dataclass
class ModelShape:
    frozen: int
    trained: int
    embedding: int  # parameters in the largest matrix
    head_trains: bool
    layers: int
    activations_per_token: int  # numbers that one layer keeps: about the inputs and outputs of its matrices

    @classmethod
    def of(cls, skeleton: Any, adapter_parameters: int | None) -> "ModelShape":
        def kept(parameter: nn.Parameter) -> int:
            if parameter.dim() < 2:
                return 0
            inputs_and_outputs = sum(parameter.shape[-2:])
            if parameter.dim() == 3:  # fused experts
                return getattr(skeleton.config.get_text_config(), "num_experts_per_tok", 1) * inputs_and_outputs
            return inputs_and_outputs

        blocks, total = transformer_blocks(skeleton), sum(parameter.numel() for parameter in skeleton.parameters())
        trained = adapter_parameters or sum(p.numel() for p in skeleton.parameters() if p.requires_grad)
        head = skeleton.get_output_embeddings()
        return cls(
            frozen=total if adapter_parameters else total - trained,
            trained=trained,
            embedding=skeleton.get_input_embeddings().weight.numel(),
            head_trains=not adapter_parameters and head is not None and head.weight.requires_grad,
            layers=len(blocks),
            activations_per_token=sum(kept(p) for block in blocks for p in block.parameters()) // max(len(blocks), 1),
        )


def estimate_memory(config: Config, shape: ModelShape, setup: DeviceSetup, row_tokens: np.ndarray) -> dict[str, float]:
    """Bytes, by engine."""
    ranks = setup.ranks_per_device
    device = setup.device.type
    half = setup.precision != "no"
    rows_per_rank = math.ceil(config.batch.global_batch_size / ranks)
    budget = config.batch.token_budget or TOKEN_BUDGETS[device]
    rows_at_once = min(rows_per_rank, config.batch.batch_size_per_device)
    tokens = max(min(budget, rows_at_once * row_tokens.mean()), row_tokens.max())
    layer = HEAP_OVERHEAD[device] * tokens * shape.activations_per_token * (2.4 if half else 4)

    weight = 2 if half else 4
    if config.model.load_in_4bit:
        frozen = 0.6 * shape.frozen
    elif config.model.lora:
        frozen = weight * shape.frozen
    else:
        frozen = 4 * shape.frozen
    trained = shape.trained
    zero_weights = weight * (shape.frozen + trained)
    # The embedding is gathered whole, with its gradient, even where the rest is sharded.
    gathered = shape.embedding * weight * (2 if shape.head_trains else 1)
    states = {
        "single" if ranks == 1 else "ddp": frozen + 16 * trained,
        # DeepSpeed keeps fp32 master weights besides the model's, and flat copies of its share of the gradient.
        "zero1": zero_weights + weight * trained + 16 * trained / ranks,
        "zero2": zero_weights + (16 + weight) * trained / ranks,
        "zero3": (zero_weights + (12 + weight) * trained) / ranks + gathered,
        "fsdp": (frozen + 16 * trained) / ranks + gathered,
    }
    if device == "cuda":
        states |= {"zero2_offload": zero_weights, "zero3_offload": 2 * gathered}
    head = 3 * 4 * LOGITS_PER_CHUNK[device]
    if shape.head_trains:
        head += 8 * shape.embedding

    def peak(state: float) -> float:
        fixed = RUNTIME_BYTES[device] + state + head
        all_kept, none_kept = layer * shape.layers, layer * (2 + 0.06 * shape.layers)
        room = math.inf if config.hardware.no_grad_ckpt else USABLE_MEMORY * setup.memory - fixed
        return float(fixed + min(all_kept, max(room, none_kept)))

    return {engine: peak(state) for engine, state in states.items()}
