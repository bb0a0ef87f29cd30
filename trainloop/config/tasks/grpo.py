"""The settings of --task grpo."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import regex

from trainloop.config.defaults import GRPO
from trainloop.config.setting import PATTERN, flag, is_code, names_in, setting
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
BUILT_IN = (*WITH_A_REFERENCE, "json_valid", "tool_call", "judge")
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


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    """A judge, for `trainloop compare` and --reward judge"""

    # None shapes the run, so that no export holds them. A resume compares the judge by its identity.
    judge: str | None = setting(None, "A chat model, a run of --task reward, or a model's name at --judge-url.")
    judge_url: str | None = setting(None, "An OpenAI-style server, as http://HOST/v1. Key: $TRAINLOOP_JUDGE_KEY.")
    judge_prompt: str | None = setting(None, "A text file that says what makes an answer good.")
    judge_concurrency: int = setting(8, "The most questions that the judge works on at once.", minimum=1)
    judge_options: dict[str, Any] | None = setting(
        None, "Fields for each request to the judge. Default: temperature 0 and max_tokens 2048."
    )

    def __post_init__(self) -> None:
        if not self.judge and (self.judge_url or self.judge_prompt or self.judge_options):
            raise UsageError("--judge-url, --judge-prompt and --judge-options need a model. Name it with --judge.")
        if self.judge_url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", self.judge_url):
            raise UsageError(
                "--judge-url must have the form http://HOST/v1. It is stored with the run, so it may hold no "
                "password or query. Give a key in TRAINLOOP_JUDGE_KEY."
            )
        if taken := (self.judge_options or {}).keys() & {"model", "messages", "stream"}:
            raise UsageError(f"--judge-options cannot set {min(taken)}. Drop it.")
        limit = (self.judge_options or {}).get("max_tokens")
        if limit is not None and not (type(limit) is int and limit > 0):
            raise UsageError(f"max_tokens in --judge-options is {limit!r}. Give a whole number above 0, or null.")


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
        JudgeSettings,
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
        if "judge" not in (config.own(GrpoSettings).reward or []):
            ignored += names_in(JudgeSettings)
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
