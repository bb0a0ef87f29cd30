"""Makes each value that a DeepSpeed config fixes a setting of the run, and names any contradiction."""

from dataclasses import dataclass
from typing import Any

from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.errors import UsageError

AUTO = "auto"
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SETTING_OF_KEY = {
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


@dataclass(frozen=True)
class DeepSpeedFile:
    origin: str  # how messages name it
    content: dict[str, Any]


def lookup(ds: dict[str, Any], key: str, default: Any = AUTO) -> Any:
    """`key` is a path with dots, such as optimizer.params.lr."""
    value: Any = ds
    for part in key.split("."):
        if not isinstance(value, dict) or part not in value:
            return default
        value = value[part]
    return value


def adopt_deepspeed_file(config: Config, file: DeepSpeedFile, world_size: int) -> Config:
    """In the result, `ds_config` holds the file's content."""
    _check_supported(file)
    ds, values = file.content, config.settings()
    fixed_by = {name: f"{flag(name)} {values[name]}" for name in config.explicit}
    if values["mx"] == AUTO:
        fixed_by.pop("mx", None)

    def adopt(name: str, value: Any, entry: str) -> None:
        if name in fixed_by and values[name] != value:
            raise UsageError(
                f'{entry} in {file.origin} contradicts {fixed_by[name]}. Drop one, or write "auto" in the file.'
            )
        values[name] = value
        fixed_by.setdefault(name, f"{entry} in the same file")

    for key, name in _SETTING_OF_KEY.items():
        value = lookup(ds, key)
        if value == AUTO:
            continue
        if type(value) not in (int, float):
            raise UsageError(f'{key} in {file.origin} is {value!r}. Give a number or "auto".')
        adopt(name, value, f"{key} = {value}")

    if "scheduler" in ds:
        kind = ds["scheduler"]["type"]
        adopt("lr_scheduler", _SCHEDULERS[kind], f"scheduler.type = {kind}")
    total_steps = lookup(ds, "scheduler.params.total_num_steps")
    if total_steps not in (AUTO, (values["max_steps"] or 0) + 1):  # trainloop itself writes one more than it runs
        adopt("max_steps", total_steps, f"scheduler.params.total_num_steps = {total_steps}")
    if "warmup_steps" in fixed_by and "warmup_ratio" not in fixed_by:  # a task's default must not overrule the file
        values["warmup_ratio"] = None

    for precision in ("bf16", "fp16"):
        enabled = lookup(ds, f"{precision}.enabled")
        might_be_used = values["mx"] == precision or (values["mx"] == AUTO and precision == "bf16")
        if enabled is True:
            adopt("mx", precision, f"{precision}.enabled = true")
        elif enabled is False and might_be_used:
            adopt("mx", "no", f"{precision}.enabled = false")

    factors_are_fixed = "batch_size_per_device" in fixed_by and "grad_accum" in fixed_by
    if factors_are_fixed and "global_batch_size" not in config.explicit:
        product = values["batch_size_per_device"] * values["grad_accum"] * world_size
        if lookup(ds, "train_batch_size") not in (AUTO, product):
            raise UsageError(
                f"train_batch_size = {ds['train_batch_size']} in {file.origin} contradicts "
                f"{fixed_by['batch_size_per_device']} and {fixed_by['grad_accum']} on {world_size} processes, "
                f'which make {product}. Write "auto" for one of them.'
            )
    return config.replace(**values | {"ds_config": ds})


def _check_supported(file: DeepSpeedFile) -> None:
    ds, origin = file.content, file.origin
    if lookup(ds, "zero_optimization.stage") not in (1, 2, 3):
        raise UsageError(
            f"{origin} must set zero_optimization.stage to 1, 2 or 3. For no sharding, leave DeepSpeed out."
        )
    optimizer = lookup(ds, "optimizer.type", None)
    if "optimizer" in ds and str(optimizer).lower() not in ("adam", "adamw"):
        raise UsageError(
            f"optimizer.type in {origin} is {optimizer}, but checkpoints hold Adam's state. Use AdamW or Adam."
        )
    scheduler = lookup(ds, "scheduler.type", None)
    if "scheduler" in ds and scheduler not in _SCHEDULERS:
        raise UsageError(
            f"scheduler.type in {origin} is {scheduler}. Use one of {', '.join(_SCHEDULERS)}, or drop the block."
        )
