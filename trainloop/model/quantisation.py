"""QLoRA's 4-bit base model, through bitsandbytes."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import transformers
from torch import nn

from trainloop.errors import UsageError
from trainloop.model.placement import Placement


def import_bitsandbytes_offline() -> None:
    """peft imports it whenever it is installed. On some CPUs that import runs a kernel fetched from the hub."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None  # makes importing it fail
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def four_bit_options(placement: Placement) -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        raise UsageError("--load-in-4bit needs bitsandbytes. Install it with: pip install bitsandbytes")
    import_bitsandbytes_offline()
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=placement.compute_dtype,
    )
    return {"quantization_config": nf4, "device_map": {"": placement.device}}


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, a first evaluation would repack the 4-bit weights for good, into a form made for inference."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False
