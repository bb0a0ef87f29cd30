"""Turns a command line, a config file or a dict into a Config."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainloop.config.config import Config
from trainloop.config.files import refuse_if_no_checkpoint
from trainloop.config.migrations import without_dropped_settings
from trainloop.config.objects import take_objects
from trainloop.config.own_settings import declared_fields
from trainloop.config.parser import settings_parser, typed
from trainloop.config.setting import flag
from trainloop.config.settings_file import announce_code, announce_overruled, announce_task, read_settings_file
from trainloop.config.tasks import SETTINGS, spec_of
from trainloop.config.trl_names import for_task, with_batch_in_prompts, with_our_names
from trainloop.errors import UsageError

TO_TRAIN = ("train_path", "output_dir")  # a command that only opens a model needs neither


def parse_config(argv: Sequence[str]) -> Config:
    return config_from_dict(settings_parser().parse(argv))


def config_from_dict(
    arguments: Mapping[str, Any], fallback: Mapping[str, Any] | None = None, required: Sequence[str] = TO_TRAIN
) -> Config:
    """Check names and types, and fill in the defaults. The key `config` names a file of further settings.

    The arguments beat the file, the file beats `fallback`, and that beats the defaults.
    """
    arguments = {str(name).replace("-", "_"): value for name, value in arguments.items()}
    path = arguments.pop("config", None)
    file_settings = _plain(without_dropped_settings(read_settings_file(Path(str(path))))) if path else {}
    if not path and (path := _parents_config(arguments.get("start_from"))):
        file_settings = _plain(without_dropped_settings(read_settings_file(path))) | {
            "output_dir": None,
            "run_name": None,
        }
    named_task = _plain({"task": arguments.get("task")})["task"]
    task = str(named_task or file_settings.get("task") or (fallback or {}).get("task") or "lm")
    if path and not arguments.get("task"):
        announce_task(Path(path), task)
    declared = declared_fields(task, [*arguments, *file_settings])
    for name in declared.keys() & (file_settings.get("task_options") or {}):
        file_settings.pop(name, None)  # in a run's config.yaml, that is another task's flag of the same name
    own = {name: each.pop(name) for each in (file_settings, arguments) for name in declared if name in each}

    objects, settings = take_objects(with_our_names(arguments))
    settings = _plain(settings)
    if settings.get("lora"):  # so that the file's lora_r and the like apply again
        file_settings.pop("use_peft", None)
    file_settings = with_our_names(file_settings)
    flags = typed(_with_lr_auto(for_task(settings, task)))
    in_file = _typed_in(path, _with_lr_auto(for_task(file_settings, task)))

    from_file = not_overruled(in_file, by=flags)
    given = _without_none(from_file | flags)
    given = not_overruled(typed(_without_none(fallback or {})), by=given) | given
    if task == "grpo" and "global_batch_size" not in given and _has_trls_batch(settings, file_settings):
        given = with_batch_in_prompts(given, given.get("num_generations", SETTINGS["num_generations"].default))
    if own:
        given["task_options"] = given.get("task_options", {}) | typed(own, declared)
    missing = [flag(name) for name in ("model_name", *required) if name not in given]
    if missing:
        raise UsageError(f"Missing {', '.join(missing)}. See --help.")

    overruled = _without_none(in_file).keys() - from_file.keys() - flags.keys()
    config = Config.build(_with_defaults(given, overruled), given.keys(), objects)
    if path:
        announce_overruled(Path(path), [name for name in sorted(overruled) if in_file[name] != SETTINGS[name].default])
        announce_code(Path(path), from_file, config.model.model_name)
    return config


def _parents_config(checkpoint: Any) -> Path | None:
    if not checkpoint:
        return None
    folder = Path(str(checkpoint)).expanduser().absolute()
    if (file := folder.parent.parent / "config.yaml").is_file():
        return file
    refuse_if_no_checkpoint(folder)
    return None


def _with_lr_auto(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("lr") == "auto":
        return settings | {"lr": None, "find_lr": True}
    return {"lr": None} | settings if settings.get("find_lr") else settings


def _has_trls_batch(*strongest_first: dict[str, Any]) -> bool:
    """Whether the batch's size was last given under TRL's name."""
    for settings in strongest_first:
        if settings.get("batch_size_per_device"):
            return False
        if settings.get("per_device_train_batch_size"):
            return True
    return any(settings.get("gradient_accumulation_steps") for settings in strongest_first)


def _typed_in(path: Any, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        return typed(settings)
    except UsageError as error:
        raise UsageError(f"In --config {path}:\n{error}") from None


def not_overruled(weaker: dict[str, Any], by: dict[str, Any]) -> dict[str, Any]:
    """A setting beats a weaker one of its name, and also the other ways of saying the same thing."""
    overruled = set(by)
    for name, value in _without_none(by).items():
        if value is False:  # as `--lora false` undoes a lora_config
            overruled |= _implying(name)
            continue
        rivals = _rivals(name) | _rivals(SETTINGS[name].metadata["implies"])
        overruled |= rivals.union(*map(_implying, rivals))
    if "batch_size_per_device" not in by:  # it also caps a micro-batch, whatever sets the rows of an update
        overruled.discard("batch_size_per_device")
    return {name: value for name, value in weaker.items() if name not in overruled}


def _implying(name: str) -> set[str]:
    return {other for other, declared in SETTINGS.items() if declared.metadata["implies"] == name}


def _rivals(name: str | None) -> set[str]:
    if name is None:
        return set()
    naming_it = {other for other, declared in SETTINGS.items() if name in declared.metadata["instead_of"]}
    return naming_it.union(SETTINGS[name].metadata["instead_of"])


def _with_defaults(given: dict[str, Any], overruled: set[str]) -> dict[str, Any]:
    """Adds the defaults that depend on the task or on other settings. None brings back what a flag has `overruled`."""
    values = dict(given)
    for name, value in given.items():
        if (implied := SETTINGS[name].metadata["implies"]) and value is not False:
            values[implied] = True

    spec = spec_of(given.get("task", SETTINGS["task"].default))
    defaults: dict[str, Any] = {"lr": 2e-4 if values.get("lora") else 5e-6}
    if "chat" not in spec.refuses and (given.get("chat_template") or given.get("chat_template_kwargs")):
        defaults["chat"] = True  # with `--chat false`, they apply only to rows that are chats already
    defaults |= spec.defaults(values)
    if "grad_accum" in given:  # -bs alone is only a cap where a task sets the rows of an update
        defaults.pop("global_batch_size", None)
    if "warmup_steps" in given:
        defaults.pop("warmup_ratio", None)
    return {name: value for name, value in defaults.items() if name not in overruled} | values


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, type):  # a task
            return f"{value.__module__}:{value.__qualname__}"
        if hasattr(value, "peft_type"):
            return lora_options(value)
        if isinstance(value, datetime.date):  # as YAML reads a bare 2025-01-31
            return value.isoformat()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {str(name).replace("-", "_"): plain(value) for name, value in settings.items()}


def lora_options(lora_config: Any) -> dict[str, Any]:
    """A `peft.LoraConfig` as its JSON file would have it, less what is at peft's default."""
    if lora_config.peft_type != "LORA":
        raise UsageError(f"lora_config= is a {type(lora_config).__name__}. Give a peft.LoraConfig.")
    defaults = type(lora_config)().to_dict()
    options = {name: value for name, value in lora_config.to_dict().items() if value != defaults[name] or name == "r"}
    return json.loads(json.dumps(options, default=sorted))
