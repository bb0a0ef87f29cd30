"""The settings of --task grpo."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import regex

from trainloop.config.defaults import GRPO
from trainloop.config.setting import PATTERN, flag, is_code, setting
from trainloop.config.tasks.shared import (
    AnswerSettings,
    CompletionSettings,
    DropoutSettings,
    LossSettings,
    ReferenceSettings,
    SamplingSettings,
    Settings,
    TaskSpec,
    implied_metrics,
)
from trainloop.errors import UsageError, suggest

WITH_A_REFERENCE = ("number", "math", "exact_match", "json")  # as a text
BUILT_IN = (*WITH_A_REFERENCE, "json_valid", "tool_call")
ROLLOUTS = "rollouts"


@dataclass(frozen=True, kw_only=True)
class GrpoSettings:
    """--task grpo"""

    reward: list[str] | None = setting(
        None,
        f"What scores an answer: a run of --task reward, file.py:function, {', '.join(BUILT_IN)}, or {PATTERN}REGEX.",
        names_code=True,
        defines_score=True,
    )
    reward_weights: list[float] | None = setting(
        None, "One for each reward. Default: 1.", shapes_run=True, defines_score=True
    )
    reward_format: Literal["auto", "messages"] = setting(
        "auto",
        "What functions get as prompts and completions. auto is text for a text prompt.",
        shapes_run=True,
        defines_score=True,
    )
    num_generations: int = setting(8, "Answers to sample for each prompt.", minimum=2, shapes_run=True)
    scale_rewards: bool = setting(True, "Divide advantages by their group's standard deviation.", shapes_run=True)
    mask_truncated_completions: bool = setting(False, "Do not train on answers that were cut off.", shapes_run=True)
    keep_rollouts: bool = setting(True, f"Write every episode into OUT/{ROLLOUTS}.")


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """--task grpo with tools"""

    tools: list[str] | None = setting(
        None, "Functions that the model may call, as file.py:function.", names_code=True, defines_score=True
    )
    environment: list[str] | None = setting(
        None, "A class with reset() and tools as methods, as file.py:Class.", names_code=True, defines_score=True
    )
    max_turns: int = setting(10, "The most answers in one episode.", minimum=1, shapes_run=True, defines_score=True)
    tool_timeout: float = setting(
        60.0, "Seconds after which a call counts as failed.", minimum=0.001, defines_score=True
    )
    parallel_tools: bool = setting(
        True, "false runs all calls in the main thread, without --tool-timeout.", defines_score=True
    )

    def __post_init__(self) -> None:
        for name in ("tools", "environment"):
            for value in getattr(self, name) or []:
                if not is_code(value):
                    raise UsageError(f"{flag(name)} {value} names no code. Write it as file.py:name.")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)


class GrpoSpec(TaskSpec):
    groups = (
        GrpoSettings,
        ToolSettings,
        LossSettings,
        SamplingSettings,
        CompletionSettings,
        ReferenceSettings,
        DropoutSettings,
        AnswerSettings,
    )
    refuses = ("train_on", "long_rows", "sequence_parallel")
    rules = GRPO
    files = (ROLLOUTS,)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        has_tools = given.get("tools") or given.get("environment")
        defaults = {"max_completion_length": 1024 if has_tools else 256}
        return defaults | implied_metrics(given)

    def check(self, config: Settings) -> None:
        config.own(LossSettings).check("dapo", "dr_grpo")
        settings = config.own(GrpoSettings)
        for reward in settings.reward or []:
            if reward.startswith(PATTERN):
                _check_pattern(reward.removeprefix(PATTERN))
            elif not (is_code(reward) or is_reward_model(reward) or reward in BUILT_IN):
                raise UsageError(
                    f"--reward does not know {reward}.{suggest(reward, BUILT_IN)} "
                    f"Use {', '.join(BUILT_IN)}, {PATTERN}REGEX, a reward model's folder, or file.py:function."
                )
        weights, count = settings.reward_weights, len(settings.reward or [])
        if weights and count and (len(weights) != count or not all(map(math.isfinite, weights))):
            raise UsageError(f"--reward-weights needs one finite number for each of the {count} rewards.")

    def outputs(self, config: Settings) -> list[str]:
        return [ROLLOUTS] if config.own(GrpoSettings).keep_rollouts else []

    def ignores(self, config: Settings) -> list[str]:
        ignored = [*super().ignores(config), "max_new_tokens"]
        if not config.own(ToolSettings).has_tools:
            ignored += ["max_turns", "tool_timeout", "parallel_tools"]
        return ignored if config.own(ReferenceSettings).kl_beta else [*ignored, "reference_model"]


def is_reward_model(reward: str) -> bool:
    """A folder, or a name on the hub."""
    if reward in BUILT_IN or reward.startswith(PATTERN) or is_code(reward):
        return False
    return "/" in reward or Path(reward).is_dir()


def _check_pattern(pattern: str) -> None:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise UsageError(f"--reward {PATTERN}{pattern} is no regular expression: {error}. Correct it.") from None
