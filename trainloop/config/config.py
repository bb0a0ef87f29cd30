"""The settings of one run: the shared groups, and those of its own task. All are frozen."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from trainloop.config import groups
from trainloop.config.checks import check_config, refuse_other_tasks_settings
from trainloop.config.files import with_absolute_paths
from trainloop.config.objects import Objects
from trainloop.config.setting import names_in
from trainloop.config.tasks import SETTINGS, settings_with, spec_of
from trainloop.config.tasks.shared import TaskSpec

Group = TypeVar("Group")


@dataclass(frozen=True, kw_only=True)
class Config:
    model: groups.ModelSettings
    data: groups.DataSettings
    batch: groups.BatchSettings
    optim: groups.OptimizerSettings
    hardware: groups.HardwareSettings
    run: groups.RunSettings
    task_groups: tuple[Any, ...]
    explicit: frozenset[str]  # the names that the user set
    objects: Objects = field(repr=False)

    @classmethod
    def build(cls, values: Mapping[str, Any], explicit: Iterable[str], objects: Objects) -> "Config":
        """Sort values under their flat names into groups, and check them against each other."""

        def make(group: Any) -> Any:
            return group(**{name: values[name] for name in names_in(group) if name in values})

        task = values.get("task", SETTINGS["task"].default)
        refuse_other_tasks_settings(task, values)
        config = cls(
            **{name: make(group) for name, group in groups.SHARED_GROUPS.items()},
            task_groups=tuple(make(group) for group in spec_of(task).groups),
            explicit=frozenset(explicit),
            objects=objects,
        )
        check_config(config)
        return config

    def replace(self, **changes: Any) -> "Config":
        """A checked copy with other values, given by their flat names."""
        return self.build(self.settings() | changes, self.explicit, self.objects)

    def with_objects(self, objects: Objects) -> "Config":
        return self.build(self.settings(), self.explicit, objects)

    def has(self, group: type) -> bool:
        return group in self.spec.groups

    def own(self, group: type[Group]) -> Group:
        """One of the task's own groups."""
        return next(found for found in self.task_groups if isinstance(found, group))

    if not TYPE_CHECKING:  # hidden from mypy, so that trainloop's own code has to name the group

        def __getattr__(self, name: str) -> Any:
            """A user's task reads settings by their flat names, as in `self.config.task_options`."""
            options = vars(self)["model"].task_options if "model" in vars(self) else None
            if options and name in options and name not in self._values():  # one that the task declares
                return options[name]
            if name not in SETTINGS:
                raise AttributeError(f"There is no setting called {name}.")
            return self.settings()[name]

    @property
    def spec(self) -> TaskSpec:
        return spec_of(self.model.task)

    def settings(self) -> dict[str, Any]:
        """Every setting by its flat name. Those of other tasks are at their defaults."""
        return {name: declared.default for name, declared in SETTINGS.items()} | self._values()

    def explicit_settings(self) -> dict[str, Any]:
        """What the user gave, from which another process can build the same Config."""
        return {name: value for name, value in self.settings().items() if name in self.explicit}

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that differ from their default."""
        settings = self.settings()
        return [name for name in names if settings[name] != SETTINGS[name].default]

    def settings_with(self, trait: str) -> dict[str, Any]:
        """This run's settings that were declared with the named argument of `setting`."""
        names = settings_with(trait)
        return {name: value for name, value in self._values().items() if name in names}

    def run_shaping_settings(self) -> dict[str, Any]:
        return self.settings_with("shapes_run")

    def encoding_settings(self) -> dict[str, Any]:
        values = self._values()
        return {name: values[name] for name in groups.ENCODING_SETTINGS} | self.settings_with("encodes")

    def repeatable_settings(self) -> dict[str, Any]:
        """The settings in a form that repeats this run from any directory."""
        for_one_start = {"resume": False, "overwrite": False, "allow_changes": False, "allow_other_base": False}
        settings = self.settings() | for_one_start
        kept = [*settings_with("is_flag"), *self.changed(settings)]
        return with_absolute_paths({name: value for name, value in settings.items() if name in kept})

    def optional_outputs(self) -> list[str]:
        """What these settings add to the output folder."""
        names = self.spec.outputs(self)
        if self.run.profile:
            names.append("profile.json")
        if "tensorboard" in (self.run.report_to or []):
            names.append("tensorboard")
        return names

    def targets(self) -> dict[str, float]:
        """For each metric, the value below which the run stops early."""
        settings = self.settings_with("stops_below")
        return {SETTINGS[name].metadata["stops_below"]: value for name, value in settings.items()}

    def rows_to_evaluate(self, available: int) -> int:
        count = min(available, self.data.max_test_rows or available)
        if self.run.as_test:
            count = min(count, self.batch.eval_batch_size_per_device)
        return count

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name in groups.SHARED_GROUPS:
            values |= vars(getattr(self, name))
        for group in self.task_groups:
            values |= vars(group)
        return values
