"""The user's Python: objects that `trainloop.train` gets, and code that a flag names as file.py:name."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from trainloop.config.tasks import settings_with
from trainloop.errors import UsageError
from trainloop.user_code import UserCall, attempt

# The setting that each object replaces. The setting's value is then <model>, <train_data> or <test_data>.
_REPLACES = {"model": "model_name", "train_data": "train_path", "test_data": "test_path", "optimizer": "optimizer"}
GIVEN_FUNCTION = "<function>"  # stands where a file would, as in <function>:name


@dataclass(frozen=True, eq=False)
class Objects:
    model: Any = None
    tokenizer: Any = None
    train_data: Any = None
    test_data: Any = None
    optimizer: Any = None
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] | None = None
    functions: Mapping[str, Callable[..., Any]] | None = None  # rewards, metrics, tools and environments, by name

    def given(self) -> list[str]:
        return [declared.name for declared in fields(self) if getattr(self, declared.name) is not None]

    def put_back(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments from which `take_objects` would make these settings again. Callbacks are left out."""
        arguments = dict(settings) | {"tokenizer": self.tokenizer}
        for name, setting in _REPLACES.items():
            if arguments.get(setting) in (f"<{name}>", [f"<{name}>"]):
                del arguments[setting]
                arguments[name] = getattr(self, name)
        functions = {f"{GIVEN_FUNCTION}:{name}": function for name, function in (self.functions or {}).items()}
        for setting in arguments.keys() & settings_with("names_code"):
            arguments[setting] = [functions.get(value, value) for value in arguments[setting] or []] or None
        return arguments

    def behind(self, value: str) -> Any:
        """The object that a setting's value stands for, or None if it is a name or a path."""
        for name, setting in _REPLACES.items():
            if value != f"<{name}>":
                continue
            if getattr(self, name) is None:
                raise UsageError(
                    f"These settings come from a run that got {name}= as a Python object. "
                    f"Pass it to trainloop.train again, or give {setting}."
                )
            return getattr(self, name)
        return None


def take_objects(arguments: Mapping[str, Any]) -> tuple[Objects, dict[str, Any]]:
    """Separate the objects from the settings."""
    settings = dict(arguments)
    if "environment_factory" in settings:  # TRL's name
        settings["environment"] = settings.pop("environment_factory")
    given = {name: settings.pop(name, None) for name in (*_REPLACES, "tokenizer", "callbacks")}
    if hasattr(given["optimizer"], "param_groups"):
        raise UsageError("optimizer= takes a function from parameter groups to an optimiser, and not the optimiser.")
    if not callable(given["optimizer"]):  # it is a name, like the flag's
        settings |= {"optimizer": given["optimizer"]} if given["optimizer"] else {}
        given["optimizer"] = None
    if is_an_iterable_dataset(given["train_data"]):
        settings["streaming"] = True
    given["functions"] = _take_functions(settings) or None

    for name, setting in _REPLACES.items():
        if given[name] is None:
            continue
        if isinstance(given[name], str) or hasattr(given[name], "__fspath__"):
            raise UsageError(f"{name}= takes a Python object. Give a name or a path as {setting}=.")
        if settings.get(setting) is not None:
            raise UsageError(f"{name}= and {setting}= exclude each other. Drop one of them.")
        settings[setting] = f"<{name}>"

    callbacks = given["callbacks"]
    if callbacks is not None and not (isinstance(callbacks, list | tuple) and all(map(callable, callbacks))):
        raise UsageError("callbacks= takes a list of functions, each of one argument: callbacks=[print].")
    given["callbacks"] = callbacks or None
    return Objects(**given), settings


def is_an_iterable_dataset(rows: Any) -> bool:
    """That of `datasets`, or of torch. Neither library is imported here."""
    return any(kind.__name__ == "IterableDataset" for kind in type(rows).__mro__)


def _take_functions(settings: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Each leaves its name in `settings`."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(value: Any, own_name: str | None = None) -> Any:
        if not callable(value):
            return value
        own_name = own_name or getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
        names = itertools.chain([own_name], (f"{own_name}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if functions.get(name, value) is value)
        if name != own_name and setting == "tools":  # the model would see another name than it was taught
            raise UsageError(f"tools= has {own_name}, and another function has that name too. Rename one.")
        functions[name] = value
        return f"{GIVEN_FUNCTION}:{name}"

    for setting in settings_with("names_code"):
        values = settings.get(setting)
        if isinstance(values, Mapping):
            settings[setting] = [named(value, name) for name, value in values.items()]
        elif values:
            settings[setting] = [named(value) for value in (values if isinstance(values, list | tuple) else [values])]
    return functions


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
    importing = UserCall(location, "as it is imported", partial(_import, location, flag, name))
    attempt([importing])
    try:
        if importing.error:
            raise importing.error
        return getattr(importing.value, name, None)
    except SystemExit:
        raise UsageError(f'{importing} calls sys.exit. Put that under `if __name__ == "__main__":`.') from None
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


def forget_imported_files() -> None:
    """The next run imports them anew."""
    _import_file.cache_clear()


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
