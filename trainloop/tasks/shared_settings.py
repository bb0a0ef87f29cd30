"""Settings that several tasks have."""

from dataclasses import dataclass

from trainloop.config.setting import setting
from trainloop.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class CompletionSettings:
    """Preferences, --task grpo and --task distill"""

    max_completion_length: int = setting(
        1024, "Longer answers are cut at their end.", minimum=1, encodes=True, defines_score=True
    )


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """--task grpo and --task distill"""

    temperature: float = setting(1.0, "At which the model's own answers are sampled.", minimum=0.01, shapes_run=True)
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens that add up to this.", minimum=0.01, is_share=True, shapes_run=True
    )


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings:
    """Tasks with a reference model: preferences, --task grpo, and your own"""

    kl_beta: float = setting(
        0.0, "The pull towards the reference model; 0.1 for dpo.", minimum=0, shapes_run=True, defines_score=True
    )
    reference_model: str | None = setting(
        None,
        "A model or an adapter. Default: where the run starts, with any --init-adapter.",
        names_model=True,
        defines_score=True,
    )
    reference_has_adapter: bool = setting(
        True, "Whether the default reference includes --init-adapter.", shapes_run=True
    )


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """--task grpo and --task dpo"""

    loss_type: str | None = setting(
        None, "dapo or dr_grpo for grpo, and sigmoid or ipo for dpo.", shapes_run=True, defines_score=True
    )

    def check(self, *known: str) -> None:
        """The first is the default."""
        if self.loss_type not in (None, *known):
            raise UsageError(f"--loss-type is {self.loss_type}. This task has {' and '.join(known)}; choose one.")


@dataclass(frozen=True, kw_only=True)
class LabelSettings:
    """--task classification and --task kto"""

    label_field: str | None = setting(
        None, "The label's column. Default: label, or labels or kto_tag.", encodes=True, defines_score=True
    )
    label_names: list[str] | None = setting(
        None,
        "The classes, in the order of the model's outputs. Default: the training rows', sorted. "
        "For kto, the label of a bad answer and that of a good one.",
        shapes_run=True,
    )


@dataclass(frozen=True, kw_only=True)
class DropoutSettings:
    """Preferences, --task grpo, classification and link-prediction"""

    disable_dropout: bool = setting(True, "Switch off all dropout, LoRA's too.", shapes_run=True)
