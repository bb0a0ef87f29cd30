"""Imports a class or a function that a flag names, as `module:name` or `path/to/file.py:name`."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from trainloop.errors import UsageError
from trainloop.tasks.base import Task


def find_task(class_path: str) -> type[Task]:
    """`class_path` is `module:Class` or `path/to/file.py:Class`."""
    location, _, class_name = class_path.rpartition(":")
    found = find_by_path(class_path, "--task", "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"{location} has no subclass of trainloop.Task called {class_name}. Check --task.")
    if hasattr(found, "accumulate_gradients"):
        raise UsageError(
            f"{class_name} defines accumulate_gradients, which the loop never calls. "
            "Move its work into prepare_step, after_backward or after_micro_batches; docs/python.md shows how."
        )
    return found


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
