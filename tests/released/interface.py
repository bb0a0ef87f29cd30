"""Describes what programs are written against: each command's flags, and the public names with their arguments."""

import argparse
import dataclasses
import inspect
import typing
from unittest.mock import patch

from torch import nn

import trainloop
from trainloop import cli, finetune, ray_train
from trainloop.config.schema import choices
from trainloop.config.tasks import SETTINGS


class Captured(BaseException):
    """Carries a parser out of the command that built it."""


def flags_of(main):
    def capture(parser, *_, **__):
        raise Captured(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_args", capture):
            main([])
    except Captured as captured:
        (parser,) = captured.args
    flags = {}
    for name, action in parser.flags.items():
        allowed = action.choices or choices(parser.types.get(action.dest))
        flags[name] = {"default": default_of(action), "nargs": action.nargs, "choices": sorted(allowed) or None}
    return flags


def default_of(action):
    """A parser of settings leaves out what was not given, and the Config fills it in."""
    if action.default != argparse.SUPPRESS or action.dest == "help":
        return action.default
    if action.nargs == 0:
        return False
    is_a_setting = action.dest in SETTINGS and action.metavar != "RUN"  # compare has a --baseline of its own
    default = SETTINGS[action.dest].default if is_a_setting else None
    return None if default is dataclasses.MISSING else default


def describe_flags():
    commands = {name: flags_of(lambda flags, name=name: cli.main([name, *flags])) for name in cli.COMMANDS}
    return commands | {"ray_train": flags_of(ray_train.main)}


def parameters_of(value):
    """`name=` has a default. None for what takes no arguments of trainloop's."""
    if not callable(value) or typing.get_origin(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(parameter.kind, "") + name + ("" if parameter.default is parameter.empty else "=")
        for name, parameter in inspect.signature(value).parameters.items()
    ]


def members_of(value):
    if not inspect.isclass(value) or issubclass(value, Exception):
        return []
    members = set(dir(value)) - (set(dir(nn.Module)) - {"forward"}) - set(dir(dict) if issubclass(value, dict) else ())
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    return sorted(member for member in members if not member.startswith("_"))


def describe_names(is_promised=lambda member: True):
    public = {name: getattr(trainloop, name) for name in trainloop.__all__}
    public["finetune.training_function"] = finetune.training_function
    for name in ("train_loop_per_worker", "scaling_config", "start_ray"):
        public[f"ray_train.{name}"] = getattr(ray_train, name)
    names = {}
    for name, value in public.items():
        names[name] = parameters_of(value)
        for member in filter(is_promised, members_of(value)):
            names[f"{name}.{member}"] = parameters_of(getattr(value, member, None))
    return names
