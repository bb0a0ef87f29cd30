"""Estimates a run's peak memory per device from shapes alone. docs/performance.md gives its error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from trainloop.config import Config
from trainloop.model.head import LOGITS_PER_CHUNK
from trainloop.model.loading import transformer_blocks
from trainloop.model.memory import TOKEN_BUDGETS, USABLE_MEMORY
from trainloop.model.placement import Placement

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
            experts = (
                getattr(skeleton.config.get_text_config(), "num_experts_per_tok", 1) if parameter.dim() == 3 else 1
            )
            return experts * sum(parameter.shape[-2:]) if parameter.dim() > 1 else 0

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


def estimate_memory(
    config: Config, shape: ModelShape, placement: Placement, row_tokens: np.ndarray
) -> dict[str, float]:
    """Bytes, by backend."""
    ranks, device, half = placement.ranks_per_device, placement.device.type, placement.precision != "no"
    assert config.global_batch_size is not None
    rows_per_rank = math.ceil(config.global_batch_size / ranks)
    budget = config.token_budget or TOKEN_BUDGETS[device]
    tokens = max(min(budget, min(rows_per_rank, config.batch_size_per_device) * row_tokens.mean()), row_tokens.max())
    layer = HEAP_OVERHEAD[device] * tokens * shape.activations_per_token * (2.4 if half else 4)

    weight = 2 if half else 4
    frozen = shape.frozen * (0.6 if config.load_in_4bit else weight if config.lora else 4)
    trained, zero_weights = shape.trained, shape.frozen * weight + shape.trained * weight
    # The embedding is gathered whole, with its gradient, even where the rest is sharded.
    gathered = shape.embedding * weight * (1 + shape.head_trains)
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
    head = 3 * 4 * LOGITS_PER_CHUNK[device] + 8 * shape.embedding * shape.head_trains

    def peak(state: float) -> float:
        fixed = RUNTIME_BYTES[device] + state + head
        all_kept, none_kept = layer * shape.layers, layer * (2 + 0.06 * shape.layers)
        room = math.inf if config.no_grad_ckpt else USABLE_MEMORY * placement.memory - fixed
        return float(fixed + min(all_kept, max(room, none_kept)))

    return {backend: peak(state) for backend, state in states.items()}
