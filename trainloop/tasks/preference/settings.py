"""The settings of --task grouped-preference and --task dpo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainloop.config.setting import setting
from trainloop.config.task_spec import TaskSpec
from trainloop.errors import UsageError
from trainloop.tasks.answers.settings import AnswerSettings, implied_metrics
from trainloop.tasks.lm.settings import ANSWER_SETTINGS
from trainloop.tasks.sampling.settings import CompletionSettings

if TYPE_CHECKING:
    from trainloop.config.config import Config


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings:
    """--task grouped-preference and --task dpo; the reference also for --task grpo, and the length for --task reward"""

    kl_beta: float = setting(
        0.0, "The pull towards the reference model; 0.1 for dpo.", minimum=0, shapes_run=True, defines_score=True
    )
    reference_model: str | None = setting(
        None, "A model or an adapter. Default: where the run starts, with any --init-adapter.", names_model=True
    )
    max_prompt_length: int | None = setting(
        None, "Cut longer prompts at their start. Default: prompts stay whole.", minimum=2, encodes=True
    )
    drop_flat_groups: bool = setting(False, "Leave out training groups whose rewards are all equal.", shapes_run=True)


@dataclass(frozen=True, kw_only=True)
class DropoutSettings:
    """Preferences, --task grpo, classification and link-prediction"""

    disable_dropout: bool = setting(True, "Switch off all dropout, LoRA's too.", shapes_run=True)


class GroupedPreferenceSpec(TaskSpec):
    class_path = "trainloop.tasks.preference.grouped:GroupedPreference"
    groups = (PreferenceSettings, DropoutSettings, CompletionSettings)
    refuses = ANSWER_SETTINGS

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"max_new_tokens": 256}
        if given.get("test_path") or given.get("test_size"):
            defaults["num_samples"] = 50
        return defaults

    def ignores(self, config: "Config") -> list[str]:
        ignored = [*super().ignores(config), "text_rows"]
        if not config.own(PreferenceSettings).kl_beta:
            ignored.append("reference_model")
        return ignored


class DirectPreferenceSpec(TaskSpec):
    class_path = "trainloop.tasks.preference.dpo:DirectPreference"
    groups = (PreferenceSettings, DropoutSettings, CompletionSettings, AnswerSettings)
    refuses = (*ANSWER_SETTINGS, "drop_flat_groups")

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"kl_beta": 0.1} | implied_metrics(given)

    def check(self, config: "Config") -> None:
        if not config.own(PreferenceSettings).kl_beta:
            raise UsageError("With --kl-beta 0, DPO's loss is a constant. Give a number above 0, such as 0.1.")

    def ignores(self, config: "Config") -> list[str]:
        return [*super().ignores(config), "text_rows"]
