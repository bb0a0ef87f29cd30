"""The one way to a Config, from a command line, a config file or keywords."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainloop.config.config import Config
from trainloop.config.files import announce, announce_code, announce_task, read_settings_file, refuse_if_no_checkpoint
from trainloop.config.migrations import without_dropped_settings
from trainloop.config.objects import take_objects
from trainloop.config.parser import settings_parser
from trainloop.config.schema import declared_fields, overruled_by, typed, with_defaults
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS
from trainloop.config.trl_names import counts_answers, for_task, with_batch_in_prompts, with_our_names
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
    arguments, fallback = _with_underscores(arguments), _without_none(fallback or {})
    path, file = read_config(arguments.pop("config", None), arguments.get("start_from"))
    task = str(plain(arguments.get("task")) or file.get("task") or fallback.get("task") or "lm")
    if path and not arguments.get("task"):
        announce_task(path, task)
    own_settings = _take_own_settings(task, arguments, file)

    objects, arguments = take_objects(with_our_names(arguments))
    if arguments.get("lora"):  # so that the file's lora_r and the like apply again
        file.pop("use_peft", None)
    file = with_our_names(file)
    flags = _checked(arguments, task)
    try:
        in_file = _checked(file, task)
    except UsageError as error:
        raise UsageError(f"In --config {path}:\n{error}") from None

    from_file = not_overruled(in_file, by=flags)
    given = _without_none(from_file | flags)
    given = not_overruled(typed(fallback), by=given) | given
    if task == "grpo" and "global_batch_size" not in given and counts_answers(arguments, file):
        given = with_batch_in_prompts(given, given.get("num_generations", SETTINGS["num_generations"].default))
    if own_settings:
        given["task_options"] = given.get("task_options", {}) | own_settings
    if missing := [flag(name) for name in ("model_name", *required) if name not in given]:
        raise UsageError(f"Missing {', '.join(missing)}. See --help.")

    # The task's default must not bring back what a flag has overruled.
    overruled = _without_none(in_file).keys() - from_file.keys() - flags.keys()
    values = {name: value for name, value in with_defaults(given).items() if name not in overruled - given.keys()}
    config = Config.build(values, given.keys(), objects)
    if lost := [name for name in sorted(overruled) if in_file[name] != SETTINGS[name].default]:
        announce(f"flags overrule {', '.join(lost)} in the config {path}")
    if path:
        announce_code(path, from_file, config.model.model_name)
    return config


def not_overruled(weaker: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    overruled = overruled_by(by)
    return {name: value for name, value in weaker.items() if name not in overruled}


def read_config(path: Any, start_from: Any) -> tuple[Path | None, dict[str, Any]]:
    """The file of --config or else that of the run behind --start-from, and its settings."""
    of_the_parent = {}
    if not path and start_from:
        path = _parents_config(Path(str(start_from)).expanduser().absolute())
        of_the_parent = {"output_dir": None, "run_name": None}
    if not path:
        return None, {}
    path = Path(str(path))
    return path, _with_underscores(without_dropped_settings(read_settings_file(path))) | of_the_parent


def _parents_config(checkpoint: Path) -> Path | None:
    if (file := checkpoint.parent.parent / "config.yaml").is_file():
        return file
    refuse_if_no_checkpoint(checkpoint)
    return None


def _take_own_settings(task: str, arguments: dict[str, Any], file: dict[str, Any]) -> dict[str, Any]:
    """Removes from both those that a user's task declares, and returns them."""
    types = {name: field.type for name, field in declared_fields(task, [*arguments, *file]).items()}
    for name in types.keys() & (file.get("task_options") or {}):
        file.pop(name, None)  # in a run's config.yaml, that is another task's flag of the same name
    own = {name: plain(source.pop(name)) for source in (file, arguments) for name in types if name in source}
    return typed(own, types)


def _checked(settings: Mapping[str, Any], task: str) -> dict[str, Any]:
    plain_settings = {name: plain(value) for name, value in settings.items()}
    return typed(_with_lr_auto(for_task(plain_settings, task)))


def _with_lr_auto(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("lr") == "auto":
        return settings | {"lr": None, "find_lr": True}
    return {"lr": None} | settings if settings.get("find_lr") else settings


def _with_underscores(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def plain(value: Any) -> Any:
    """As config.yaml can hold it."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, type):  # a task
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "peft_type"):
        return _lora_options(value)
    if isinstance(value, datetime.date):  # as YAML reads a bare 2025-01-31
        return value.isoformat()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lora_options(lora_config: Any) -> dict[str, Any]:
    """A `peft.LoraConfig` as its JSON file would have it, less what is at peft's default."""
    if lora_config.peft_type != "LORA":
        raise UsageError(f"lora_config= is a {type(lora_config).__name__}. Give a peft.LoraConfig.")
    defaults = type(lora_config)().to_dict()
    options = {name: value for name, value in lora_config.to_dict().items() if value != defaults[name] or name == "r"}
    return json.loads(json.dumps(options, default=sorted))
