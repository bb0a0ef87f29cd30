"""What the declarations of settings imply: types, defaults, what overrules what, and the flags of a user's task."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from trainloop.config.config import Config
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.objects import Objects, find_by_path
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS, TASKS, spec_of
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
    defaults: dict[str, Any] = {}
    if spec.rules:  # until the plan fits it to the model
        defaults["lr"] = (spec.rules.lora if values.get("lora") else spec.rules.full).usual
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


def declared_fields(task: str, names: Iterable[str]) -> dict[str, Field[Any]]:
    """Importing the task takes seconds, so it happens only if one of these `names` may be its own."""
    if task in TASKS or set(names) <= _our_names(task):
        return {}
    declared = _fields_of(getattr(find_by_path(task, "--task", "task"), "own_settings", None))
    _refuse_taken(declared, task)
    return declared


def _our_names(task: str) -> set[str]:
    return {"config", *names_in(*SHARED_GROUPS.values(), *spec_of(task).groups, Objects)}


def _refuse_taken(names: Iterable[str], task: str) -> None:
    ours = {*_our_names(task), *dir(Config), *names_in(Config)}
    if taken := sorted(ours.intersection(names)):
        raise UsageError(f"The task declares {flag(taken[0])}, but self.config.{taken[0]} is taken. Rename it.")


def declared_defaults(config: Config, own_settings: type | None) -> dict[str, Any]:
    """They are stored too, so that a resume notices if one has changed."""
    if own_settings is None:
        return {}
    _refuse_taken(_fields_of(own_settings), config.model.task)
    declared, given = _fields_of(own_settings), config.model.task_options or {}
    for name, field in declared.items():
        if name not in given and field.default is MISSING and field.default_factory is MISSING:
            raise UsageError(f"Missing {flag(name)}, which the task needs.")
    values = own_settings(**{name: given[name] for name in declared if name in given})
    return {"task_options": given | vars(values)}


def _fields_of(own_settings: Any) -> dict[str, Field[Any]]:
    if own_settings is None:
        return {}
    if not is_dataclass(own_settings):
        raise UsageError("The task's own_settings is no dataclass. Put @dataclass before that class.")
    types = get_type_hints(own_settings)
    for field in fields(own_settings):
        field.type = types[field.name]  # under `from __future__ import annotations` it is a string
        if not _is_json(field.type):
            raise UsageError(
                f"The task declares {flag(field.name)} as {field.type}, which config.yaml cannot hold. "
                "Use str, int, float or bool, or a list or dict of those."
            )
    return {field.name: field for field in fields(own_settings)}


def _is_json(kind: Any) -> bool:
    if get_origin(kind) in (list, dict, Union, UnionType):
        return all(map(_is_json, get_args(kind)))
    return get_origin(kind) is Literal or kind in (str, int, float, bool, list, dict, NoneType, Any)
