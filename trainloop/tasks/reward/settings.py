"""The settings of --task reward."""

from collections.abc import Mapping
from typing import Any

from trainloop.config.task_spec import Settings, TaskSpec
from trainloop.tasks.lm.settings import ANSWER_SETTINGS
from trainloop.tasks.preference.settings import PreferenceSettings
from trainloop.tasks.shared_settings import CompletionSettings, DropoutSettings


class RewardSpec(TaskSpec):
    class_path = "trainloop.tasks.reward.task:RewardModelling"
    streams = True
    groups = (PreferenceSettings, DropoutSettings, CompletionSettings)
    refuses = (*ANSWER_SETTINGS, "drop_flat_groups", "sequence_parallel", "num_samples")

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"lr": 2e-4 if given.get("lora") else 1e-5}

    def ignores(self, config: Settings) -> list[str]:
        return [*super().ignores(config), "text_rows", "max_new_tokens", "router_aux_loss_coef"]
