"""The arithmetic that training needs, for model FLOPs utilisation. Padding and recomputation do not count."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from trainloop.data.example import Tokens
from trainloop.models.device_setup import full_shape
from trainloop.models.loading import transformer_blocks

# Dense bf16, from the makers' data sheets. The first name that the device's contains applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362, "RTX 4090": 165}


@cache
def peak_flops(device: torch.device) -> float:
    """0 if unknown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for known, peak in PEAK_TFLOPS.items() if known in name), 0.0)


class FlopCounter:
    """A weight costs 2 in the forward pass, 2 for its input's gradient, and 2 more if it is trained."""

    def __init__(self, model: Any) -> None:
        config, blocks = model.config.get_text_config(), transformer_blocks(model)
        chosen_experts = getattr(config, "num_experts_per_tok", None)

        def cost(parameter: nn.Parameter) -> float:
            shape = full_shape(parameter)
            if len(shape) < 2:
                return 0
            share_used = chosen_experts / shape[0] if chosen_experts and len(shape) == 3 else 1
            return (6 if parameter.requires_grad else 4) * shape.numel() * share_used

        self.per_token = sum(cost(parameter) for block in blocks for parameter in block.parameters())
        head = model.get_output_embeddings()
        self.per_label = max(map(cost, head.parameters())) if head is not None else 0
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
        self.per_pair = 12 * len(blocks) * width

    def __call__(self, sequences: Sequence[Tokens], computed_tokens: int) -> float:
        share = computed_tokens / sum(map(len, sequences))  # below 1 where prefixes are shared
        pairs = share * sum(len(sequence) ** 2 / 2 for sequence in sequences)
        labels = sum(sequence.labels for sequence in sequences)
        return self.per_token * computed_tokens + self.per_pair * pairs + self.per_label * labels
