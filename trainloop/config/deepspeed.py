"""Makes each value that a DeepSpeed config fixes a setting of the run, and names any contradiction."""

from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS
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
    "optimizer.params.eps": "adam_eps",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_min_lr": "min_lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_BLOCKS = ("zero_optimization", "bf16", "fp16", "optimizer", "optimizer.params", "scheduler", "scheduler.params")
_OFFLOADS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")
_SPLITTING_THE_MODEL = ("tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size", "sequence_parallel_size")
_WITHOUT_DEEPSPEED: dict[str, list[Any]] = {
    "optimizer.params.adam_w_mode": [True],
    "scheduler.type": ["WarmupLR", "WarmupDecayLR"],
    "scheduler.params.warmup_type": ["linear"],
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


def adopt_deepspeed_file(
    settings: dict[str, Any], explicit: frozenset[str], file: DeepSpeedFile, world_size: int
) -> tuple[dict[str, Any], frozenset[str]]:
    """Returns both anew. `ds_config` then holds the file's content or, at stage 0, None: that is plain DDP."""
    _check_supported(file)
    ds, values = file.content, dict(settings)
    fixed_by = {name: f"{flag(name)} {values[name]}" for name in explicit}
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
        _check_number(file, key, whole=SETTINGS[name].type is int)
        adopt(name, value, f"{key} = {value}")

    if (betas := lookup(ds, "optimizer.params.betas")) != AUTO:
        adopt("adam_betas", list(betas), f"optimizer.params.betas = {betas}")

    if "scheduler" in ds:
        kind = ds["scheduler"]["type"]
        adopt("lr_scheduler", _SCHEDULERS[kind], f"scheduler.type = {kind}")
    total_steps = lookup(ds, "scheduler.params.total_num_steps")
    _check_number(file, "scheduler.params.total_num_steps", whole=True)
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
    if factors_are_fixed and "global_batch_size" not in explicit:
        product = values["batch_size_per_device"] * values["grad_accum"] * world_size
        if lookup(ds, "train_batch_size") not in (AUTO, product):
            raise UsageError(
                f"train_batch_size = {ds['train_batch_size']} in {file.origin} contradicts "
                f"{fixed_by['batch_size_per_device']} and {fixed_by['grad_accum']} on {world_size} processes, "
                f'which make {product}. Write "auto" for one of them.'
            )
    values["ds_config"] = ds if zero_stage(ds) else None
    return values, explicit.union(fixed_by)


def zero_stage(ds: dict[str, Any]) -> Any:
    return lookup(ds, "zero_optimization.stage", 0)


def _check_number(file: DeepSpeedFile, key: str, whole: bool) -> None:
    value = lookup(file.content, key)
    if value != AUTO and type(value) not in ((int,) if whole else (int, float)):
        kind = "a whole number" if whole else "a number"
        raise UsageError(f'{key} in {file.origin} is {value!r}. Give {kind} or "auto".')


def _check_supported(file: DeepSpeedFile) -> None:
    ds, origin = file.content, file.origin
    for key in (*_BLOCKS, *(key for key in _OFFLOADS if lookup(ds, key, None) is not None)):
        if not isinstance(lookup(ds, key, {}), dict):
            raise UsageError(f"{key} in {origin} is {lookup(ds, key)!r}. Write it as a JSON object.")
    for key in _OFFLOADS:
        if lookup(ds, f"{key}.device") == "nvme" and not lookup(ds, f"{key}.nvme_path", None):
            raise UsageError(f"{key} in {origin} goes to nvme, but does not say where. Add nvme_path.")
    betas = lookup(ds, "optimizer.params.betas")
    is_pair = isinstance(betas, list | tuple) and len(betas) == 2 and all(type(beta) in (int, float) for beta in betas)
    if betas != AUTO and not is_pair:
        raise UsageError(f'optimizer.params.betas in {origin} is {betas!r}. Give two numbers or "auto".')
    if zero_stage(ds) not in (0, 1, 2, 3):
        raise UsageError(f"zero_optimization.stage in {origin} is {zero_stage(ds)!r}. Give 0, 1, 2 or 3.")
    for key in _SPLITTING_THE_MODEL:
        if lookup(ds, key, 0) not in (0, 1, None):
            raise UsageError(
                f"{key} in {origin} makes several ranks work on the same rows, and trainloop gives each its own. "
                "Drop it. Use stage 3 for a model that does not fit, and --sequence-parallel for rows that do not."
            )
    if zero_stage(ds) == 0:
        for key, ours in _WITHOUT_DEEPSPEED.items():
            if lookup(ds, key) not in (AUTO, *ours):
                raise UsageError(
                    f"At stage 0 trainloop trains without DeepSpeed, and cannot follow {key} in {origin}. "
                    "Drop it, or use stage 1."
                )
    optimizer = lookup(ds, "optimizer.type", None)
    if "optimizer" in ds and str(optimizer).lower() not in ("adam", "adamw"):
        raise UsageError(
            f"optimizer.type in {origin} is {optimizer}, but checkpoints hold Adam's state. Use AdamW or Adam."
        )
    scheduler = lookup(ds, "scheduler.type", None)
    if "scheduler" in ds and str(scheduler) not in _SCHEDULERS:
        raise UsageError(
            f"scheduler.type in {origin} is {scheduler}. Use one of {', '.join(_SCHEDULERS)}, or drop the block."
        )
