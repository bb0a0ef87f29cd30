"""The settings of one run, in frozen groups, and the checks that refuse what does not fit together."""

import datetime
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trainloop.config import groups
from trainloop.config.defaults import Rules
from trainloop.config.expressions import parse_condition, parse_prompt_template
from trainloop.config.files import with_absolute_paths
from trainloop.config.groups import OPTIMIZERS, TECHNIQUES, TRACKERS, DataSettings
from trainloop.config.migrations import EARLIER_DEFAULTS
from trainloop.config.objects import Objects
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS, TASK_GROUPS, settings_with, spec_of
from trainloop.config.tasks.shared import TaskSpec
from trainloop.errors import UsageError, suggest

Group = TypeVar("Group")

_EXCLUDE_EACH_OTHER = [
    ("resume", "overwrite"),
    ("private", "start_from"),
    ("private", "validation_size"),
    ("ds_config", "fsdp"),
    ("test_path", "test_size"),
    ("prompt_field", "prompt_template"),
    ("label_columns", "label_field"),
    ("unfreeze", "lora"),
    ("load_in_4bit", "ds_config"),
    *(("streaming", name) for name in ("test_size", "validation_size", "train_ratios", "drop_duplicates")),
]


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

    def with_explicit(self, **changes: Any) -> "Config":
        """Likewise, and as if the user had given them."""
        return self.build(self.settings() | changes, self.explicit | changes.keys(), self.objects)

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
            if options and name in options and name not in self.values_in_use():  # one that the task declares
                return options[name]
            if name not in SETTINGS:
                raise AttributeError(f"There is no setting called {name}.")
            return self.settings()[name]

    @property
    def spec(self) -> TaskSpec:
        return spec_of(self.model.task)

    def settings(self) -> dict[str, Any]:
        """Every setting by its flat name. Those of other tasks are at their defaults."""
        return {name: declared.default for name, declared in SETTINGS.items()} | self.values_in_use()

    def explicit_settings(self) -> dict[str, Any]:
        """What the user gave, from which another process can build the same Config."""
        return {name: value for name, value in self.settings().items() if name in self.explicit}

    def open_defaults(self, rules: Rules | None = None) -> set[str]:
        """The settings that have only their usual value, until a plan fits them to the model and the rows."""
        rules = rules or self.spec.rules
        if rules is None:
            return set()
        names = {"lr"}
        # A rate that the user has found or read somewhere goes with the usual momentum.
        if rules.lowers_momentum and "lr" not in self.explicit and self.optim.optimizer in OPTIMIZERS:
            names.add("adam_betas")
        sets_the_batch = "global_batch_size" in self.explicit or (
            self.batch.global_batch_size is None and self.explicit & {"batch_size_per_device", "grad_accum"}
        )
        if rules.smallest_batch and not (sets_the_batch or self.optim.max_steps or self.data.streaming):
            names |= {"global_batch_size", "num_epochs"}
        return names - self.explicit

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that differ from their default."""
        settings = self.settings()
        return [name for name in names if settings[name] != SETTINGS[name].default]

    def settings_with(self, trait: str) -> dict[str, Any]:
        """This run's settings that were declared with the named argument of `setting`."""
        names = settings_with(trait)
        return {name: value for name, value in self.values_in_use().items() if name in names}

    def run_shaping_settings(self) -> dict[str, Any]:
        return self.settings_with("shapes_run")

    def encoding_settings(self) -> dict[str, Any]:
        values = self.values_in_use()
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

    def values_in_use(self) -> dict[str, Any]:
        """Without the settings of other tasks."""
        values: dict[str, Any] = {}
        for name in groups.SHARED_GROUPS:
            values |= vars(getattr(self, name))
        for group in self.task_groups:
            values |= vars(group)
        return values


def refuse_other_tasks_settings(task: str, values: Mapping[str, Any]) -> None:
    spec = spec_of(task)
    other_groups = [group for group in TASK_GROUPS if group not in spec.groups]
    for name in [*names_in(*other_groups), *spec.refuses]:
        default = SETTINGS[name].default
        if name in values and values[name] not in (default, EARLIER_DEFAULTS.get(name, default)):
            raise UsageError(f"{flag(name)} has no effect with --task {task}. Drop it, or choose another task.")


def check_config(config: Config) -> None:
    settings = config.settings()
    for name, value in settings.items():
        _check_declared_range(name, value)
    _check_further_ranges(config)
    _check_choices("without", config.hardware.without, TECHNIQUES)
    _check_choices("report_to", config.run.report_to, TRACKERS)
    _check_one_number_per_set(config.data)
    _check_text_settings(config.data)
    _check_optimizer(config)
    if config.run.start_from and config.run.output_dir:
        _check_branch(Path(config.run.start_from), Path(config.run.output_dir))
    if config.data.streaming:
        _check_streaming(config)

    for first, second in _EXCLUDE_EACH_OTHER:
        if settings[first] and settings[second]:
            raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one of them.")
    if config.model.load_in_4bit and config.hardware.mx == "fp8":
        raise UsageError("--mx fp8 cannot run the layers of --load-in-4bit. Use --mx bf16, or drop --load-in-4bit.")
    if config.hardware.fsdp and config.hardware.mx in ("fp16", "fp8"):
        raise UsageError(f"--fsdp does not support --mx {config.hardware.mx}. Use --mx bf16, or --ds-config zero3.")
    if config.hardware.sequence_parallel > 1 and "packing" not in config.hardware.techniques:
        raise UsageError("--sequence-parallel needs packed rows. Drop --no-fast-path and --without packing.")
    if config.data.group_by and config.data.split_by != "input":
        raise UsageError("This stored run has a split of its own, which would not follow --group-by. Start a new run.")
    has_test_rows = config.data.test_path or config.data.test_size or config.data.validation_size
    for name in settings_with("needs_test_rows"):
        if settings[name] and not has_test_rows:
            raise UsageError(f"{flag(name)} needs rows to evaluate. Add --test-path or --test-size.")
    spec_of(config.model.task).check(config)


def _check_declared_range(name: str, value: Any) -> None:
    if value is None:
        return
    declared = SETTINGS[name].metadata
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"{flag(name)} is {value}. Give a finite number.")
    if declared["minimum"] is not None and value < declared["minimum"]:
        raise UsageError(f"{flag(name)} is {value}. It must be at least {declared['minimum']}.")
    if declared["is_share"] and value > 1:
        raise UsageError(f"{flag(name)} is {value}. Give a share between 0 and 1.")
    if value == "" or value == [] or (isinstance(value, list) and "" in value):
        raise UsageError(f"{flag(name)} is empty. Give it a value.")


def _check_further_ranges(config: Config) -> None:
    optim, test_size = config.optim, config.data.test_size
    if optim.seed >= 2**32:
        raise UsageError(f"--seed is {optim.seed}. It must be below 2**32.")
    if optim.lr <= 0:
        raise UsageError(f"--lr is {optim.lr}. It must be above 0.")
    if optim.min_lr > optim.lr and "lr" not in config.open_defaults():
        raise UsageError(f"--min-lr {optim.min_lr} is above --lr {optim.lr}. Lower it.")
    if optim.adam_betas and (len(optim.adam_betas) != 2 or not all(0 <= beta < 1 for beta in optim.adam_betas)):
        raise UsageError(f"--adam-betas is {optim.adam_betas}. Give two numbers from 0 to below 1, as in 0.9 0.95.")
    if test_size is not None and not 0 < test_size < 1:
        raise UsageError(f"--test-size is {test_size}. Give a share between 0 and 1, such as 0.1.")
    if config.data.ctx_len == 1:
        raise UsageError("--ctx-len is 1. It must be at least 2, or 0 for the model's limit.")
    if not config.run.max_seconds > 0:
        raise UsageError(f"--max-time is {config.run.max_time}. It must be above 0.")


def _check_optimizer(config: Config) -> None:
    name, hardware = config.optim.optimizer, config.hardware
    if name != "<optimizer>":
        _check_choices("optimizer", [name], OPTIMIZERS)
    elif not ("lr" in config.explicit or config.optim.find_lr):
        raise UsageError("The default rates are AdamW's. With optimizer=, give train() an lr= too.")
    elif constants := config.changed(["adam_betas", "adam_eps"]):
        raise UsageError(f"{flag(constants[0])} does not reach optimizer=. Set it in that function instead.")
    if name != "adamw" and hardware.ds_config:
        raise UsageError(
            f"DeepSpeed flattens all weights, and runs only AdamW. Drop --ds-config, or the optimiser {name}."
        )
    if name not in ("adamw", "muon") and hardware.fsdp:
        raise UsageError(f"--fsdp cannot shard the state of the optimiser {name}. Drop it, or use adamw or muon.")


def _check_branch(checkpoint: Path, output: Path) -> None:
    checkpoint, output = checkpoint.expanduser().resolve(), output.expanduser().resolve()
    parent = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint
    if output.is_relative_to(parent):
        raise UsageError(f"A branch never writes into {parent}, which it starts from. Choose another --output-dir.")


def _check_streaming(config: Config) -> None:
    if not spec_of(config.model.task).streams:
        raise UsageError(f"--task {config.model.task} needs all rows before it starts. Drop --streaming.")
    if not (config.optim.max_steps or config.run.as_test):
        raise UsageError("A stream's length is not known, so --streaming needs --max-steps. Add it.")


def _check_text_settings(data: DataSettings) -> None:
    if data.prompt_template:
        parse_prompt_template(data.prompt_template)
    for condition in data.where or []:
        parse_condition(condition)
    if data.encoding:
        check_encoding(data.encoding)
    if data.chat_date:
        try:
            datetime.date.fromisoformat(data.chat_date)
        except ValueError:
            raise UsageError(f"--chat-date is {data.chat_date}. Write a day as YYYY-MM-DD.") from None


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name} is not known. Give a name such as cp1252, latin-1 or shift_jis.") from None


def _check_choices(name: str, values: list[str] | None, known: tuple[str, ...]) -> None:
    for value in values or []:
        if value not in known:
            raise UsageError(f"{flag(name)} does not know {value}.{suggest(value, known)} Use: {', '.join(known)}.")


def _check_one_number_per_set(data: DataSettings) -> None:
    sets = len(data.train_path or [])
    for name, values, largest, wanted in [
        ("train_weights", data.train_weights, 1e300, "above 0"),
        ("train_ratios", data.train_ratios, 1, "above 0 and up to 1"),
    ]:
        if values and (len(values) != sets or not all(0 < value <= largest for value in values)):
            raise UsageError(f"{flag(name)} needs one number {wanted} for each of the {sets} training sets.")
