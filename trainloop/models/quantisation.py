"""QLoRA's 4-bit base model, through bitsandbytes, and checkpoints that come quantised."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

from trainloop.compat import import_bitsandbytes_offline
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup

logger = logging.getLogger(__name__)

# Their kernels have no backward pass, so these are unpacked as they load.
_UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def four_bit_options(setup: DeviceSetup) -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        raise UsageError("--load-in-4bit needs bitsandbytes. Install it with: pip install bitsandbytes")
    import_bitsandbytes_offline()
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=setup.compute_dtype,
    )
    return {"quantization_config": nf4, "device_map": {"": setup.device}}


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


def warn_of_unquantised_experts(skeleton: nn.Module) -> None:
    if count := sum(parameter.numel() for parameter in fused_experts(skeleton)):
        logger.warning(
            "--load-in-4bit cannot quantise fused experts, which are %.0f%% of this model and take %.1f GB in 16 bits. "
            "If that does not fit, drop it and use --lora --fsdp.",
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
