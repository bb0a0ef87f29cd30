"""The settings of tasks whose answers can be scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import setting
from trainloop.errors import UsageError, suggest

BUILT_IN = ("exact_match", "f1", "rouge_l", "chrf", "json", "number", "math", "tool_call")
_TAKEN = ("event", "step", "epoch", "perplexity", "generations", "share_stopped", "json_valid", "status", "steps")


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    """Tasks that answer prompts"""

    metrics: list[str] | None = setting(
        None,
        f"Generate an answer to each test row, and score it: {', '.join(BUILT_IN)}, or file.py:function.",
        needs_test_rows=True,
        names_code=True,
    )

    def __post_init__(self) -> None:
        for metric in self.metrics or []:
            name = metric_name(metric)
            if ":" not in metric and metric not in BUILT_IN:
                raise UsageError(
                    f"--metrics does not know {metric}.{suggest(metric, BUILT_IN)} "
                    f"Use {', '.join(BUILT_IN)}, or file.py:function for your own."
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
    return {"metrics": [name]} if name in BUILT_IN else {}
