"""Describes each command's flags, which scripts are written against."""

from unittest.mock import patch

import jsonargparse

from trainloop import cli, ray_train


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


def describe_flags():
    commands = {name: flags_of(lambda flags, name=name: cli.main([name, *flags])) for name in cli.COMMANDS}
    return commands | {"ray_train": flags_of(ray_train.main)}
