"""The settings of --task translation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainloop.config.groups import CHAT_SETTINGS
from trainloop.config.setting import setting
from trainloop.config.task_spec import Settings, TaskSpec
from trainloop.errors import UsageError
from trainloop.tasks.lm.settings import ROW_FORMAT_SETTINGS, PerplexitySettings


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
    class_path = "trainloop.tasks.translation.task:Translation"
    groups = (PerplexitySettings, TranslationSettings)
    refuses = (*ROW_FORMAT_SETTINGS, *CHAT_SETTINGS)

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
        if not given.get("lora"):
            defaults["lr"] = 1.5e-5
        if given.get("prompt_format") == "raw":
            defaults["text_rows"] = "file"
        return defaults

    def check(self, config: Settings) -> None:
        settings = config.own(TranslationSettings)
        if settings.loss_on == "target" and settings.prompt_format in ("raw", "rawlines"):
            raise UsageError(f"--prompt-format {settings.prompt_format} has no target. Drop --loss-on target.")

    def ignores(self, config: Settings) -> list[str]:
        return [*super().ignores(config), "chat_template"]
