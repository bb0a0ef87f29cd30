"""The settings of --task distill."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import flag, setting
from trainloop.config.task_spec import Settings, TaskSpec
from trainloop.errors import UsageError
from trainloop.grading.settings import AnswerSettings, implied_metrics
from trainloop.tasks.lm.settings import PerplexitySettings
from trainloop.tasks.shared_settings import CompletionSettings, SamplingSettings


@dataclass(frozen=True, kw_only=True)
class DistillationSettings:
    """--task distill"""

    teacher: str | None = setting(
        None, "The model to learn from. It must have the same tokenizer.", names_model=True, defines_score=True
    )
    distill_temperature: float = setting(
        1.0, "Softens both models' probabilities.", minimum=0.01, shapes_run=True, defines_score=True
    )
    reverse_kl: bool = setting(False, "Minimise KL(student || teacher) instead.", shapes_run=True, defines_score=True)
    label_weight: float = setting(
        0.0,
        "The share of the loss that is cross-entropy on the rows' labels.",
        minimum=0,
        is_share=True,
        shapes_run=True,
        defines_score=True,
    )
    on_policy: bool = setting(False, "Train on the student's own answers to the rows' prompts.", shapes_run=True)


class DistillationSpec(TaskSpec):
    class_path = "trainloop.tasks.distill.task:Distillation"
    streams = True
    groups = (DistillationSettings, SamplingSettings, CompletionSettings, PerplexitySettings, AnswerSettings)
    refuses = ("sequence_parallel",)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return implied_metrics(given) | ({"max_completion_length": 256} if given.get("on_policy") else {})

    def check(self, config: Settings) -> None:
        settings = config.own(DistillationSettings)
        if settings.on_policy and settings.label_weight:
            raise UsageError("With --on-policy the rows' own labels are not trained on. Drop --label-weight.")
        if not settings.on_policy and (given := config.changed(["temperature", "max_completion_length"])):
            raise UsageError(
                f"{flag(given[0])} is for sampling, and has no effect without --on-policy. "
                "--distill-temperature is that of the loss."
            )
