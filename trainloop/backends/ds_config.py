"""Reconciles a DeepSpeed config with the run's settings, and fills in every "auto". Imports no DeepSpeed."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainloop.config import Config, find_preset, read_json_object
from trainloop.errors import UsageError
from trainloop.optim import BETAS, EPS
from trainloop.settings import flag

AUTO = "auto"
SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
SETTING_OF_KEY = {
    "train_micro_batch_size_per_gpu": "batch_size_per_device",
    "gradient_accumulation_steps": "grad_accum",
    "train_batch_size": "global_batch_size",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_min_lr": "min_lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}


def lookup(ds: dict[str, Any], key: str, default: Any = AUTO) -> Any:
    value: Any = ds
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return default
        value = value[part]
    return value


def adopt_ds_config(config: Config, world_size: int) -> None:
    """Replace `config.ds_config` with its content, and make each value that it fixes a setting of the run."""
    origin, ds = _find(config)
    if ds is None:
        return
    if config.fsdp:
        raise UsageError("Both FSDP and DeepSpeed are switched on, by a flag or by accelerate's config. Choose one.")
    _check_supported(origin, ds)
    sources = {name: f"{flag(name)} {getattr(config, name)}" for name in config.explicit}
    if config.mx == AUTO:
        sources.pop("mx", None)

    def adopt(name: str, value: Any, source: str) -> None:
        if name in sources and getattr(config, name) != value:
            raise UsageError(
                f'{source} in {origin} contradicts {sources[name]}. Drop one, or write "auto" in the file.'
            )
        setattr(config, name, value)
        sources.setdefault(name, f"{source} in the same file")

    for key, name in SETTING_OF_KEY.items():
        if (value := lookup(ds, key)) != AUTO:
            if type(value) not in (int, float):
                raise UsageError(f'{key} in {origin} is {value!r}. Give a number or "auto".')
            adopt(name, value, f"{key} = {value}")
    if "scheduler" in ds:
        adopt("lr_scheduler", SCHEDULERS[ds["scheduler"]["type"]], f"scheduler.type = {ds['scheduler']['type']}")
    for precision in ("bf16", "fp16"):
        enabled = lookup(ds, f"{precision}.enabled")
        if enabled is True:
            adopt("mx", precision, f"{precision}.enabled = true")
        elif enabled is False and (config.mx == precision or (config.mx, precision) == (AUTO, "bf16")):
            adopt("mx", "no", f"{precision}.enabled = false")
    if (total := lookup(ds, "scheduler.params.total_num_steps")) != AUTO and total != (config.max_steps or 0) + 1:
        adopt("max_steps", total, f"scheduler.params.total_num_steps = {total}")
    product = config.batch_size_per_device * config.grad_accum * world_size
    sizes_are_fixed = {"batch_size_per_device", "grad_accum"} <= sources.keys()
    if (
        lookup(ds, "train_batch_size") not in (AUTO, product)
        and sizes_are_fixed
        and "global_batch_size" not in config.explicit
    ):
        raise UsageError(
            f"train_batch_size = {ds['train_batch_size']} in {origin} contradicts "
            f"{sources['batch_size_per_device']} and "
            f'{sources["grad_accum"]} on {world_size} processes, which make {product}. Write "auto" for one of them.'
        )
    if "warmup_steps" in sources and "warmup_ratio" not in sources:  # a task's default must not overrule the file
        config.warmup_ratio = None
    config.ds_config, config.explicit = ds, config.explicit | sources.keys()
    replace(config)  # checks the adopted values as it checks flags


def resolve_ds_config(
    config: Config, world_size: int, total_steps: int, hidden_size: int, on_gpu: bool
) -> dict[str, Any]:
    """The config that the engine gets. Where the file is silent the run's settings apply, not DeepSpeed's defaults."""
    assert isinstance(config.ds_config, dict) and config.global_batch_size
    ds = copy.deepcopy(config.ds_config)
    # Bookkeeping that the engine insists on. The loop decides how many micro-batches an update really has.
    rows = min(config.batch_size_per_device, math.ceil(config.global_batch_size / world_size))
    accumulation = math.ceil(config.global_batch_size / (rows * world_size))
    ds |= {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": accumulation}
    ds |= {"train_batch_size": rows * accumulation * world_size}

    always: dict[str, Any] = {
        "gradient_clipping": config.max_grad_norm,
        "bf16.enabled": config.mx in ("bf16", "fp8"),
        "fp16.enabled": config.mx == "fp16",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }
    if ds["zero_optimization"]["stage"] == 3:
        # Fused experts need no such grouping, and DeepSpeed reduces a group's gradients before an adapter's are ready.
        always["zero_optimization.leaf_module.classes"] = []
    if "optimizer" in ds:
        values = {"lr": config.peak_lr, "betas": list(BETAS), "eps": EPS, "weight_decay": config.weight_decay}
        always |= {f"optimizer.params.{name}": value for name, value in values.items()}
    if kind := lookup(ds, "scheduler.type", None):
        values = {"warmup_num_steps": max(config.warmup(total_steps), 1), "warmup_type": "linear"}
        if kind == "WarmupCosineLR":
            values |= dict.fromkeys(("warmup_min_ratio", "cos_min_ratio"), config.min_lr / config.peak_lr)
        else:
            values |= {"warmup_min_lr": config.min_lr, "warmup_max_lr": config.peak_lr}
        if kind != "WarmupLR":
            values["total_num_steps"] = total_steps + 1  # the rate reaches its floor there, so no update runs at 0
        always |= {f"scheduler.params.{name}": value for name, value in values.items()}
    layer = 12 * hidden_size**2  # about one transformer layer
    on_request = {
        "reduce_bucket_size": hidden_size**2,
        "allgather_bucket_size": layer,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
        "stage3_max_live_parameters": 2 * layer,
        "stage3_max_reuse_distance": 2 * layer,
        "sub_group_size": 2 * layer,
        "stage3_gather_16bit_weights_on_model_save": False,  # the export gathers for itself
        "offload_optimizer.pin_memory": on_gpu,
        "offload_param.pin_memory": on_gpu,
    }
    requested = set(_auto_keys(ds))
    always |= {key: value for name, value in on_request.items() if (key := f"zero_optimization.{name}") in requested}
    for key, value in always.items():
        if lookup(ds, key) == AUTO:
            *parents, leaf = key.split(".")
            block = ds
            for parent in parents:
                block = block.setdefault(parent, {})
            block[leaf] = value
    if unknown := list(_auto_keys(ds)):
        raise UsageError(
            f'trainloop cannot work out "auto" for {", ".join(unknown)} in the DeepSpeed config. Give a value.'
        )
    return ds


def _auto_keys(block: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in block.items():
        if isinstance(value, dict):
            yield from _auto_keys(value, f"{prefix}{name}.")
        elif value == AUTO:
            yield prefix + name


def _find(config: Config) -> tuple[str, dict[str, Any] | None]:
    """From --ds-config, or else from what `accelerate launch` was given."""

    def launcher(name: str, default: str = "none") -> str:
        return os.environ.get(f"ACCELERATE_{name}", default)

    def read(given: str | dict[str, Any]) -> dict[str, Any]:
        return given if isinstance(given, dict) else read_json_object(find_preset("ds_configs", given))

    launched = launcher("USE_DEEPSPEED").lower() == "true"
    file = launcher("DEEPSPEED_CONFIG_FILE") if launched else "none"
    if config.ds_config is not None:
        if file != "none" and read(file) != read(config.ds_config):
            raise UsageError(f"--ds-config differs from accelerate's deepspeed_config_file {file}. Give only one.")
        return config.ds_config if isinstance(config.ds_config, str) else "the DeepSpeed config", read(config.ds_config)
    if file != "none":
        return file, read(file)
    if not launched:
        return "", None
    ds = read(f"zero{stage}") if (stage := launcher("DEEPSPEED_ZERO_STAGE", "2")) != "0" else {}
    for part in ("optimizer", "param"):
        if ds and (device := launcher(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")) != "none":
            ds["zero_optimization"][f"offload_{part}"] = {"device": device, "pin_memory": AUTO}
            if device == "nvme":
                ds["zero_optimization"][f"offload_{part}"]["nvme_path"] = launcher(
                    f"DEEPSPEED_OFFLOAD_{part.upper()}_NVME_PATH"
                )
    if (clipping := launcher("GRADIENT_CLIPPING")) not in ("none", AUTO):
        ds["gradient_clipping"] = float(clipping)
    if (accumulation := launcher("GRADIENT_ACCUMULATION_STEPS", "1")) not in ("1", AUTO):  # 1 is also its default
        ds["gradient_accumulation_steps"] = int(accumulation)
    return "accelerate's DeepSpeed settings", ds


def _check_supported(origin: str, ds: dict[str, Any]) -> None:
    if lookup(ds, "zero_optimization.stage") not in (1, 2, 3):
        raise UsageError(
            f"{origin} must set zero_optimization.stage to 1, 2 or 3. For no sharding, leave DeepSpeed out."
        )
    if "optimizer" in ds and str(kind := lookup(ds, "optimizer.type", None)).lower() not in ("adam", "adamw"):
        raise UsageError(f"optimizer.type in {origin} is {kind}, but checkpoints hold Adam's state. Use AdamW or Adam.")
    if "scheduler" in ds and (kind := lookup(ds, "scheduler.type", None)) not in SCHEDULERS:
        raise UsageError(
            f"scheduler.type in {origin} is {kind}. Use one of {', '.join(SCHEDULERS)}, or drop the block."
        )
