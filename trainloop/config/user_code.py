"""Imports a class or a function that a flag names, as `module:name` or `path/to/file.py:name`."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from trainloop.config.objects import GIVEN_FUNCTION, Objects
from trainloop.errors import UsageError


def find_function(path: str, flag: str, kind: str, objects: Objects) -> Callable[..., Any]:
    """One from a file or a module, or one that `trainloop.train` was given."""
    location, _, name = path.rpartition(":")
    if location == GIVEN_FUNCTION and name not in (objects.functions or {}):
        raise UsageError(
            f"These settings come from a run that got {name} as a function. Pass it to trainloop.train again."
        )
    function = (objects.functions or {})[name] if location == GIVEN_FUNCTION else find_by_path(path, flag, kind)
    if not callable(function):
        raise UsageError(f"{location} has no function called {name}. Check {flag}.")
    return function


def find_by_path(path: str, flag: str, kind: str) -> Any:
    """None if the module has nothing of that name. `kind` is for messages: a task, or a metric."""
    location, _, name = path.rpartition(":")
    try:
        return getattr(_import(location, flag, name), name, None)
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: {error.msg}. Correct the {kind}'s code.") from None
    except ImportError as error:
        raise UsageError(f"The {kind} in {location} fails to import: {error}. Install what it needs.") from None


def _import(location: str, flag: str, name: str) -> Any:
    if location.endswith(".py"):
        file = Path(location).expanduser().absolute()
        if not file.is_file():
            raise UsageError(f"There is no file {location}. Check {flag}.")
        return _import_file(file, file.read_bytes())
    if not location or location.startswith("."):
        raise UsageError(f"{flag} {location} is neither a .py file nor the full name of a module. Check it.")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, but the `trainloop` command does not
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no module {location}. Run from its folder, or give {flag} path/to/file.py:{name}."
        ) from None


@cache
def _import_file(file: Path, content: bytes) -> Any:
    """Once, unless it changes, so that the tools and rewards of one file share its state."""
    if str(file.parent) not in sys.path:  # for the modules beside it, as when Python runs a file
        sys.path.append(str(file.parent))
    module = ModuleType(f"trainloop_user_{file.stem}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(content, file, "exec"), vars(module))
    return module
