"""Settles every setting that depends on the launcher, the hardware or a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.config import Config
from trainloop.config.deepspeed import DeepSpeedFile, adopt_deepspeed_file
from trainloop.config.migrations import KEPT_ON_RESUME, ignored_then, kept_lora_config, with_implied_settings
from trainloop.errors import UsageError


@dataclass(frozen=True)
class Surroundings:
    """What the caller has found out about the place where the run happens."""

    world_size: int = 1
    device_type: str = "cpu"
    fastest_precision: str = "no"  # what --mx auto means on this device
    today: str | None = None  # as YYYY-MM-DD
    launcher_precision: str | None = None
    launcher_wants_fsdp: bool = False
    deepspeed_file: DeepSpeedFile | None = None


def resolve(given: Config, surroundings: Surroundings, saved: Mapping[str, Any] | None = None) -> Config:
    """`saved` are a checkpoint's settings. A run keeps what its first machine chose, unless the user says otherwise."""
    saved = saved or {}
    values, explicit = given.settings() | _from_checkpoint(given, saved), given.explicit
    values |= _from_launcher(values, surroundings)
    if saved and given.model.init_adapter:
        explicit |= {"load_in_4bit"}  # so that the adapter no longer decides it
    if surroundings.deepspeed_file:
        values, explicit = adopt_deepspeed_file(values, explicit, surroundings.deepspeed_file, surroundings.world_size)

    if values["mx"] == "auto":
        values["mx"] = saved.get("mx", surroundings.fastest_precision)
    if not values["global_batch_size"]:
        rows = values["batch_size_per_device"] * values["grad_accum"]
        if explicit & {"batch_size_per_device", "grad_accum"}:
            rows *= surroundings.world_size
            explicit |= {"global_batch_size"}
        values["global_batch_size"] = rows
    values["chat_date"] = values["chat_date"] or saved.get("chat_date") or surroundings.today
    values["revision"] = values["revision"] or saved.get("commits", {}).get(values["model_name"])
    return Config.build(values, explicit, given.objects)


def kept_settings(config: Config, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What a resumed run or sweep takes from its stored settings, because the user has not given it."""
    open_to_change = config.values_in_use().keys() - (config.explicit - ignored_then(saved))
    saved = with_implied_settings(saved, config.data)
    names = list(KEPT_ON_RESUME)
    if config.data.streaming and len(saved.get("train_weights") or []) == len(config.data.train_path):
        names.append("train_weights")
    kept = {name: saved[name] for name in names if name in saved and name in open_to_change}
    return kept | kept_lora_config(config.model, saved)


def _from_checkpoint(given: Config, saved: Mapping[str, Any]) -> dict[str, Any]:
    values = kept_settings(given, saved)
    values |= {name: True for name in ("compile", "deterministic") if saved.get(name) and name not in given.explicit}
    if saved and given.model.init_adapter:
        # From here on the checkpoint says which base the weights need, and no longer the adapter that they began as.
        values["allow_other_base"] = True
        if "load_in_4bit" not in given.explicit:
            values["load_in_4bit"] = saved.get("load_in_4bit", False)
    return values


def _from_launcher(values: Mapping[str, Any], surroundings: Surroundings) -> dict[str, Any]:
    precision = surroundings.launcher_precision or values["mx"]
    if values["mx"] not in ("auto", precision):
        raise UsageError(f"--mx {values['mx']} contradicts accelerate's mixed_precision {precision}. Drop one.")
    wants_fsdp = values["fsdp"] or surroundings.launcher_wants_fsdp
    if wants_fsdp and surroundings.deepspeed_file:
        raise UsageError("Both FSDP and DeepSpeed are switched on, by a flag or by accelerate's config. Choose one.")
    return {"mx": precision, "fsdp": wants_fsdp}
