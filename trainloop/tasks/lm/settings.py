"""The settings of --task lm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import setting
from trainloop.config.task_spec import TaskSpec
from trainloop.grading.settings import AnswerSettings, implied_metrics

# Shared settings for the row formats of this task, which not every built-in task reads.
ANSWER_SETTINGS = ("completion_field", "train_on", "long_rows", "split_prompts")
ROW_FORMAT_SETTINGS = ("prompt_field", "prompt_template", *ANSWER_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings:
    """Tasks that report a perplexity"""

    stop_perplexity: float = setting(
        0.0, "Stop after an evaluation below this; 0 is off.", minimum=0, needs_test_rows=True, stops_below="perplexity"
    )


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
    class_path = "trainloop.tasks.lm.task:LanguageModelling"
    streams = True
    groups = (PerplexitySettings, AnswerSettings, ImageSettings)

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return implied_metrics(given) | ({} if given.get("lora") else {"lr": 1.5e-5})
