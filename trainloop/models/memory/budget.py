"""Decides from the hardware how many tokens a micro-batch holds, and whether activations are recomputed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.models.device_setup import DeviceSetup, full_shape
from trainloop.models.loading import transformer_blocks

# Beyond these, larger matrix products are hardly faster.
TOKEN_BUDGETS = {"cpu": 512, "cuda": 16384}
SMALLEST_AUTOMATIC_BUDGET = 512
USABLE_MEMORY = 0.85  # the rest is for temporaries and fragmentation
FIXED_BYTES = 1e9  # the libraries or the CUDA context, and one chunk of logits


@dataclass
class Budget:
    """How an update is cut up. It never changes the result."""

    tokens: int  # in a micro-batch
    tokens_with_prefix: int  # in one whose rows share a long prefix, which every further micro-batch would repeat
    tokens_kept: int = 2**31  # for how many tokens the activations of all layers fit in memory

    def share_to_recompute(self, tokens: int) -> float:
        return max(0.0, 1 - self.tokens_kept / max(tokens, 1))


def activation_bytes_per_token(model: Any) -> float:
    """What one layer keeps for the backward pass, on average, measured on a short row."""
    length = min(64, getattr(model.config.get_text_config(), "max_position_embeddings", None) or 64)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    blocks = transformer_blocks(model)
    was_training = model.training

    def kept_bytes(tokens: int) -> int:
        kept: dict[int, Tensor] = {}
        inside_block = False

        def enter(*_: Any) -> None:
            nonlocal inside_block
            inside_block = True

        def leave(*_: Any) -> None:
            nonlocal inside_block
            inside_block = False

        def note(tensor: Tensor) -> Tensor:
            address = tensor.untyped_storage().data_ptr()
            if inside_block and address not in weights:
                kept[address] = tensor
            return tensor.detach()

        hooks = [block.register_forward_pre_hook(enter) for block in blocks]
        hooks += [block.register_forward_hook(leave) for block in blocks]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(input_ids=torch.zeros(1, tokens, dtype=torch.long, device=model.device), use_cache=False)
        for hook in hooks:
            hook.remove()
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    model.train()
    # The difference of two lengths leaves out what does not grow with the tokens, such as merged weights.
    per_token = (kept_bytes(length) - kept_bytes(length // 2)) / (length - length // 2)
    model.train(was_training)
    return per_token / max(len(blocks), 1)


def state_bytes(model: nn.Module, setup: DeviceSetup) -> float:
    """Weights, gradients and AdamW's two moments on one rank."""
    total = 0.0
    for parameter in model.parameters():
        if parameter.requires_grad:
            per_element = (4 + 4) / setup.weight_shards + 8 / setup.optimizer_shards
        else:
            per_element = parameter.element_size() / setup.weight_shards
        total += full_shape(parameter).numel() * per_element
    return total


def choose_budget(
    model: nn.Module, layers: int, layer_bytes_per_token: float, setup: DeviceSetup, tokens: int | None
) -> Budget:
    """`layer_bytes_per_token` is as measured in fp32. `tokens` is the user's budget, if there is one."""
    # Norms and the softmax stay in fp32 under mixed precision, so it saves less than half.
    layer_bytes = max(layer_bytes_per_token, 1) * (1 if setup.precision == "no" else 0.7)
    room = USABLE_MEMORY * setup.memory - FIXED_BYTES - state_bytes(model, setup)
    # Two more layers' worth: the one being recomputed, and its gradients.
    fitting = max(0, int(room / (layer_bytes * (layers + 2))))
    if tokens is not None:
        return Budget(tokens, tokens, fitting)
    tokens = TOKEN_BUDGETS.get(setup.device.type, 2048)
    while tokens > max(fitting, SMALLEST_AUTOMATIC_BUDGET):
        tokens //= 2
    return Budget(tokens, max(tokens, min(4 * tokens, fitting)), fitting)
