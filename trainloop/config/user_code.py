"""Imports a class or a function that a flag names, as `module:name` or `path/to/file.py:name`."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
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
        return getattr(_import(location, flag, kind, name), name, None)
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: {error.msg}. Correct the {kind}'s code.") from None
    except ImportError as error:
        raise UsageError(f"The {kind} in {location} fails to import: {error}. Install what it needs.") from None


def _import(location: str, flag: str, kind: str, name: str) -> Any:
    if location.endswith(".py"):
        spec = spec_from_file_location(f"trainloop_{kind}_{Path(location).stem}", location)
        if not (Path(location).is_file() and spec and spec.loader):
            raise UsageError(f"There is no file {location}. Check {flag}.")
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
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
