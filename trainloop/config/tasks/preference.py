"""The settings of --task grouped-preference, dpo, kto and reward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.defaults import PREFERENCES, REWARD
from trainloop.config.setting import setting
from trainloop.config.tasks.language import ANSWER_SETTINGS
from trainloop.config.tasks.shared import (
    AnswerSettings,
    CompletionSettings,
    DropoutSettings,
    LabelSettings,
    LossSettings,
    ReferenceSettings,
    Settings,
    TaskSpec,
    implied_metrics,
)
from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings:
    """--task grouped-preference and --task dpo; the length also for --task reward"""

    max_prompt_length: int | None = setting(
        None,
        "Cut longer prompts at their start. Default: prompts stay whole.",
        minimum=2,
        encodes=True,
        defines_score=True,
    )
    drop_flat_groups: bool = setting(False, "Leave out training groups whose rewards are all equal.", shapes_run=True)


class GroupedPreferenceSpec(TaskSpec):
    groups = (ReferenceSettings, PreferenceSettings, DropoutSettings, CompletionSettings, AnswerSettings)
    refuses = ANSWER_SETTINGS
    rules = PREFERENCES

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"max_new_tokens": 256}
        if given.get("test_path") or given.get("test_size"):
            defaults["num_samples"] = 50
        return defaults | implied_metrics(given)

    def ignores(self, config: Settings) -> list[str]:
        ignored = [*super().ignores(config), "text_rows"]
        if not config.own(ReferenceSettings).kl_beta:
            ignored.append("reference_model")
        return ignored


class DirectPreferenceSpec(TaskSpec):
    streams = True
    groups = (ReferenceSettings, PreferenceSettings, DropoutSettings, CompletionSettings, AnswerSettings, LossSettings)
    refuses = (*ANSWER_SETTINGS, "drop_flat_groups")
    unused = ("text_rows",)
    rules = PREFERENCES

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"kl_beta": 0.1} | implied_metrics(given)

    def check(self, config: Settings) -> None:
        config.own(LossSettings).check("sigmoid", "ipo")
        if not config.own(ReferenceSettings).kl_beta:
            raise UsageError("With --kl-beta 0, DPO's loss is a constant. Give a number above 0, such as 0.1.")


@dataclass(frozen=True, kw_only=True)
class KtoSettings:
    """--task kto"""

    desirable_weight: float | None = setting(
        None,
        "Of a good answer. Default: so that both classes weigh the same.",
        minimum=1e-9,
        shapes_run=True,
        defines_score=True,
    )
    undesirable_weight: float | None = setting(
        None, "Of a bad answer.", minimum=1e-9, shapes_run=True, defines_score=True
    )


class KtoSpec(TaskSpec):
    groups = (
        ReferenceSettings,
        PreferenceSettings,
        KtoSettings,
        LabelSettings,
        DropoutSettings,
        CompletionSettings,
        AnswerSettings,
    )
    refuses = (*(name for name in ANSWER_SETTINGS if name != "completion_field"), "drop_flat_groups")
    unused = ("text_rows",)
    rules = PREFERENCES

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"kl_beta": 0.1} | implied_metrics(given)

    def check(self, config: Settings) -> None:
        if not config.own(ReferenceSettings).kl_beta:
            raise UsageError("With --kl-beta 0, KTO's loss is a constant. Give a number above 0, such as 0.1.")
        names = config.own(LabelSettings).label_names
        if names and (len(names) != 2 or names[0] == names[1]):
            raise UsageError("--label-names needs two labels here: that of a bad answer, and then that of a good one.")


class RewardSpec(TaskSpec):
    streams = True
    groups = (PreferenceSettings, DropoutSettings, CompletionSettings)
    refuses = (*ANSWER_SETTINGS, "drop_flat_groups", "sequence_parallel", "num_samples")
    unused = ("text_rows", "max_new_tokens", "router_aux_loss_coef")
    rules = REWARD
