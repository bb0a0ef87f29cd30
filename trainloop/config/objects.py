"""What `trainloop.train` may get as Python objects, instead of names and paths."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from trainloop.config.tasks import settings_with
from trainloop.errors import UsageError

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
