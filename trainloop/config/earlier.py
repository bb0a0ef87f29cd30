"""What earlier versions did unasked, so that their runs resume as they began."""

from collections.abc import Mapping
from typing import Any

# Their config.yaml holds these for every task, also for one that does not take the setting.
EARLIER_DEFAULTS = {"max_prompt_length": 512, "similarity": "dot"}
# A resumed run keeps its checkpoint's value of these, unless the user gives another.
KEPT_ON_RESUME = (
    *("max_prompt_length", "split_prompts", "split_by", "keep_seen_test_rows", "test_sample", "warmup_steps"),
    *("pooling", "similarity", "disable_dropout", "ctx_len", "train_unlearned_tokens", "label_names"),
    "cut_judged_prompts",
)


def is_earlier(saved: Mapping[str, Any]) -> bool:
    return bool(saved) and "split_by" not in saved


def ignored_then(saved: Mapping[str, Any]) -> set[str]:
    """Settings that the run's config.yaml holds, although its version did not follow them."""
    return {"disable_dropout"} if "pooling" in saved and "disable_dropout" not in saved else set()


def with_implied_settings(saved: Mapping[str, Any], long_rows: str | None = None) -> dict[str, Any]:
    """A checkpoint's settings, with those that name what its version did. It did not store `long_rows`."""
    if not is_earlier(saved):
        return dict(saved)
    implied: dict[str, Any] = {"split_by": "row", "keep_seen_test_rows": True, "test_sample": "first"}
    implied |= {"train_unlearned_tokens": False, "split_prompts": long_rows == "split", "cut_judged_prompts": True}
    if "pooling" in saved:  # link prediction
        implied |= {"disable_dropout": False, "ctx_len": 32}
    return implied | dict(saved)
