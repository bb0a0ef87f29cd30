"""How one setting is declared."""

from dataclasses import field, fields
from typing import Any

PATTERN = "pattern:"  # starts a regular expression


def setting(
    default: Any,
    help: str,
    *,
    short: str | None = None,
    is_flag: bool = True,
    minimum: float | None = None,
    is_share: bool = False,
    shapes_run: bool = False,
    encodes: bool = False,
    defines_score: bool = False,
    needs_test_rows: bool = False,
    names_model: bool = False,
    names_code: bool = False,
    stops_below: str | None = None,
    implies: str | None = None,
    instead_of: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a settings group, which is also a flag.

    short: a second flag, such as -bs.
    is_flag: if not, only a stored run or trainloop itself sets it.
    is_share: it may not be above 1.
    shapes_run: it changes the result, so a resume compares it with the checkpoint's.
    encodes: it changes how a task encodes rows, so it keys the token cache and shapes the run.
    defines_score: it changes what an evaluation measures, so all models of a comparison get the same value.
    needs_test_rows: it is refused in a run that evaluates nothing.
    names_model: it is a hub name or a folder, which the run's own export must not replace.
    names_code: some of its values may be functions, as in file.py:function. No export brings those along.
    stops_below: the run stops early once the metric of this name falls below the setting's value.
    implies: giving it switches on the setting of this name.
    instead_of: other ways of saying the same thing, or its opposite. As a flag, each beats the others in a file.
    """
    metadata = {
        "help": help,
        "short": short,
        "is_flag": is_flag,
        "minimum": minimum,
        "is_share": is_share,
        "shapes_run": shapes_run or encodes,
        "encodes": encodes,
        "defines_score": defines_score,
        "needs_test_rows": needs_test_rows,
        "names_model": names_model,
        "names_code": names_code,
        "stops_below": stops_below,
        "implies": implies,
        "instead_of": instead_of,
    }
    return field(default=default, metadata=metadata)


def is_code(value: str) -> bool:
    """Of a setting that `names_code`."""
    return ":" in value and not value.startswith(PATTERN)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_in(*groups: type) -> list[str]:
    return [declared.name for group in groups for declared in fields(group)]
