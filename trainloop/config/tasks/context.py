"""The settings of --task context-to-lora."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.setting import flag, names_in, setting
from trainloop.config.tasks.language import ROW_FORMAT_SETTINGS, PerplexitySettings
from trainloop.config.tasks.shared import Settings, TaskSpec
from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ContextSettings:
    """--task context-to-lora"""

    baseline: bool = setting(False, "No hypernetwork: train one LoRA, with the context in the prompt.", encodes=True)
    init_hypernetwork: str | None = setting(
        None, "Start from this trained hypernetwork, with its sizes and encoder.", names_model=True
    )
    encoder_model: str | None = setting(
        None, "The model that reads the context. Default: --model-name.", names_model=True
    )
    encoder_layers: int | None = setting(
        None, "How many of its layers. Default: a quarter.", minimum=1, shapes_run=True
    )
    latent_size: int = setting(512, "The Perceiver's width.", minimum=1, shapes_run=True)
    n_latent_queries: int = setting(208, "Its number of latents.", minimum=1, shapes_run=True)
    num_blocks: int = setting(8, "Its depth.", minimum=1, shapes_run=True)
    attention_heads: int = setting(16, "Its number of query heads.", minimum=1, shapes_run=True)
    key_value_heads: int = setting(4, "Its number of key and value heads.", minimum=1, shapes_run=True)
    head_size: int = setting(128, "The width of one head.", minimum=1, shapes_run=True)
    use_kl_loss: bool = setting(
        False, "Learn from the base model that sees the context.", encodes=True, defines_score=True
    )
    l1_coef: float = setting(
        0.0, "Weight of the generated adapter's mean size in the loss.", minimum=0, shapes_run=True, defines_score=True
    )
    per_context_loss: bool = setting(
        False, "Average the loss by question, then by context.", encodes=True, defines_score=True
    )
    repeat_prob: float = setting(
        0.0, "Share of the contexts that are also to be repeated.", minimum=0, is_share=True, encodes=True
    )
    add_negative_prompt: bool = setting(False, "Also train each adapter on another row's task.", encodes=True)


NOT_IN_BASELINE = tuple(name for name in names_in(ContextSettings) if name not in ("baseline", "per_context_loss"))
_ONLY_IN_BASELINE = ("init_adapter", "num_samples")


class ContextToLoraSpec(TaskSpec):
    groups = (PerplexitySettings, ContextSettings)
    refuses = (*ROW_FORMAT_SETTINGS, "unfreeze", "load_in_4bit", "special_token_path", "sequence_parallel")
    rules = None

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "lr": 4e-5,
            "warmup_steps": 100,
            "lr_scheduler": "cosine",
            "min_lr": 1e-7,
            "weight_decay": 0.01,
            "max_test_rows": 1000,
        }

    def check(self, config: Settings) -> None:
        if config.own(ContextSettings).baseline:
            if refused := config.changed(NOT_IN_BASELINE):
                raise UsageError(f"{flag(refused[0])} has no effect with --baseline. Drop it.")
        elif refused := config.changed(_ONLY_IN_BASELINE):
            raise UsageError(f"{flag(refused[0])} has no effect on a hypernetwork. Drop it.")

    def ignores(self, config: Settings) -> list[str]:
        ignored = [*super().ignores(config), "text_rows", "router_aux_loss_coef"]
        if not config.own(ContextSettings).baseline:
            ignored.append("max_new_tokens")
        return ignored
