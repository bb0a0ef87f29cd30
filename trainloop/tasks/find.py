"""Finds the class that --task names, and builds the task with its data."""

import logging
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.data.dataset import Data, load_data
from trainloop.errors import UsageError
from trainloop.tasks.base import Task

logger = logging.getLogger(__name__)


def prepare_task(config: Config) -> tuple[Task, Data]:
    """The task and its encoded rows; no weights are loaded. `task.config` has what only the model could settle."""
    for name in config.changed(config.spec.ignores(config)):
        logger.warning("%s has no effect with --task %s.", flag(name), config.model.task)
    task = find_task(config.spec.choose_class(config))(config)
    split_seed = config.optim.seed if task.split_seed is None else task.split_seed
    data = load_data(config, task.encode, task.encoding_key(), task.columns, split_seed)
    return task, task.arrange_data(data)


def find_task(class_path: str) -> type[Task]:
    """`class_path` is `module:Class` or `path/to/file.py:Class`."""
    location, _, class_name = class_path.rpartition(":")
    try:
        found = getattr(_import(location), class_name, None)
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: {error.msg}. Correct the task's code.") from None
    except ImportError as error:
        raise UsageError(f"The task in {location} fails to import: {error}. Install what it needs.") from None
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"{location} has no subclass of trainloop.Task called {class_name}. Check --task.")
    if hasattr(found, "accumulate_gradients"):
        raise UsageError(
            f"{class_name} defines accumulate_gradients, which the loop never calls. "
            "Move its work into prepare_step, after_backward or after_micro_batches; docs/python.md shows how."
        )
    return found


def _import(location: str) -> Any:
    if location.endswith(".py"):
        spec = spec_from_file_location(f"trainloop_task_{Path(location).stem}", location)
        if not (Path(location).is_file() and spec and spec.loader):
            raise UsageError(f"There is no file {location}. Check --task.")
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    if location.startswith("."):
        raise UsageError(f"--task {location} is neither a .py file nor the full name of a module. Check it.")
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
