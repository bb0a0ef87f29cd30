"""Turns a command line, a config file or a dict into a Config."""

import datetime
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import jsonargparse
import yaml

from trainloop.config.config import Config
from trainloop.config.objects import take_objects
from trainloop.config.setting import flag
from trainloop.config.tasks import GROUPS, SETTINGS, spec_of
from trainloop.errors import UsageError, suggest

_IMPLY_LORA = ("lora_config", "init_adapter", "load_in_4bit")


class Parser(jsonargparse.ArgumentParser):
    """Accepts - and _ alike in flags, and raises UsageError for a mistake."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(message)

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values that `argv` sets, without defaults."""
        words = []
        for word in argv:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                name = name.replace("_", "-")
                if name not in self._option_string_actions:
                    hint = suggest(name, self._option_string_actions)
                    raise UsageError(f"Unknown flag {word.partition('=')[0]}.{hint} See --help.")
                word = name + equals + value
            words.append(word)
        return vars(self.parse_args(words, defaults=False))


def settings_parser(prog: str = "trainloop finetune", description: str = "Fine-tune a language model.") -> Parser:
    parser = Parser(prog, f"{description} Flags accept - and _ alike.")
    parser.usage = "%(prog)s [flags]"
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file with the same names; flags win.")
    for group in GROUPS:
        section = parser.add_argument_group(group.__doc__)
        for declared in fields(group):
            names = [flag(declared.name)]
            if declared.metadata["short"]:
                names.append(declared.metadata["short"])
            section.add_argument(*names, **_argument_options(declared))
    return parser


def _argument_options(declared: Field[Any]) -> dict[str, Any]:
    kind: Any = declared.type
    options: dict[str, Any] = {"type": kind, "help": declared.metadata["help"].replace("%", "%%")}
    if declared.default is MISSING:
        options["help"] += " Required."
    else:
        options["default"] = declared.default

    if kind is bool:
        options |= {"nargs": "?", "const": True}  # `--lora false` overrides a config file
    elif item_type := _list_item_type(kind):
        options |= {"type": item_type, "nargs": "+"}
    elif get_origin(kind) is Literal:
        options |= {"type": str, "choices": get_args(kind)}
    elif declared.default is None:
        options["type"] = kind | None
    return options


def config_from_dict(arguments: Mapping[str, Any], fallback: Mapping[str, Any] | None = None) -> Config:
    """Check names and types, and fill in the defaults. The key `config` names a file of further settings."""
    objects, settings = take_objects(arguments)
    settings = _normalised(settings)
    if path := settings.pop("config", None):
        settings = _normalised(_read_settings_file(Path(path))) | settings
    for name in settings:
        if name not in SETTINGS:
            raise UsageError(f"Unknown setting {name}.{suggest(name, SETTINGS)}")
    given = _typed(_without_none(fallback or {}) | _without_none(settings))
    return Config.build(_with_defaults(given), given.keys(), objects)


@cache
def _type_checker() -> Parser:
    return settings_parser()


def _typed(settings: dict[str, Any]) -> dict[str, Any]:
    given = dict(settings)
    if given.get("mx") is False:  # YAML reads a bare `no` as false
        given["mx"] = "no"
    for name, value in given.items():
        if _list_item_type(SETTINGS[name].type) and not isinstance(value, list):
            given[name] = [value]
    missing = [flag(name) for name, declared in SETTINGS.items() if declared.default is MISSING and name not in given]
    if missing:
        raise UsageError(f"Missing {', '.join(missing)}. See --help.")
    checked = vars(_type_checker().parse_object(given, defaults=False))
    return {name: checked[name] for name in given}


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Adds the defaults that depend on the task or on other settings."""
    values = dict(given)
    if any(given.get(name) not in (None, False) for name in _IMPLY_LORA):
        values["lora"] = True

    spec = spec_of(given.get("task", SETTINGS["task"].default))
    defaults: dict[str, Any] = {"lr": 2e-4 if values.get("lora") else 5e-6}
    if "chat" not in spec.refuses:
        if given.get("system_prompt"):
            values["chat"] = True
        elif given.get("chat_template") or given.get("chat_template_kwargs"):
            defaults["chat"] = True  # with `--chat false`, they apply only to rows that are chats already
    defaults |= spec.defaults(values)
    # A task's default must not overrule another way of saying the same thing.
    if "grad_accum" in given:
        defaults.pop("global_batch_size", None)
    if "warmup_steps" in given:
        defaults.pop("warmup_ratio", None)
    return defaults | values


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def parse_config(argv: Sequence[str]) -> Config:
    return config_from_dict(settings_parser().parse(argv))


def _list_item_type(annotation: Any) -> Any:
    """str for `list[str]` and for `list[str] | None`; None if it is no list."""
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is list:
            return get_args(kind)[0]
    return None


def _normalised(settings: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, type):  # a task
            return f"{value.__module__}:{value.__qualname__}"
        if isinstance(value, datetime.date):  # as YAML reads a bare 2025-01-31
            return value.isoformat()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {str(name).replace("-", "_"): plain(value) for name, value in settings.items()}


def _read_settings_file(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        settings = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"--config {path} is not valid YAML or JSON: {error}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} must map names to values, as in `lr: 1e-4`.")
    return settings
