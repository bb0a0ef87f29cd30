"""Describes what programs are written against: each command's flags, and the public names with their arguments."""

import dataclasses
import inspect
from unittest.mock import patch

import jsonargparse
from torch import nn

import trainloop
from trainloop import cli, finetune, ray_train


class Captured(BaseException):
    """Carries a parser out of the command that built it."""


def flags_of(main):
    def capture(parser, *_, **__):
        raise Captured(parser)

    try:
        with patch.object(jsonargparse.ArgumentParser, "parse_args", capture):
            main([])
    except Captured as captured:
        (parser,) = captured.args
    flags = {}
    for action in parser._actions:
        for name in action.option_strings or [action.dest]:
            choices = sorted(action.choices) if action.choices else None
            flags[name] = {"default": action.default, "nargs": action.nargs, "choices": choices}
    return flags


def parameters_of(function):
    """`name=` has a default."""
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(parameter.kind, "") + name + ("" if parameter.default is parameter.empty else "=")
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def describe_names():
    """Functions and methods with their parameters, and other attributes with None."""
    public = {name: getattr(trainloop, name) for name in trainloop.__all__}
    public["finetune.training_function"] = finetune.training_function
    public["ray_train.train_loop_per_worker"] = ray_train.train_loop_per_worker
    public["ray_train.start_ray"] = ray_train.start_ray
    names = {}
    for name, value in public.items():
        names[name] = None
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        names[name] = parameters_of(value)
        if inspect.isclass(value):
            members = set(dir(value)) - set(dir(nn.Module)) | ({"forward"} & set(dir(value)))
            if dataclasses.is_dataclass(value):
                members |= {field.name for field in dataclasses.fields(value)}
            for member in sorted(members):
                if not member.startswith("_"):
                    found = getattr(value, member, None)
                    names[f"{name}.{member}"] = parameters_of(found) if callable(found) else None
    return names


def describe_flags():
    commands = {name: flags_of(lambda flags, name=name: cli.main([name, *flags])) for name in cli.COMMANDS}
    return commands | {"ray_train": flags_of(ray_train.main)}
