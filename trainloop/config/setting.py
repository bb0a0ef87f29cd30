"""How one setting is declared."""

from dataclasses import dataclass, field, fields
from typing import Any

PATTERN = "pattern:"  # starts a regular expression


@dataclass(frozen=True)
class Traits:
    """What a setting's field holds as its metadata."""

    help: str
    short: str | None = None  # a second flag, such as -bs
    is_flag: bool = True  # if not, only a stored run or trainloop itself sets it
    minimum: float | None = None
    is_share: bool = False  # it may not be above 1
    shapes_run: bool = False  # it changes the result, so a resume compares it with the checkpoint's
    encodes: bool = False  # it changes how a task encodes rows, so it keys the token cache and shapes the run
    defines_score: bool = False  # it changes what an evaluation measures, so all compared models get the same value
    needs_test_rows: bool = False  # it is refused in a run that evaluates nothing
    names_model: bool = False  # it is a hub name or a folder, which the run's own export must not replace
    names_code: bool = False  # its values may be functions, as in file.py:function, which no export brings along
    stops_below: str | None = None  # the run stops early once the metric of this name falls below its value
    implies: str | None = None  # giving it switches on the setting of this name
    # Other ways of saying the same thing, or its opposite. As a flag, each beats the others in a file.
    instead_of: tuple[str, ...] = ()


def setting(default: Any, help: str, **traits: Any) -> Any:
    """Declare a field of a settings group, which is also a flag. It takes the keywords of `Traits`."""
    if traits.get("encodes"):
        traits["shapes_run"] = True
    return field(default=default, metadata=vars(Traits(help, **traits)))


def is_code(value: str) -> bool:
    """Of a setting that `names_code`."""
    return ":" in value and not value.startswith(PATTERN)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_in(*groups: type) -> list[str]:
    return [declared.name for group in groups for declared in fields(group)]
