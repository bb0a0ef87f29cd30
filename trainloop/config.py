"""All settings of a run, checked against each other. Imports no torch, so that --help and typos answer at once."""

import glob
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trainloop import settings as shared
from trainloop import task_settings as own
from trainloop.errors import UsageError, suggest
from trainloop.settings import ENCODING_SETTINGS, TECHNIQUES, TRACKERS, flag
from trainloop.task_settings import TASK_GROUPS, TASKS, names_in


@dataclass(kw_only=True)
class Config(
    own.ContextSettings,
    own.PrivacySettings,
    own.LinkSettings,
    own.PreferenceSettings,
    own.TranslationSettings,
    shared.RunSettings,
    shared.HardwareSettings,
    shared.OptimizerSettings,
    shared.BatchSettings,
    shared.DataSettings,
    shared.ModelSettings,
):
    """All settings under their flat names. Start-up replaces each automatic one with its value."""

    explicit: frozenset[str] = frozenset()  # the names that the user set

    def __post_init__(self) -> None:
        self.lora = self.lora or self.lora_config is not None or self.init_adapter is not None or self.load_in_4bit
        self._check_ranges()
        self._check_task_settings()
        for first, second in [
            *[("resume", "overwrite"), ("ds_config", "fsdp"), ("test_path", "test_size"), ("unfreeze", "lora")],
            *[("load_in_4bit", "fsdp"), ("load_in_4bit", "ds_config"), ("compile", "no_fast_path")],
        ]:
            if getattr(self, first) and getattr(self, second):
                raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one of them.")
        for name, known in [("without", TECHNIQUES), ("report_to", TRACKERS)]:
            for value in set(getattr(self, name) or []) - set(known):
                raise UsageError(f"{flag(name)} does not know {value}.{suggest(value, known)} Use: {', '.join(known)}.")
        for name in ("stop_perplexity", "patience", "export_best", "num_samples", "train_pools"):
            if getattr(self, name) and not (self.test_path or self.test_size):
                raise UsageError(f"{flag(name)} needs rows to evaluate. Add --test-path or --test-size.")
        for name, most, wanted in [("train_weights", 1e300, "above 0"), ("train_ratios", 1, "above 0 and up to 1")]:
            sets = len(self.train_path)
            values = getattr(self, name) or [1] * sets
            if len(values) != sets or not all(0 < value <= most for value in values):
                raise UsageError(f"{flag(name)} needs one number {wanted} for each of the {sets} training sets.")

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that differ from their default."""
        return [name for name in names if getattr(self, name) != SETTINGS[name].default]

    def own_settings(self) -> list[str]:
        """The names that only this task reads."""
        return names_in(*TASKS[self.task].groups) if self.task in TASKS else []

    def _foreign_settings(self) -> list[str]:
        return [name for name in names_in(*TASK_GROUPS) if name not in self.own_settings()]

    def _check_task_settings(self) -> None:
        if self.task not in TASKS and ":" not in self.task:
            return  # a typo, which is reported when the task is looked for
        for name in self.changed([*self._foreign_settings(), *(TASKS[self.task].unused if self.task in TASKS else ())]):
            raise UsageError(f"{flag(name)} has no effect with --task {self.task}. Drop it, or choose another task.")
        for name in [] if self.private else self.changed(names_in(own.PrivacySettings)):
            raise UsageError(f"{flag(name)} has no effect without --private. Add that, or drop it.")

    def settle_global_batch_size(self, world_size: int) -> None:
        self.global_batch_size = self.global_batch_size or self.batch_size_per_device * self.grad_accum * world_size

    def _check_ranges(self) -> None:
        for name, declared in SETTINGS.items():
            value, minimum = getattr(self, name), declared.metadata["minimum"]
            if isinstance(value, float) and not math.isfinite(value):
                raise UsageError(f"{flag(name)} is {value}. Give a finite number.")
            if value is not None and minimum is not None and value < minimum:
                raise UsageError(f"{flag(name)} is {value}. It must be at least {minimum}.")
            if value == "" or value == [] or (isinstance(value, list) and "" in value):
                raise UsageError(f"{flag(name)} is empty. Give it a value.")
        if self.seed >= 2**32:
            raise UsageError(f"--seed is {self.seed}. It must be below 2**32.")
        if self.peak_lr <= 0:
            raise UsageError(f"--lr is {self.lr}. It must be above 0.")
        if self.min_lr > self.peak_lr:
            raise UsageError(f"--min-lr {self.min_lr} is above --lr {self.peak_lr}. Lower it.")
        if self.test_size is not None and not 0 < self.test_size < 1:
            raise UsageError(f"--test-size is {self.test_size}. Give a share between 0 and 1, such as 0.1.")
        for name in ("warmup_ratio", "repeat_prob", "delta"):
            if (getattr(self, name) or 0) > 1:
                raise UsageError(f"{flag(name)} is {getattr(self, name)}. Give a share between 0 and 1.")
        if not self.max_seconds > 0:
            raise UsageError(f"--max-time is {self.max_time}. It must be above 0.")

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-4 if self.lora else 5e-6

    def warmup(self, total_steps: int) -> int:
        return self.warmup_steps if self.warmup_ratio is None else round(self.warmup_ratio * total_steps)

    def rows_to_evaluate(self, available: int) -> int:
        smoke_test = self.eval_batch_size_per_device if self.as_test else available
        return min(available, smoke_test, self.max_test_rows or available)

    @property
    def techniques(self) -> frozenset[str]:
        wanted = {*TECHNIQUES, *["compile"] * self.compile} - set(self.without or [])
        return frozenset() if self.no_fast_path else frozenset(wanted)

    @property
    def max_seconds(self) -> float:
        if self.max_time is None:
            return math.inf
        text, units = str(self.max_time), {"s": 1, "m": 60, "h": 3600, "d": 86400}
        try:
            if text[-1] in units:
                return float(text[:-1]) * units[text[-1]]
            if ":" in text:
                hours, minutes, seconds = map(float, text.split(":"))
                return 3600 * hours + 60 * minutes + seconds
            return float(text)
        except ValueError:
            raise UsageError(f"--max-time is {text!r}. Write seconds, 90m, 12h, 2d or HH:MM:SS.") from None

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def run_shaping_settings(self) -> dict[str, Any]:
        settings = self.settings() | {"lr": self.peak_lr}
        names = [name for name in settings if name not in self._foreign_settings()]
        return {name: settings[name] for name in names if SETTINGS[name].metadata["shapes_run"]}

    def encoding_settings(self) -> dict[str, Any]:
        names = [*ENCODING_SETTINGS, *(name for name in self.own_settings() if SETTINGS[name].metadata["encodes"])]
        return {name: getattr(self, name) for name in names}

    def repeatable_settings(self) -> dict[str, Any]:
        """The settings in a form that repeats this run from any directory."""
        once = {"resume": False, "overwrite": False, "allow_changes": False}
        return with_absolute_paths(self.settings() | {"lr": self.peak_lr} | once)


GROUPS = (*shared.SHARED_GROUPS, *TASK_GROUPS)
SETTINGS = {declared.name: declared for group in GROUPS for declared in fields(group)}


def split_name(spec: str) -> tuple[str, str]:
    """A data set's name and location, from NAME=PATH or from the path alone."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", spec)
    if named and not Path(spec).exists():
        return named[1], named[2]
    return re.sub(r"[^\w.-]+", "_", Path(spec).name.partition(".")[0]).strip("_") or "data", spec


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Hub names and presets stay as they are."""

    def absolute(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return [absolute(name, item) for item in value] if isinstance(value, list) else value
        location = (
            value.rpartition(":")[0] if name == "task" else split_name(value)[1] if name.endswith("_path") else value
        )
        path = Path(location).expanduser()
        is_local = path.is_file() if name == "task" else name.endswith("_dir") or path.exists() or glob.glob(str(path))  # noqa: PTH207
        before, _, after = value.rpartition(location) if is_local else ("", "", "")
        return f"{before}{path.absolute()}{after}" if is_local else value

    endings = (
        "model_name",
        "task",
        "init_adapter",
        "init_hypernetwork",
        "chat_template",
        "_model",
        "_path",
        "_config",
        "_dir",
    )
    return {name: absolute(name, value) if name.endswith(endings) else value for name, value in settings.items()}


def find_preset(folder: str, name: str) -> Path:
    """The file called `name` or, failing that, the packaged preset of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    presets = {preset.stem: preset for preset in sorted((Path(__file__).parent / folder).glob("*.json"))}
    if path.stem in presets and path.parent in (Path(), Path(folder)):
        return presets[path.stem]
    raise UsageError(f"{name} is neither a file nor a preset.{suggest(name, presets)} Presets: {', '.join(presets)}.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Correct the file.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object, {{...}}.")
    return content
