"""The settings of tasks that sample, or that limit an answer's length."""

from dataclasses import dataclass

from trainloop.config.setting import setting


@dataclass(frozen=True, kw_only=True)
class CompletionSettings:
    """Preferences, --task grpo and --task distill"""

    max_completion_length: int = setting(1024, "Longer answers are cut at their end.", minimum=1, encodes=True)


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """--task grpo and --task distill"""

    temperature: float = setting(1.0, "At which the model's own answers are sampled.", minimum=0.01, shapes_run=True)
