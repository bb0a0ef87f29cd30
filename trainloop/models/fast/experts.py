"""A layer's experts with their LoRA factors: (xA)B beside the grouped product, for the routed tokens only.

peft adds the adapter into the whole stack at every forward. That is slow, and in bf16 it rounds a young adapter away.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, pad

from trainloop.models.fast.kernels import hooks_of, swap_forward
from trainloop.models.fast.linear import compute_dtype
from trainloop.models.quantisation import is_plain_experts, stack_names, unpack

ALIGNMENT = 8  # the grouped product needs rows of whole 16 bytes

_overrides: list[torch.library.Library] = []  # torch undoes an override when its library is dropped


def install_expert_lora(model: nn.Module) -> None:
    """peft puts a wrapper around the experts for each adapted stack. The outermost one runs them all."""
    wrapped = {module.base_layer for module in model.modules() if isinstance(module, ParamWrapper)}
    for module in model.modules():
        experts, adapters = _unwrapped(module)
        if module not in wrapped and is_plain_experts(experts) and adapters.keys() <= set(stack_names(experts)):
            swap_forward(module, _forward)


def mask_expert_lora(model: nn.Module) -> None:
    """After `install_expert_lora`, for a GPU on which `grouped_mm` launches a product for each group."""
    for module in model.modules():
        if type(module).forward is _forward:
            swap_forward(module, _masked_forward)


def _unwrapped(module: Any) -> tuple[Any, dict[str, ParamWrapper]]:
    adapters = {}
    while isinstance(module, ParamWrapper):
        adapters[module.parameter_name], module = module, module.base_layer
    return module, adapters


def _masked_forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return _forward(self, *args, **kwargs, masked=True)


def _forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, masked: bool = False
) -> Tensor:
    experts, adapters = _unwrapped(self)
    if adapters and not torch.compiler.is_compiling() and any(hooks_of([experts])):  # only peft's way calls them
        return self.replaces.forward(self, hidden_states, top_k_index, top_k_weights)
    # Each token goes to several experts. Sorted by expert, those pairs form one group of rows for each.
    chosen, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(1, experts.num_experts + 1, device=chosen.device), out_int32=True)
    ends = _as_offsets(ends)

    def project(name: str, rows: Tensor) -> Tensor:
        result = _frozen_product(experts, name, rows, ends)
        if name in adapters and not (adapters[name].disable_adapters or adapters[name].merged):
            a, b = _factors(adapters[name], rows.dtype)
            if masked:
                result.add_(_masked_products(rows, a, b, chosen, ends))
            else:
                result.add_(grouped_mm(grouped_mm(rows, a, offs=ends), b, offs=ends))
        return result + getattr(experts, f"{name}_bias")[chosen].to(rows.dtype) if experts.has_bias else result

    first, second = stack_names(experts)
    stack = getattr(experts, first)
    dtype = stack.dtype if stack.is_floating_point() else compute_dtype(hidden_states, hidden_states)
    inner = project(first, hidden_states.to(dtype).index_select(0, order // top_k_index.shape[1]))
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    outputs = project(second, inner.to(dtype))
    by_token = _Permuted.apply(outputs, order.argsort(), order).unflatten(0, top_k_index.shape)
    return (top_k_weights.to(dtype)[:, None] @ by_token)[:, 0].to(hidden_states.dtype)


def _factors(adapter: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As (experts, inputs, rank) and (experts, rank, outputs). Zeros fill the rank up."""
    a = adapter.lora_A["default"].weight.unflatten(0, (adapter.num_experts, -1))
    b = adapter.lora_B["default"].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 1, 0)
    filling = (0, 0, 0, -a.shape[1] % ALIGNMENT)
    return pad(a * adapter.scaling["default"], filling).to(dtype).mT, pad(b, filling).to(dtype).contiguous()


def _masked_products(rows: Tensor, a: Tensor, b: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
    """Neighbouring experts form one group, with their factors side by side. A mask keeps each row's own expert."""
    experts, inputs, rank = a.shape
    outputs = b.shape[2]
    size = _experts_per_group(experts, rank, inputs, outputs)
    group_ends = ends[size - 1 :: size].clone(memory_format=torch.contiguous_format)  # stride 1, even for one group
    a = a.mT.reshape(-1, size * rank, inputs).mT
    b = b.reshape(-1, size * rank, outputs)

    is_other_expert = (chosen % size)[:, None] != torch.arange(size, device=chosen.device)
    hidden = grouped_mm(rows, a, offs=group_ends).unflatten(1, (size, rank))
    hidden = hidden.masked_fill(is_other_expert[:, :, None], 0)
    return grouped_mm(hidden.flatten(1), b, offs=group_ends)


def _experts_per_group(experts: int, rank: int, inputs: int, outputs: int) -> int:
    """The most for which the adapter takes no more arithmetic than the frozen product.

    What lies between its two products is then narrower than their input and their output, whatever the rank.
    """
    most = inputs * outputs // (rank * (inputs + outputs))
    return max([size for size in range(1, max(most, 1) + 1) if experts % size == 0])


def _frozen_product(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    def as_right_factor(stack: Tensor) -> Tensor:
        return stack if experts.is_transposed else stack.mT

    stack = getattr(experts, name)
    if stack.is_floating_point():
        return grouped_mm(rows, as_right_factor(stack), offs=ends)
    whole = partial(unpack, state=experts.quant_states[name], dtype=rows.dtype)
    return _UnpackedProduct.apply(rows, stack, ends, lambda packed: as_right_factor(whole(packed)))


class _UnpackedProduct(torch.autograd.Function):
    """It keeps the stack in 4 bits for the backward pass, and unpacks it again there."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, ends: Tensor, unpacked: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(packed, ends)
        ctx.unpacked = unpacked
        return grouped_mm(rows, unpacked(packed), offs=ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        packed, ends = ctx.saved_tensors
        return grouped_mm(upstream.contiguous(), ctx.unpacked(packed).mT, offs=ends), None, None, None


class _Permuted(torch.autograd.Function):
    """Autograd would add the gradient into zeros, not knowing that each row is taken once."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.index_select(0, *ctx.saved_tensors), None, None


# How torch's `grouped_mm` runs on a GPU: as one kernel, or as a loop with one product for each group.


def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """torch's own condition, in aten/src/ATen/native/cuda/GroupedBlas.cpp: bf16, on Hopper or a B200's kind."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return False
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def set_looping(is_looping: bool) -> None:
    """Whether all of this process's `grouped_mm` on a GPU, transformers' too, take torch's loop."""
    _overrides.clear()
    if is_looping:
        _loop_on_cuda()


def _loop_on_cuda() -> None:
    loop = torch.library.get_kernel("aten::_grouped_mm", "CPU")  # it only calls `mm`, so it runs on any device
    library = torch.library.Library("aten", "IMPL")
    library.impl("_grouped_mm", loop.call_boxed, "CUDA", with_keyset=True)
    _overrides.append(library)


def _as_offsets(ends: Tensor) -> Tensor:
    """The loop reads the groups' ends on the host. One copy spares each product, forward and backward, that wait."""
    if _overrides and not torch.compiler.is_compiling():
        return ends.cpu()
    return ends
