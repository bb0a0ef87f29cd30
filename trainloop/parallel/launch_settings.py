"""Reads what `accelerate launch` was told, which it passes on in environment variables. Imports no torch."""

import os
from typing import Any

from trainloop.config.deepspeed import AUTO, DeepSpeedFile
from trainloop.config.files import find_preset, read_json_object
from trainloop.config.groups import HardwareSettings
from trainloop.config.resolve import Surroundings
from trainloop.errors import UsageError


def read_launch_settings(hardware: HardwareSettings) -> Surroundings:
    """The caller adds what it knows of the hardware and of a checkpoint."""
    precision = _variable("MIXED_PRECISION", "no").lower()
    return Surroundings(
        launcher_precision=None if precision == "no" else precision,  # it says "no" also when it was given nothing
        launcher_wants_fsdp=_variable("USE_FSDP").lower() == "true",
        deepspeed_file=_find_deepspeed_file(hardware.ds_config),
    )


def _variable(name: str, default: str = "none") -> str:
    return os.environ.get(f"ACCELERATE_{name}", default)


def _read(given: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(given, dict):
        return given
    return read_json_object(find_preset("ds_configs", given))


def _find_deepspeed_file(ds_config: str | dict[str, Any] | None) -> DeepSpeedFile | None:
    launched_with_deepspeed = _variable("USE_DEEPSPEED").lower() == "true"
    launcher_file = _variable("DEEPSPEED_CONFIG_FILE")
    has_launcher_file = launched_with_deepspeed and launcher_file != "none"

    if ds_config is not None:
        if has_launcher_file and _read(launcher_file) != _read(ds_config):
            raise UsageError(
                f"--ds-config differs from accelerate's deepspeed_config_file {launcher_file}. Give only one."
            )
        origin = ds_config if isinstance(ds_config, str) else "the DeepSpeed config"
        return DeepSpeedFile(origin, _read(ds_config))
    if has_launcher_file:
        return DeepSpeedFile(launcher_file, _read(launcher_file))
    if launched_with_deepspeed:
        return DeepSpeedFile("accelerate's DeepSpeed settings", _from_launcher_flags())
    return None


def _from_launcher_flags() -> dict[str, Any]:
    stage = _variable("DEEPSPEED_ZERO_STAGE", "2")
    if stage == "0":
        return {}
    ds = _read(f"zero{stage}")
    for part in ("optimizer", "param"):
        device = _variable(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")
        if device == "none":
            continue
        offload = {"device": device, "pin_memory": AUTO}
        if device == "nvme":
            offload["nvme_path"] = _variable(f"DEEPSPEED_OFFLOAD_{part.upper()}_NVME_PATH")
        ds["zero_optimization"][f"offload_{part}"] = offload

    clipping = _variable("GRADIENT_CLIPPING")
    if clipping not in ("none", AUTO):
        ds["gradient_clipping"] = float(clipping)
    accumulation = _variable("GRADIENT_ACCUMULATION_STEPS", "1")
    if accumulation not in ("1", AUTO):  # 1 is also its default
        ds["gradient_accumulation_steps"] = int(accumulation)
    return ds
