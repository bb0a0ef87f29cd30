"""What earlier versions did by default, so that their runs resume as they began."""

from collections.abc import Mapping
from typing import Any

# Their config.yaml holds these for every task, also for one that does not take the setting.
EARLIER_DEFAULTS = {"max_prompt_length": 512}
# They say how long rows are cut. A resumed run keeps its checkpoint's, unless the user gives another.
CUTS = ("max_prompt_length", "split_prompts")


def with_implied_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, with those that name what its version did unasked."""
    implied = {"split_prompts": True} if saved.get("long_rows") == "split" else {}
    return implied | dict(saved)
