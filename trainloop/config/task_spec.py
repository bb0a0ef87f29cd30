"""What must be known of a task before torch is imported."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar

from trainloop.config import groups

Group = TypeVar("Group")


class Settings(Protocol):
    """What checks may read of a Config, which itself needs the table of tasks."""

    @property
    def model(self) -> groups.ModelSettings: ...

    @property
    def data(self) -> groups.DataSettings: ...

    @property
    def optim(self) -> groups.OptimizerSettings: ...

    @property
    def hardware(self) -> groups.HardwareSettings: ...

    @property
    def run(self) -> groups.RunSettings: ...

    @property
    def explicit(self) -> frozenset[str]: ...

    def own(self, group: type[Group]) -> Group: ...

    def settings(self) -> dict[str, Any]: ...

    def changed(self, names: Iterable[str]) -> list[str]: ...


class TaskSpec:
    """Each built-in task has a subclass in its own settings.py."""

    class_path: str = ""  # module:Class; empty for a task of the user's own, whose name is its path
    groups: tuple[type, ...] = ()  # the settings that only this task reads
    training_only: tuple[type, ...] = ()  # those groups that `trainloop evaluate` leaves out
    refuses: tuple[str, ...] = ()  # shared settings that ask for something it cannot do
    streams = False  # whether it can train without seeing all rows first
    files: tuple[str, ...] = ()  # what it may write into the output folder; only --overwrite deletes them

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its own defaults for shared settings, knowing those that the user has `given`."""
        return {}

    def check(self, config: Settings) -> None:
        """Raise UsageError for settings that do not fit together."""

    def ignores(self, config: Settings) -> list[str]:
        """Shared settings that do nothing here. They get a warning, since stored configs may hold them."""
        return ["task_options"]

    def outputs(self, config: Settings) -> list[str]:
        """Those of `files` that it writes under these settings."""
        return list(self.files)

    def choose_class(self, config: Settings) -> str:
        return self.class_path or config.model.task
