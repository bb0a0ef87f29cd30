"""The settings of --task link-prediction and embedding, and what a private run refuses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trainloop.config.defaults import EMBEDDING
from trainloop.config.groups import CHAT_SETTINGS
from trainloop.config.setting import flag, names_in, setting
from trainloop.config.tasks.language import ROW_FORMAT_SETTINGS
from trainloop.config.tasks.shared import DropoutSettings, Settings, TaskSpec
from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """--task embedding and --task link-prediction"""

    pooling: Literal["auto", "cls", "last", "mean"] = setting(
        "auto",
        "How tokens become one vector. auto is a sentence-transformers model's own, or else the task's default.",
        shapes_run=True,
    )
    similarity: Literal["auto", "dot", "cosine"] = setting(
        "auto",
        "The score of two vectors. auto is a sentence-transformers model's own, or else the task's default.",
        shapes_run=True,
    )


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    """--task link-prediction"""

    pool_size: int = setting(
        256, "Test edges whose keys are ranked against each other.", minimum=2, shapes_run=True, defines_score=True
    )
    train_pools: int = setting(
        0, "Also rank this many pools of training edges at each evaluation.", minimum=0, needs_test_rows=True
    )


@dataclass(frozen=True, kw_only=True)
class PrivacySettings:
    """--task link-prediction --private"""

    private: bool = setting(False, "Train with edge-level differential privacy.", shapes_run=True)
    corpus_path: str | None = setting(None, "The public nodes, as lines of id<TAB>text. Negatives come from it.")
    epsilon: float | None = setting(None, "The privacy budget for the whole run.", minimum=0.02, shapes_run=True)
    noise_multiplier: float | None = setting(
        None, "Sigma, instead of --epsilon.", minimum=0, shapes_run=True, instead_of=("epsilon",)
    )
    delta: float | None = setting(
        None, "Default: 1 / the number of training edges.", minimum=1e-12, is_share=True, shapes_run=True
    )
    negatives: int = setting(8, "Nodes drawn against each edge.", minimum=1, shapes_run=True)
    clip: float = setting(1.0, "The largest norm of one edge's gradient.", minimum=1e-9, shapes_run=True)


LEDGER = "privacy.json"
_NOT_IN_PRIVATE = {
    "test_size": "the edges that it holds out would be evaluated without protection",
    "train_weights": "every edge must have the same chance to be drawn",
    "train_ratios": "one edge would change which others are kept",
    "train_pools": "the guarantee does not cover metrics on training edges",
    "report_to": "trackers record when each update ends, which gives its size away",
    "profile": "the guarantee does not cover timings",
    "ds_config": "DeepSpeed does not give the gradient of a single edge",
    "fsdp": "FSDP does not give the gradient of a single edge",
}


class LinkPredictionSpec(TaskSpec):
    groups = (EncoderSettings, LinkSettings, PrivacySettings, DropoutSettings)
    training_only = (PrivacySettings,)
    refuses = (
        *ROW_FORMAT_SETTINGS,
        *CHAT_SETTINGS,
        "sequence_parallel",
        "num_samples",
        "chat_template",
        "load_in_4bit",
        "special_token_path",
    )
    files = (LEDGER,)
    unused = ("text_rows", "max_new_tokens", "router_aux_loss_coef")
    rules = None

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"global_batch_size": 128, "lr": 1e-5, "lr_scheduler": "cosine", "warmup_ratio": 0.1}
        if given.get("private"):
            defaults |= {"global_batch_size": 64, "lr": 5e-5, "lr_scheduler": "linear", "max_grad_norm": 0.0}
        return defaults

    def check(self, config: Settings) -> None:
        if config.hardware.compile is True:
            raise UsageError("--compile has no effect with --task link-prediction. Drop it, or choose another task.")
        if config.own(PrivacySettings).private:
            _check_private_run(config)
        elif needless := config.changed(names_in(PrivacySettings)):
            raise UsageError(f"{flag(needless[0])} has no effect without --private. Add that, or drop it.")

    def outputs(self, config: Settings) -> list[str]:
        return [LEDGER] if config.own(PrivacySettings).private else []


def _check_private_run(config: Settings) -> None:
    privacy, precision = config.own(PrivacySettings), config.hardware.mx
    if refused := config.changed(_NOT_IN_PRIVATE):
        raise UsageError(f"--private excludes {flag(refused[0])}: {_NOT_IN_PRIVATE[refused[0]]}. Drop it.")
    if (privacy.epsilon is None) == (privacy.noise_multiplier is None):
        raise UsageError("--private needs exactly one of --epsilon and --noise-multiplier.")
    if not privacy.corpus_path:
        raise UsageError("--private needs --corpus-path: the public nodes to draw negatives from, as id<TAB>text.")
    if precision in ("fp16", "fp8"):
        raise UsageError(f"--private excludes --mx {precision}: its scaling depends on the edges. Use bf16 or no.")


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
    groups = (EncoderSettings, EmbeddingSettings, DropoutSettings)
    refuses = tuple(name for name in LinkPredictionSpec.refuses if name not in ("prompt_field", "completion_field"))
    unused = ("max_new_tokens", "router_aux_loss_coef")
    rules = EMBEDDING

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"global_batch_size": 64, "warmup_ratio": 0.1}

    def check(self, config: Settings) -> None:
        if config.hardware.compile is True:
            raise UsageError("--compile has no effect with --task embedding. Drop it, or choose another task.")
