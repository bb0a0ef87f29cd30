"""The syntax of --where, as in stars>=4, and of --prompt-template."""

import datetime
import math
import operator
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from string import Formatter
from typing import Any

from trainloop.errors import BadRow, UsageError

_ORDERS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"([^=!<>]+)(!=|>=|<=|==?|>|<)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Condition:
    column: str
    relation: str
    value: str

    def __str__(self) -> str:
        return self.column + self.relation + self.value

    def holds_for(self, cell: Any) -> bool:
        """An empty cell equals only the empty value, and is neither above nor below any."""
        found, wanted = _comparable(cell), _comparable(self.value)
        if self.relation in _ORDERS and found == "":
            return False
        if isinstance(cell, list | dict) or (self.relation in _ORDERS and type(found) is not type(wanted)):
            raise BadRow(f"--where {self} cannot compare its {self.column}, which is {cell!r:.40}. Correct that cell.")
        if self.relation in _ORDERS:
            return _ORDERS[self.relation](found, wanted)
        return (found == wanted) == (self.relation == "=")


def parse_condition(text: str) -> Condition:
    found = _CONDITION.fullmatch(text.strip())
    if not found:
        raise UsageError(f"--where {text} is no condition. Write one such as feedback=up, or 'stars>=4' in quotes.")
    condition = Condition(found[1].strip(), found[2].replace("==", "="), found[3].strip())
    wanted = _comparable(condition.value)
    has_a_time = isinstance(wanted, datetime.date) and str(wanted) != condition.value
    if has_a_time or (condition.relation in _ORDERS and isinstance(wanted, str)):
        raise UsageError(f"--where {text} cannot be compared. Give a number, or a day as YYYY-MM-DD.")
    return condition


def value_as_text(value: Any) -> str:
    """A table with a gap in a column of whole numbers has them as 4.0."""
    is_empty = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_empty else str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _comparable(value: Any) -> Decimal | datetime.date | str:
    """A table has every cell as text, so 4, 4.0 and "4" are one value. True is 1, and a time counts as its day."""
    text = value_as_text(value)
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    with suppress(ArithmeticError):
        if (number := Decimal(text)).is_finite():
            return number
    with suppress(ValueError):
        return datetime.datetime.fromisoformat(text).date()
    return text


@cache
def parse_prompt_template(template: str) -> list[tuple[str, str | None]]:
    """Pieces of text, each with the column that follows it. A name is only ever looked up, never evaluated."""
    advice = "Write each column as {name}, and a brace that is meant as text twice."
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise UsageError(f"--prompt-template is malformed: {error}. {advice}") from None
    if any(column == "" or spec or conversion for _, column, spec, conversion in parsed):
        raise UsageError(f"--prompt-template has braces around something that is no column's name. {advice}")
    if not any(column for _, column, _, _ in parsed):
        raise UsageError(f"--prompt-template names no column, so every prompt would be the same. {advice}")
    # A shell passes \n on as two characters.
    return [(text.replace("\\n", "\n"), column) for text, column, _, _ in parsed]
