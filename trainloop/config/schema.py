"""What the declarations of the settings imply: the type of each value, the defaults, and what overrules what."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import TypeAdapter, ValidationError

from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS, spec_of
from trainloop.config.trl_names import explain
from trainloop.errors import ONLY_TYPOS, UsageError, suggest

TYPES: dict[str, Any] = {name: declared.type for name, declared in SETTINGS.items()}
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: 'a JSON object, as in {"a": 1}',
}
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # as in 1e-4, which YAML takes for text
_adapter = cache(TypeAdapter)


def typed(values: Mapping[str, Any], types: Mapping[str, Any] = TYPES) -> dict[str, Any]:
    """The values in their declared types. One error lists every unknown name and every value of the wrong type."""
    checked, faults = {}, []
    for name, value in values.items():
        if name not in types:
            faults.append(explain(name, value) or f"Unknown setting {name}.{suggest(name, types, ONLY_TYPOS)}")
            continue
        try:
            checked[name] = None if value is None else _convert(value, types[name])
        except (ValidationError, TypeError):
            faults.append(f"{flag(name)} is {str(value)[:80]!r}. Give {_describe(types[name])}.")
    if faults:
        raise UsageError("\n".join(faults))
    return checked


def _convert(value: Any, kind: Any) -> Any:
    if item := item_type(kind):
        return [_convert(each, item) for each in (value if isinstance(value, list) else [value])]
    if value is False and "no" in choices(kind):  # YAML reads a bare `no` as false
        return "no"
    if isinstance(value, bool) and not {bool, Any} & set(alternatives(kind)):
        raise TypeError("pydantic would take it for a number")
    if kind is Any:
        return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
    if isinstance(value, str) and value.lstrip().startswith("{") and takes(kind, dict):
        value = read_value(value)
    if isinstance(value, dict) and (entry_types := _arguments(kind, dict)):  # a key may be a number, as a class is
        return {key: _convert(entry, entry_types[1]) for key, entry in value.items()}
    return _adapter(kind).validate_python(value)


def read_value(text: str) -> Any:
    """As a config file would hold it. JSON comes first, because YAML takes 1e-4 for text."""
    for read in (json.loads, yaml.safe_load):
        with suppress(Exception):  # YAML's tags and dates fail in ways of their own
            value = read(text)
            return text if value is None else value
    return text


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def takes(kind: Any, wanted: type) -> bool:
    return any(wanted in (each, get_origin(each)) for each in alternatives(kind))


def choices(kind: Any) -> list[Any]:
    return [choice for each in alternatives(kind) if get_origin(each) is Literal for choice in get_args(each)]


def item_type(kind: Any) -> Any:
    """str for `list[str]` and for `list[str] | None`; None if it is no list."""
    return next(iter(_arguments(kind, list)), None)


def _arguments(kind: Any, container: type) -> tuple[Any, ...]:
    return next((get_args(each) for each in alternatives(kind) if get_origin(each) is container), ())


def _describe(kind: Any) -> str:
    if item := item_type(kind):
        return f"{_describe(item)} for each of its values"
    kinds = [get_origin(each) or each for each in alternatives(kind)]
    unnamed = (NoneType, Literal, int) if float in kinds else (NoneType, Literal)
    names = [_TYPE_NAMES.get(each, str(each)) for each in kinds if each not in unnamed]
    return " or ".join([*names, *map(str, choices(kind))])


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the settings that others imply, and the defaults that depend on the task or on other settings."""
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
    return defaults | values


def overruled_by(settings: Mapping[str, Any]) -> set[str]:
    """A setting beats a weaker one of its name, and also the other ways of saying the same thing."""
    overruled = set(settings)
    for name, value in settings.items():
        if value is False:  # as `--lora false` undoes a lora_config
            overruled |= _implying(name)
        elif value is not None:
            rivals = _rivals(name) | _rivals(SETTINGS[name].metadata["implies"])
            overruled |= rivals.union(*map(_implying, rivals))
    if "batch_size_per_device" not in settings:  # it also caps a micro-batch, whatever sets the rows of an update
        overruled.discard("batch_size_per_device")
    return overruled


def _implying(name: str) -> set[str]:
    return {other for other, declared in SETTINGS.items() if declared.metadata["implies"] == name}


def _rivals(name: str | None) -> set[str]:
    if name is None:
        return set()
    naming_it = {other for other, declared in SETTINGS.items() if name in declared.metadata["instead_of"]}
    return naming_it.union(SETTINGS[name].metadata["instead_of"])
