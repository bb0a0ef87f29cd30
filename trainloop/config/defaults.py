"""The defaults that follow from the model and the data. Neither the hardware nor a timing enters.

docs/defaults.md says what each number rests on, and benchmarks/defaults.py measures them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

DERIVED = ("lr", "adam_betas", "global_batch_size", "num_epochs")
USUAL_WIDTH, USUAL_ALPHA = 2000, 32
HIGHEST_LORA_RATE = 2e-3
HIGHEST_FOR_EXPERTS = 3e-4  # at the usual alpha
HIGHEST_FOR_SAVED_MODULES = 2e-4  # they train in full, so no alpha scales their steps
FEWEST_UPDATES, MOST_EPOCHS = 30, 3
MOST_WARMUP = 0.2  # of the run
RANK_OF_ALL_EXPERTS, LOWEST_RANK = 256, 2  # those of one layer, added up


class Default(NamedTuple):
    value: Any
    reason: str


@dataclass(frozen=True)
class Rate:
    """A learning rate, which may fall with the model's width and in a long run. LoRA's is for the usual alpha."""

    usual: float  # at this width
    width: int = USUAL_WIDTH
    width_exponent: float = 0.0
    highest: float = math.inf
    falls_after: float = math.inf  # in updates
    length_exponent: float = 0.0


@dataclass(frozen=True)
class Rules:
    """What one task's defaults follow from."""

    lora: Rate
    full: Rate
    smallest_batch: int = 0  # 0 if the batch and the epochs stay as they are, however few the rows
    enough_updates: int = 100
    overfits: bool = False  # whether a set that is too small for the usual batch gets only one of the usual epochs
    lowers_momentum: bool = False


SUPERVISED = Rules(
    lora=Rate(5e-4, width_exponent=0.5, highest=1e-3, falls_after=1000, length_exponent=0.3),
    full=Rate(3e-5, width_exponent=1, highest=1e-4, falls_after=1000, length_exponent=0.3),
    smallest_batch=2,
    overfits=True,
    lowers_momentum=True,
)
CLASSIFICATION = Rules(
    lora=Rate(2.5e-4),
    full=Rate(5e-5, width=768, width_exponent=1.5, highest=2.6e-4),
    smallest_batch=4,
    enough_updates=1000,  # its head starts from nothing
)
PREFERENCES = Rules(
    lora=Rate(1.5e-4, width_exponent=1, highest=5e-4, falls_after=100, length_exponent=0.5),
    full=Rate(5e-6),
    smallest_batch=4,
)
REWARD = Rules(
    lora=Rate(2.7e-4, width_exponent=0.5, highest=5e-4, falls_after=1000, length_exponent=0.3),
    full=Rate(1e-5),
    smallest_batch=4,
)
GRPO = Rules(lora=Rate(2.5e-5), full=Rate(1e-6))
EMBEDDING = Rules(lora=Rate(1e-4), full=Rate(2e-5))  # it keeps its batch, whose other rows are the negatives
OWN_TASK = Rules(lora=Rate(1e-4), full=Rate(5e-6))


def learning_rate(rules: Rules, width: int, has_experts: bool, lora: dict[str, Any] | None, updates: int) -> Default:
    """`lora` has the adapter's options, by peft's names."""
    rule = rules.full if lora is None else rules.lora
    rate = min(rule.highest, rule.usual * (rule.width / width) ** rule.width_exponent)
    reasons = ["full tuning" if lora is None else "LoRA"]
    if rule.width_exponent:
        reasons.append(f"a width of {width:,}")
    if has_experts and rate > HIGHEST_FOR_EXPERTS:
        rate = HIGHEST_FOR_EXPERTS
        reasons.append("a mixture of experts")
    if updates > rule.falls_after:
        rate *= (rule.falls_after / updates) ** rule.length_exponent
        reasons.append(f"{updates:,} updates")
    if lora is not None:
        alpha = _effective_alpha(lora, has_experts)
        rate = min(HIGHEST_LORA_RATE, rate * USUAL_ALPHA / alpha) if alpha else HIGHEST_LORA_RATE
        reasons.append(f"an alpha of {alpha:g}")
        if lora.get("modules_to_save") and rate > HIGHEST_FOR_SAVED_MODULES:
            rate = HIGHEST_FOR_SAVED_MODULES
            reasons.append("modules that train in full")
    return Default(float(f"{rate:.2g}"), ", ".join(reasons))


def _effective_alpha(lora: dict[str, Any], has_experts: bool) -> float:
    """An adapter is scaled by alpha / rank, so the best rate hardly depends on the rank. rsLoRA divides by its root."""
    alpha, rank = lora.get("lora_alpha", 8), lora.get("r", 8)  # as in peft
    for pattern, own_alpha in (lora.get("alpha_pattern") or {}).items():
        if has_experts:  # peft stores two fused projections as one adapter, of twice the rank and the alpha
            own_alpha *= rank / (lora.get("rank_pattern") or {}).get(pattern, rank)
        alpha = max(alpha, own_alpha)
    return alpha * math.sqrt(rank) if lora.get("use_rslora") else alpha


def adam_betas(updates: int) -> Default:
    """The first gradients are large and alike. Momentum goes on along them too long, and the model forgets."""
    averaged_updates = min(10, max(2, updates / 100))
    return Default([round(1 - 1 / averaged_updates, 2), 0.999], f"a run of {updates:,} updates")


def batch_size(rules: Rules, usual: int, rows: int, epochs: int) -> Default:
    """The task's `usual` one, halved until the run has enough updates."""
    size = usual
    while size // 2 >= rules.smallest_batch and rows * epochs / size < rules.enough_updates:
        size //= 2
    return Default(size, f"{rows:,} rows, which would give too few updates of {usual}")


def epochs(rules: Rules, usual: int, rows: int, usual_batch: int) -> Default:
    """Only a tiny set is gone through more often than usual."""
    needed = min(MOST_EPOCHS, math.ceil(FEWEST_UPDATES * rules.smallest_batch / rows))
    if rules.overfits and needed < usual and rows * usual / usual_batch < rules.enough_updates:
        return Default(needed, f"{rows:,} rows, which the model would learn by heart in {usual}")
    return Default(max(usual, needed), f"only {rows:,} rows")


def warmup(usual: int, updates: int) -> Default:
    return Default(min(usual, max(1, round(MOST_WARMUP * updates))), f"a run of {updates:,} updates")


def rank_for_experts(usual: int, experts: int) -> int:
    """Each of a layer's experts gets an adapter of its own, and at the usual rank they would fill the device."""
    return max(LOWEST_RANK, min(usual, RANK_OF_ALL_EXPERTS // experts))
