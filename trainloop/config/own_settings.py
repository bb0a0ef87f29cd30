"""The flags that a user's task declares, as the dataclass `own_settings`. They are stored in --task-options."""

from collections.abc import Iterable
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from trainloop.config.config import Config
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.objects import Objects
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import TASKS, spec_of
from trainloop.config.user_code import find_by_path
from trainloop.errors import UsageError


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
    members = {*dir(Config), *names_in(Config)}
    if hidden := sorted(members.intersection(names)):
        raise UsageError(f"The task declares {flag(hidden[0])}, but self.config.{hidden[0]} is taken. Rename it.")
    if taken := sorted(_our_names(task).intersection(names)):
        raise UsageError(
            f"The task declares {flag(taken[0])}, which is a flag of trainloop's. Read that, or rename it."
        )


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
