"""Settles every setting that depends on the launcher, the hardware or a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainloop.config.config import Config
from trainloop.config.deepspeed import DeepSpeedFile, adopt_deepspeed_file
from trainloop.config.migrations import KEPT_ON_RESUME, ignored_then, saved_dropout, with_implied_settings
from trainloop.errors import UsageError

MOST_WARMUP = 0.2  # the share of a run that the default warm-up may take


@dataclass(frozen=True)
class Surroundings:
    """What the caller has found out about the place where the run happens."""

    world_size: int = 1
    fastest_precision: str = "no"  # what --mx auto means on this device
    today: str | None = None  # as YYYY-MM-DD
    launcher_precision: str | None = None
    launcher_wants_fsdp: bool = False
    deepspeed_file: DeepSpeedFile | None = None
    checkpoint_settings: Mapping[str, Any] = field(default_factory=dict)  # of the checkpoint that is resumed


def resolve(config: Config, surroundings: Surroundings) -> Config:
    """It reads no environment, and changes neither argument."""
    # A resumed run keeps what its first machine and version chose, unless the user says otherwise.
    saved = surroundings.checkpoint_settings
    config = _with_saved_defaults(config, saved)
    config = _adopt_launcher_settings(config, surroundings)
    if surroundings.deepspeed_file:
        config = adopt_deepspeed_file(config, surroundings.deepspeed_file, surroundings.world_size)

    precision: str = config.hardware.mx
    if precision == "auto":
        precision = saved.get("mx", surroundings.fastest_precision)
    global_batch_size = config.batch.global_batch_size or saved.get("global_batch_size")
    if global_batch_size is None:
        global_batch_size = config.batch.batch_size_per_device * config.batch.grad_accum
        if config.explicit & {"batch_size_per_device", "grad_accum"}:
            global_batch_size *= surroundings.world_size
    chat_date = config.data.chat_date or saved.get("chat_date") or surroundings.today
    revision = config.model.revision or saved.get("commits", {}).get(config.model.model_name)
    return config.replace(mx=precision, global_batch_size=global_batch_size, chat_date=chat_date, revision=revision)


def fitting_warmup(config: Config, total_steps: int) -> int:
    """For a new run, once its length is known."""
    if "warmup_steps" in config.explicit or config.optim.warmup_ratio is not None:
        return config.optim.warmup_steps
    return min(config.optim.warmup_steps, max(1, round(MOST_WARMUP * total_steps)))


def kept_settings(config: Config, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a resumed run or sweep takes from its stored settings, because the user has not given it."""
    given = config.explicit - ignored_then(saved)
    open_to_change = (config.run_shaping_settings() | config.encoding_settings()).keys() - given
    saved = with_implied_settings(saved, config.data)
    names = list(KEPT_ON_RESUME)
    if config.data.streaming and len(saved.get("train_weights") or []) == len(config.data.train_path):
        names.append("train_weights")
    return {name: saved[name] for name in names if name in saved and name in open_to_change}


def _with_saved_defaults(config: Config, saved: Mapping[str, Any]) -> Config:
    kept = kept_settings(config, saved)
    kernels = {name: True for name in ("compile", "deterministic") if saved.get(name) and name not in config.explicit}
    config = config.replace(**kept, **kernels, **saved_dropout(config.model, saved))
    if not (saved and config.model.init_adapter):
        return config
    # From here on the checkpoint says which base the weights need, and no longer the adapter that they began as.
    settings = config.settings() | {"allow_other_base": True}
    if "load_in_4bit" not in config.explicit:
        settings["load_in_4bit"] = saved.get("load_in_4bit", False)
    return config.build(settings, config.explicit | {"load_in_4bit"}, config.objects)


def _adopt_launcher_settings(config: Config, surroundings: Surroundings) -> Config:
    precision = surroundings.launcher_precision
    if precision:
        if config.hardware.mx not in ("auto", precision):
            raise UsageError(
                f"--mx {config.hardware.mx} contradicts accelerate's mixed_precision {precision}. Drop one."
            )
        config = config.replace(mx=precision)

    wants_fsdp = config.hardware.fsdp or surroundings.launcher_wants_fsdp
    if wants_fsdp and surroundings.deepspeed_file:
        raise UsageError("Both FSDP and DeepSpeed are switched on, by a flag or by accelerate's config. Choose one.")
    return config.replace(fsdp=wants_fsdp)
