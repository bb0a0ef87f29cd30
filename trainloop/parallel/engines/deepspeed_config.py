"""Fills in every "auto" of a DeepSpeed config. Imports no DeepSpeed."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from trainloop.config.config import Config
from trainloop.config.deepspeed import AUTO, lookup
from trainloop.config.groups import OptimizerSettings
from trainloop.errors import UsageError
from trainloop.models.device_setup import Sharding

DEFAULT_BUCKET_SIZE = 500_000_000  # DeepSpeed's


def complete_deepspeed_config(
    config: Config, world_size: int, total_steps: int, hidden_size: int, on_gpu: bool
) -> dict[str, Any]:
    """The config that the engine gets. Where the file is silent the run's settings apply, not DeepSpeed's defaults."""
    assert isinstance(config.hardware.ds_config, dict)
    ds = copy.deepcopy(config.hardware.ds_config)
    ds.pop("tensor_parallel", None)  # only a size of 1 gets here, and accelerate would set up even that

    # Bookkeeping that the engine insists on. The loop decides how many micro-batches an update really has.
    global_batch_size = config.batch.global_batch_size
    rows = min(config.batch.batch_size_per_device, math.ceil(global_batch_size / world_size))
    accumulation = math.ceil(global_batch_size / (rows * world_size))
    ds["train_micro_batch_size_per_gpu"] = rows
    ds["gradient_accumulation_steps"] = accumulation
    ds["train_batch_size"] = rows * accumulation * world_size

    values = _from_settings(ds, config, total_steps)
    for name, value in _buffer_options(hidden_size, on_gpu).items():
        if lookup(ds, f"zero_optimization.{name}", None) == AUTO:
            values[f"zero_optimization.{name}"] = value
    for key, value in values.items():
        if lookup(ds, key) == AUTO:
            _set(ds, key, value)

    if unknown := list(_auto_keys(ds)):
        raise UsageError(
            f'trainloop cannot work out "auto" for {", ".join(unknown)} in the DeepSpeed config. Give a value.'
        )
    return ds


def sharding_of(ds: dict[str, Any], hidden_size: int) -> Sharding:
    bucket_size = lookup(ds, "zero_optimization.reduce_bucket_size", DEFAULT_BUCKET_SIZE)
    if bucket_size == AUTO:
        bucket_size = _buffer_options(hidden_size, on_gpu=False)["reduce_bucket_size"]
    return Sharding(
        kind=f"zero{ds['zero_optimization']['stage']}",
        offloads_optimizer=lookup(ds, "zero_optimization.offload_optimizer.device", "none") != "none",
        offloads_weights=lookup(ds, "zero_optimization.offload_param.device", "none") != "none",
        bucket_size=int(bucket_size) if isinstance(bucket_size, int | float) else DEFAULT_BUCKET_SIZE,
    )


def _from_settings(ds: dict[str, Any], config: Config, total_steps: int) -> dict[str, Any]:
    optim = config.optim
    values: dict[str, Any] = {
        "gradient_clipping": optim.max_grad_norm,
        "bf16.enabled": config.hardware.mx in ("bf16", "fp8"),
        "fp16.enabled": config.hardware.mx == "fp16",
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }
    if config.hardware.mx != "no":  # added up in 16 bits, a gradient would depend on the micro-batches and the ranks
        values |= {"data_types.grad_accum_dtype": "fp32", "communication_data_type": "fp32"}
    if ds["zero_optimization"]["stage"] == 3:
        # Fused experts need no such grouping, and DeepSpeed reduces a group's gradients before an adapter's are ready.
        values["zero_optimization.leaf_module.classes"] = []
    if "optimizer" in ds:
        adam = {"lr": optim.lr, "betas": list(optim.betas), "eps": optim.adam_eps, "weight_decay": optim.weight_decay}
        values |= {f"optimizer.params.{name}": value for name, value in adam.items()}
    if "scheduler" in ds:
        schedule = _scheduler_options(ds["scheduler"]["type"], optim, total_steps)
        values |= {f"scheduler.params.{name}": value for name, value in schedule.items()}
    return values


def _scheduler_options(kind: str, optim: OptimizerSettings, total_steps: int) -> dict[str, Any]:
    options = {"warmup_num_steps": max(optim.warmup_length(total_steps), 1), "warmup_type": "linear"}
    if kind == "WarmupCosineLR":
        options["warmup_min_ratio"] = options["cos_min_ratio"] = optim.min_lr / optim.lr
    else:
        options["warmup_min_lr"] = optim.min_lr
        options["warmup_max_lr"] = optim.lr
    if kind != "WarmupLR":
        options["total_num_steps"] = total_steps + 1  # the rate reaches its floor there, so no update runs at 0
    return options


def _buffer_options(hidden_size: int, on_gpu: bool) -> dict[str, Any]:
    """Used only where the file says "auto"."""
    layer = 12 * hidden_size**2  # about one transformer layer
    return {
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


def _set(ds: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    block = ds
    for parent in parents:
        block = block.setdefault(parent, {})
    block[leaf] = value


def _auto_keys(block: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in block.items():
        if isinstance(value, dict):
            yield from _auto_keys(value, f"{prefix}{name}.")
        elif value == AUTO:
            yield prefix + name
