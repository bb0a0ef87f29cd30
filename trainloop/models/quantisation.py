"""QLoRA's 4-bit base model, through bitsandbytes, and checkpoints that come quantised."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from trainloop.compat import (
    after_each_weight,
    import_bitsandbytes_offline,
    keep_4bit_weights_trainable,
    without_reserving_memory,
)
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup

logger = logging.getLogger(__name__)

# Their kernels have no backward pass, so these are unpacked as they load.
_UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


@contextmanager
def loading_in_4bit(setup: DeviceSetup, with_experts: bool) -> Iterator[dict[str, Any]]:
    """In place of `setup.loading`. It gives the options for `from_pretrained`, and packs each matrix as it arrives."""
    import_bitsandbytes()
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=setup.compute_dtype,
    )

    def on_arrival(module: nn.Module, name: str) -> None:
        is_a_stack = is_plain_experts(module) and name in stack_names(module)
        if is_a_stack and with_experts:
            _pack_experts(module, name)
        if is_a_stack or getattr(module, name).dtype == torch.uint8:
            setup.keep_own_part(getattr(module, name))

    with after_each_weight(on_arrival), without_reserving_memory():
        yield {"quantization_config": nf4, "device_map": {"": setup.device}}


def import_bitsandbytes(needed_by: str = "--load-in-4bit") -> Any:
    if find_spec("bitsandbytes") is None:
        raise UsageError(f"{needed_by} needs bitsandbytes. Install it with: pip install bitsandbytes")
    import_bitsandbytes_offline()
    return import_module("bitsandbytes")


def _pack_experts(experts: Any, name: str) -> None:
    """transformers packs only linear layers."""
    quantize = import_bitsandbytes().functional.quantize_4bit
    packed, state = quantize(getattr(experts, name).detach(), compress_statistics=True, quant_type="nf4")
    parameter: Any = nn.Parameter(packed, requires_grad=False)
    parameter._is_hf_initialized = True
    setattr(experts, name, parameter)
    vars(experts).setdefault("quant_states", {})[name] = state


@contextmanager
def with_expert_shapes(model: nn.Module) -> Iterator[None]:
    """peft sizes an adapter by the stack that it adapts."""
    packed = [
        (module, name, getattr(module, name))
        for module in model.modules()
        for name in vars(module).get("quant_states", ())
    ]
    for module, name, parameter in packed:
        state = vars(module)["quant_states"][name]
        shape_alone = torch.zeros((), dtype=state.dtype, device=parameter.device).expand(state.shape)
        setattr(module, name, nn.Parameter(shape_alone, requires_grad=False))
    yield
    for module, name, parameter in packed:
        setattr(module, name, parameter)


def pack_linear_layers(model: Any, blocks: list[nn.Module], compute_dtype: torch.dtype) -> None:
    """Of a random model for a start-up check, as loading would."""
    bitsandbytes = import_bitsandbytes()
    for parent in [module for block in blocks for module in block.modules()]:
        for name, linear in list(parent.named_children()):
            if type(linear) is nn.Linear:
                shape = linear.in_features, linear.out_features
                layer = bitsandbytes.nn.Linear4bit(*shape, False, compute_dtype, quant_type="nf4", device="meta")
                weight = bitsandbytes.nn.Params4bit(linear.weight.data, False, quant_type="nf4", module=layer)
                layer.weight, layer.bias = weight.to(linear.weight.device), linear.bias
                setattr(parent, name, layer)
    keep_4bit_weights_trainable(model)
    model.is_loaded_in_4bit = True


def stored_method(config: Any) -> str | None:
    """How the checkpoint is quantised, if it is."""
    options = getattr(config, "quantization_config", None)
    return str(options.get("quant_method", "bitsandbytes")) if isinstance(options, dict) and options else None


def stays_quantised(config: Any) -> bool:
    return stored_method(config) not in (None, *_UNPACKED)


def unpacking_options(config: Any) -> dict[str, Any]:
    method = stored_method(config)
    if method not in _UNPACKED:
        return {}
    return {"quantization_config": getattr(transformers, _UNPACKED[method])(dequantize=True)}


def check_trainable(name: str, config: Any, *, has_adapter: bool, in_4bit: bool) -> None:
    method = stored_method(config)
    if in_4bit and method not in (None, "bitsandbytes"):
        raise UsageError(f"{name} is already quantised, with {method}. Drop --load-in-4bit.")
    if stays_quantised(config) and not has_adapter:
        raise UsageError(
            f"{name} is quantised with {method}, so its own weights cannot train. Add --lora, or use the "
            "unquantised model."
        )
    if method in _UNPACKED:
        logger.info("%s is stored in %s. It is unpacked to train, and then takes more memory.", name, method)


def fused_experts(model: nn.Module) -> list[nn.Parameter]:
    """The weights that hold a matrix for each expert."""
    return [parameter for name, parameter in model.named_parameters() if parameter.dim() == 3 and "experts" in name]


def refuse_if_it_cannot_be_packed(name: str, skeleton: Any) -> None:
    """Falcon-Mamba is the only one with such layers that knows of packed weights."""
    if skeleton.config.model_type != "falcon_mamba" and any(hasattr(each, "dt_proj") for each in skeleton.modules()):
        raise UsageError(f"The Mamba layers of {name} read their weights unpacked. Use --lora, not --load-in-4bit.")


def is_plain_experts(module: nn.Module) -> bool:
    """Of the kind that transformers describes by a few switches, with nothing between its two products but a gate."""
    return hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def packable_experts(model: nn.Module) -> list[nn.Parameter]:
    return [getattr(each, name) for each in model.modules() if is_plain_experts(each) for name in stack_names(each)]


def warn_of_unquantised_experts(skeleton: nn.Module) -> None:
    if count := sum(parameter.numel() for parameter in fused_experts(skeleton)):
        logger.warning(
            "The fused experts stay in 16 bits. They are %.0f%% of this model, and take %.1f GB.",
            100 * count / sum(parameter.numel() for parameter in skeleton.parameters()),
            2 * count / 1e9,
        )


def narrow_frozen_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """Autocast leaves experts in their own precision. Frozen ones need no fp32, if their checkpoint had none."""
    for parameter in fused_experts(model):
        if not parameter.requires_grad and parameter.dtype != dtype:
            narrow = parameter.data.to(dtype)
            if torch.equal(narrow.to(parameter.dtype), parameter):
                parameter.data = narrow


# Products with a packed matrix


def unpack(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    """`state` is bitsandbytes' QuantState. On a GPU the result lasts only until the next one of its size."""
    return _unpack(packed, _scales_of(state), list(state.shape), state.blocksize, state.quant_type, dtype)


def product_with_packed(rows: Tensor, packed: Tensor, state: Any, transposed: bool) -> Tensor:
    """rows @ W or, if `transposed`, rows @ W.T. It has no gradient."""
    return _product(rows, packed, _scales_of(state), list(state.shape), state.blocksize, state.quant_type, transposed)


def _scales_of(state: Any) -> list[Tensor]:
    """Each block's scale. If those are quantised too, also their own scales, their code and their mean."""
    return [state.absmax, state.state2.absmax, state.state2.code, state.offset] if state.nested else [state.absmax]


def _unpack(
    packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, dtype: torch.dtype
) -> Tensor:
    operators, absmax = torch.ops.bitsandbytes, scales[0]
    if len(scales) > 1:
        absmax = operators.dequantize_blockwise(*scales[:3], 256, torch.float32).add_(scales[3])
    as_matrix = [torch.Size(shape[:-1]).numel(), shape[-1]]
    if not packed.is_cuda:
        return operators.dequantize_4bit(packed, absmax, block, kind, as_matrix, dtype).view(shape)
    buffer = unpacking_buffer(torch.Size(shape).numel(), dtype, packed.device).view(as_matrix)
    operators.dequantize_4bit.out(packed, absmax, block, kind, as_matrix, dtype, out=buffer)
    return buffer.view(shape)


@cache
def unpacking_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """All layers share it. It never moves, since a CUDA graph holds its address."""
    return torch.empty(size, dtype=dtype, device=device)


# As one operator, or the compiler would keep the forward's unpacked matrix for the backward pass.
@torch.library.custom_op("trainloop::product_with_packed", mutates_args=())
def _product(
    rows: Tensor, packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, transposed: bool
) -> Tensor:
    weight = _unpack(packed, scales, shape, block, kind, rows.dtype)
    return rows @ (weight.T if transposed else weight)


@_product.register_fake
def _(rows: Tensor, packed: Tensor, scales: Any, shape: list[int], block: int, kind: str, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], shape[0] if transposed else shape[1])
