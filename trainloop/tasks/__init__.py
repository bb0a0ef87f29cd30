"""Objectives. Each is a Task plugged into the one loop."""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from trainloop.config import Config
from trainloop.data.dataset import Data, load_data
from trainloop.errors import UsageError, suggest
from trainloop.task_settings import TASKS
from trainloop.tasks.base import Task


def prepare_task(config: Config) -> tuple[Task, Data]:
    """The task and its encoded rows. No weights are loaded."""
    task = find_task(config.task)(config)
    split_seed = config.seed if task.split_seed is None else task.split_seed
    return task, task.arrange_data(load_data(config, task.encode, task.encoding_key(), task.columns, split_seed))


def find_task(name: str) -> type[Task]:
    """`name` is one of TASKS, `module:Class` or `path/to/file.py:Class`."""
    location, _, class_name = (f"{__name__}.{TASKS[name].location}" if name in TASKS else name).rpartition(":")
    if not location:
        raise UsageError(
            f"Unknown --task {name}.{suggest(name, TASKS)} Use {', '.join(TASKS)}, or module:Class for your own."
        )
    found = getattr(_import(location), class_name, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"{location} has no subclass of trainloop.Task called {class_name}. Check --task.")
    return found


def _import(location: str) -> Any:
    if location.endswith(".py"):
        spec = spec_from_file_location(f"trainloop_task_{Path(location).stem}", location)
        if not (Path(location).is_file() and spec and spec.loader):
            raise UsageError(f"There is no file {location}. Check --task.")
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, but the `trainloop` command does not
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(location)
    except ModuleNotFoundError as error:
        if not f"{location}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no module {location}. Run from its folder, or give --task path/to/file.py:Class."
        ) from None
