"""Decides from the hardware how many tokens a micro-batch holds, and whether activations are recomputed."""

import ctypes
import gc
import platform
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.model.loading import transformer_blocks
from trainloop.model.placement import Placement, full_shape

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
        inside = [False]

        def note(tensor: Tensor) -> Tensor:
            if inside[0] and tensor.untyped_storage().data_ptr() not in weights:
                kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor.detach()

        hooks = [block.register_forward_pre_hook(lambda *_: inside.__setitem__(0, True)) for block in blocks]
        hooks += [block.register_forward_hook(lambda *_: inside.__setitem__(0, False)) for block in blocks]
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


def state_bytes(model: nn.Module, placement: Placement) -> float:
    """Weights, gradients and AdamW's two moments on one rank."""
    total = 0.0
    for parameter in model.parameters():
        weight_bytes = 4 if parameter.requires_grad else parameter.element_size()
        gradient_bytes, moment_bytes = (4, 8) if parameter.requires_grad else (0, 0)
        per_element = (
            weight_bytes + gradient_bytes
        ) / placement.weight_shards + moment_bytes / placement.optimizer_shards
        total += full_shape(parameter).numel() * per_element
    return total


def choose_budget(
    task: nn.Module, layers: int, layer_bytes_per_token: float, placement: Placement, tokens: int | None
) -> Budget:
    """`layer_bytes_per_token` is as measured in fp32. `tokens` is the user's budget, if there is one."""
    # Norms and the softmax stay in fp32 under mixed precision, so it saves less than half.
    layer_bytes = max(layer_bytes_per_token, 1) * (1 if placement.precision == "no" else 0.7)
    room = USABLE_MEMORY * placement.memory - FIXED_BYTES - state_bytes(task, placement)
    # Two more layers' worth: the one being recomputed, and its gradients.
    fitting = max(0, int(room / (layer_bytes * (layers + 2))))
    if tokens is not None:
        return Budget(tokens, tokens, fitting)
    tokens = TOKEN_BUDGETS.get(placement.device.type, 2048)
    while tokens > max(fitting, SMALLEST_AUTOMATIC_BUDGET):
        tokens //= 2
    return Budget(tokens, max(tokens, min(4 * tokens, fitting)), fitting)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large freed tensor back to the kernel, only to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, fast_bins = -1, -3, 1
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what loading left behind
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**30)
        libc.mallopt(fast_bins, 0)  # they keep freed tensors from merging, and the heap then grows by a third


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory", "not enough memory")
    )
