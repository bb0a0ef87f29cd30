"""What a task says about its settings, and the settings that several tasks have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from trainloop.config import groups
from trainloop.config.defaults import OWN_TASK, Rules
from trainloop.config.setting import setting
from trainloop.errors import UsageError, suggest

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
    """A task's settings, with their defaults and checks. All this is known before torch is imported."""

    groups: tuple[type, ...] = ()  # the settings that only this task reads
    training_only: tuple[type, ...] = ()  # those groups that `trainloop evaluate` leaves out
    refuses: tuple[str, ...] = ()  # shared settings that ask for something it cannot do
    unused: tuple[str, ...] = ()  # shared settings that do nothing here, whatever the others are
    streams = False  # whether it can train without seeing all rows first
    rules: Rules | None = OWN_TASK  # None if `defaults` gives one rate for all models
    files: tuple[str, ...] = ()  # what it may write into the output folder; only --overwrite deletes them

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its own defaults for shared settings, knowing those that the user has `given`."""
        return {}

    def check(self, config: Settings) -> None:
        """Raise UsageError for settings that do not fit together."""

    def ignores(self, config: Settings) -> list[str]:
        """Shared settings that do nothing here. They get a warning, since stored configs may hold them."""
        return ["task_options", *self.unused]

    def outputs(self, config: Settings) -> list[str]:
        """Those of `files` that it writes under these settings."""
        return list(self.files)


@dataclass(frozen=True, kw_only=True)
class CompletionSettings:
    """Preferences, --task grpo and --task distill"""

    max_completion_length: int = setting(
        1024, "Longer answers are cut at their end.", minimum=1, encodes=True, defines_score=True
    )


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """--task grpo and --task distill"""

    temperature: float = setting(1.0, "At which the model's own answers are sampled.", minimum=0.01, shapes_run=True)
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens that add up to this.", minimum=0.01, is_share=True, shapes_run=True
    )


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings:
    """Tasks with a reference model: preferences, --task grpo, and your own"""

    kl_beta: float = setting(
        0.0, "The pull towards the reference model; 0.1 for dpo.", minimum=0, shapes_run=True, defines_score=True
    )
    reference_model: str | None = setting(
        None,
        "A model or an adapter. Default: where the run starts, with any --init-adapter.",
        names_model=True,
        defines_score=True,
    )
    reference_has_adapter: bool = setting(
        True, "Whether the default reference includes --init-adapter.", is_flag=False, shapes_run=True
    )


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """--task grpo and --task dpo"""

    loss_type: str | None = setting(
        None, "dapo or dr_grpo for grpo, and sigmoid or ipo for dpo.", shapes_run=True, defines_score=True
    )

    def check(self, *known: str) -> None:
        """The first is the default."""
        if self.loss_type not in (None, *known):
            raise UsageError(f"--loss-type is {self.loss_type}. This task has {' and '.join(known)}; choose one.")


@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    """--task classification and --task kto"""

    label_field: str | None = setting(
        None, "The label's column. Default: label, or labels or kto_tag.", encodes=True, defines_score=True
    )
    label_names: list[str] | None = setting(
        None,
        "The classes, in the order of the model's outputs. Default: the training rows', sorted. "
        "For kto, the label of a bad answer and that of a good one.",
        shapes_run=True,
    )


@dataclass(frozen=True, kw_only=True)
class DropoutSettings:
    """Preferences, --task grpo, classification and link-prediction"""

    disable_dropout: bool = setting(True, "Switch off all dropout, LoRA's too.", shapes_run=True)


BUILT_IN_METRICS = ("exact_match", "f1", "rouge_l", "chrf", "json", "number", "math", "tool_call")
_TAKEN = ("event", "step", "epoch", "perplexity", "generations", "share_stopped", "json_valid", "status", "steps")


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    """Tasks that answer prompts"""

    metrics: list[str] | None = setting(
        None,
        f"Generate an answer to each test row, and score it: {', '.join(BUILT_IN_METRICS)}, or file.py:function.",
        needs_test_rows=True,
        names_code=True,
    )

    def __post_init__(self) -> None:
        for metric in self.metrics or []:
            name = metric_name(metric)
            if ":" not in metric and metric not in BUILT_IN_METRICS:
                raise UsageError(
                    f"--metrics does not know {metric}.{suggest(metric, BUILT_IN_METRICS)} "
                    f"Use {', '.join(BUILT_IN_METRICS)}, or file.py:function for your own."
                )
            if name in _TAKEN or name.startswith("eval_"):
                raise UsageError(f"--metrics {metric} has the name of another result. Rename the function.")
            if list(map(metric_name, self.metrics or [])).count(name) > 1:
                raise UsageError(f"--metrics names {name} twice. Drop one, or rename your function.")


def metric_name(metric: str) -> str:
    """The name under which its results appear."""
    return metric.rpartition(":")[2]


def split_direction(best_metric: str) -> tuple[str, bool | None]:
    """The name in --best-metric and, if it says so as in min:wer, whether higher is better."""
    direction, _, name = best_metric.partition(":")
    if name and direction in ("min", "max"):
        return name, direction == "max"
    return best_metric, None


def implied_metrics(given: Mapping[str, Any]) -> dict[str, Any]:
    """A default for --metrics: the one that --best-metric names."""
    name, _ = split_direction(given.get("best_metric") or "")
    name = name.rpartition("/")[2].removesuffix("_valid")
    return {"metrics": [name]} if name in BUILT_IN_METRICS else {}
