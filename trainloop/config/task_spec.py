"""What must be known of a task before torch is imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainloop.config.config import Config


class TaskSpec:
    """Each built-in task has a subclass in its own settings.py."""

    class_path: str = ""  # module:Class; empty for a task of the user's own, whose name is its path
    groups: tuple[type, ...] = ()  # the settings that only this task reads
    training_only: tuple[type, ...] = ()  # those groups that `trainloop evaluate` leaves out
    refuses: tuple[str, ...] = ()  # shared settings that ask for something it cannot do
    files: tuple[str, ...] = ()  # what it may write into the output folder; only --overwrite deletes them

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its own defaults for shared settings, knowing those that the user has `given`."""
        return {}

    def check(self, config: "Config") -> None:
        """Raise UsageError for settings that do not fit together."""

    def ignores(self, config: "Config") -> list[str]:
        """Shared settings that do nothing here. They get a warning, since stored configs may hold them."""
        return ["task_options"]

    def outputs(self, config: "Config") -> list[str]:
        """Those of `files` that it writes under these settings."""
        return list(self.files)

    def choose_class(self, config: "Config") -> str:
        return self.class_path or config.model.task
