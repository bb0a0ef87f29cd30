"""QLoRA's 4-bit base model, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import transformers

from trainloop.compat import import_bitsandbytes_offline
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup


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
