"""The settings of --task embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import setting
from trainloop.config.task_spec import Settings, TaskSpec
from trainloop.errors import UsageError
from trainloop.tasks.links.settings import EncoderSettings, LinkPredictionSpec
from trainloop.tasks.shared_settings import DropoutSettings


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    """--task embedding"""

    negative_field: list[str] | None = setting(
        None,
        "The columns of hard negatives. Default: negative, negative_1, neg and the like.",
        encodes=True,
        defines_score=True,
    )
    query_prompt: str | None = setting(None, "Put before each query. Default: the model's own.", encodes=True)
    document_prompt: str | None = setting(None, "Put before each passage. Default: the model's own.", encodes=True)
    test_corpus_path: str | None = setting(
        None, "Further passages to rank against.", needs_test_rows=True, defines_score=True
    )


class EmbeddingSpec(TaskSpec):
    class_path = "trainloop.tasks.embedding.task:Embedding"
    groups = (EncoderSettings, EmbeddingSettings, DropoutSettings)
    refuses = tuple(name for name in LinkPredictionSpec.refuses if name not in ("prompt_field", "completion_field"))

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"global_batch_size": 64, "lr": 2e-4 if given.get("lora") else 2e-5, "warmup_ratio": 0.1}

    def check(self, config: Settings) -> None:
        if config.hardware.compile is True:
            raise UsageError("--compile has no effect with --task embedding. Drop it, or choose another task.")

    def ignores(self, config: Settings) -> list[str]:
        return [*super().ignores(config), "max_new_tokens", "router_aux_loss_coef"]
