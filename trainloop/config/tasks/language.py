"""The settings of --task lm, translation and distill, and of a task that the user wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainloop.config.defaults import SUPERVISED
from trainloop.config.groups import CHAT_SETTINGS
from trainloop.config.setting import flag, is_code, setting
from trainloop.config.tasks.shared import (
    AnswerSettings,
    CompletionSettings,
    ReferenceSettings,
    SamplingSettings,
    Settings,
    TaskSpec,
    implied_metrics,
)
from trainloop.errors import UsageError

# Shared settings for the row formats of this task, which not every built-in task reads.
ANSWER_SETTINGS = ("completion_field", "train_on", "long_rows")
ROW_FORMAT_SETTINGS = ("prompt_field", "prompt_template", *ANSWER_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings:
    """Tasks that report a perplexity"""

    stop_perplexity: float = setting(
        0.0, "Stop after an evaluation below this; 0 is off.", minimum=0, needs_test_rows=True, stops_below="perplexity"
    )


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """--task lm and --task translation"""

    replay: bool = setting(False, "Forget less: add a few general rows, which the model writes first.", shapes_run=True)


@dataclass(frozen=True, kw_only=True)
class OwnLossSettings:
    """--task lm"""

    loss: list[str] | None = setting(
        None, "Train on this instead of the summed cross-entropy, as file.py:function.", names_code=True
    )

    def __post_init__(self) -> None:
        if self.loss and (len(self.loss) > 1 or not is_code(self.loss[0])):
            raise UsageError(f"--loss is {' '.join(self.loss)}. Give one function, as file.py:function.")


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """Images, in --task lm"""

    image_folder: str | None = setting(None, "Where relative paths of images start. Default: the data file's folder.")
    processor_kwargs: dict[str, Any] | None = setting(
        None, 'Settings for the model\'s processor, such as {"do_image_splitting": false}.', encodes=True
    )
    train_tower: bool = setting(False, "Also train the image tower, in full or with the adapter.", shapes_run=True)
    with_images: bool = setting(False, "Load the image tower too. Default: if a row has an image.", shapes_run=True)


class LanguageModellingSpec(TaskSpec):
    streams = True
    groups = (PerplexitySettings, AnswerSettings, ImageSettings, ReplaySettings, OwnLossSettings)
    training_only = (ReplaySettings, OwnLossSettings)
    rules = SUPERVISED

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return implied_metrics(given)


@dataclass(frozen=True, kw_only=True)
class TranslationSettings:
    """--task translation"""

    prompt_format: Literal["smugri_mt", "smugri_lid", "raw", "rawlines", "alpaca"] = setting(
        "smugri_mt", "How a row becomes text. The two smugri formats train alike.", encodes=True
    )
    loss_on: Literal["all", "target"] = setting(
        "all", "Score every token, or only the target's.", encodes=True, defines_score=True
    )
    num_beams: int = setting(
        4, "Beams when translating the test rows; 1 is greedy.", minimum=1, shapes_run=True, defines_score=True
    )


class TranslationSpec(TaskSpec):
    groups = (PerplexitySettings, TranslationSettings, ReplaySettings)
    training_only = (ReplaySettings,)
    refuses = (*ROW_FORMAT_SETTINGS, *CHAT_SETTINGS)
    unused = ("chat_template",)
    rules = SUPERVISED

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            "global_batch_size": 1024,
            "batch_size_per_device": 4,
            "num_epochs": 4,
            "warmup_steps": 0,
            "save_steps": 100,
            "num_checkpoints_to_keep": 10,
            "max_new_tokens": 256,
        }
        if given.get("prompt_format") == "raw":
            defaults["text_rows"] = "file"
        return defaults

    def check(self, config: Settings) -> None:
        settings = config.own(TranslationSettings)
        if settings.loss_on == "target" and settings.prompt_format in ("raw", "rawlines"):
            raise UsageError(f"--prompt-format {settings.prompt_format} has no target. Drop --loss-on target.")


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
    streams = True
    groups = (DistillationSettings, SamplingSettings, CompletionSettings, PerplexitySettings, AnswerSettings)
    refuses = ("sequence_parallel",)
    rules = SUPERVISED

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


class OwnTaskSpec(TaskSpec):
    """Such a task may read any shared setting, so none is refused."""

    streams = True
    groups = (
        PerplexitySettings,
        AnswerSettings,
        ImageSettings,
        ReferenceSettings,
        SamplingSettings,
        CompletionSettings,
    )

    def ignores(self, config: Settings) -> list[str]:
        return []
