"""The text that a spreadsheet shows for a value under its number format, in English."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

# Those that the reader's own country decides.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
_SECTIONS = re.compile(r'((?:"[^"]*"|\\.|[^;])*);')
_LITERAL = r'"[^"]*"|[\\_*].|\[[^\]]*\]'
_NUMBER_PARTS = re.compile(rf"{_LITERAL}|general|[0#]+(?:,[0#]+)*(?:\.[0#]*)?(?:e\+0+)?|.", re.IGNORECASE)
_DATE_PARTS = re.compile(rf"{_LITERAL}|am/pm|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_HALF_UP = Context(prec=400, rounding=ROUND_HALF_UP)


def shown_text(value: Any, number_format: str) -> str | None:
    """None for a format that is not known here, such as fractions or conditions."""
    if isinstance(value, str):
        return re.sub("(?:_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if re.search(r"\[[<>=]|\?/|#0[.0]*[eE]", number_format):
        return None
    sections = _SECTIONS.findall((number_format or "General") + ";")
    if isinstance(value, int | float):
        return _number(value, sections)
    if sections[0].startswith("[$-F800]"):  # the country's long date
        return _moment(value, "dddd, mmmm d, yyyy")
    return _moment(value, _LOCAL_DATES.get(sections[0], sections[0]))


def _literal(part: str) -> str:
    if part.startswith("["):  # a colour, a country, or a currency as in [$€-407]
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""
    if part.startswith(("_", "*")):  # padding
        return ""
    return part[1:-1] if part.startswith('"') else part.removeprefix("\\")


def _number(value: float, sections: list[str]) -> str | None:
    """The sections are for positive numbers, negative ones and zero."""
    section, sign = sections[0], "-" if value < 0 else ""
    if value < 0 and len(sections) > 1 and "@" not in sections[1]:
        section, sign = sections[1], ""
    elif value == 0 and len(sections) > 2:
        section = sections[2]

    parts = _NUMBER_PARTS.findall(section)
    number = Decimal(f"{abs(value):.15g}").scaleb(2 * parts.count("%"))  # a spreadsheet keeps 15 digits
    patterns = [part for part in parts if part[0] in "0#@" or part.lower() == "general"]
    is_in_groups = len(patterns) > 1  # as a telephone number is
    if "," in parts or ("?" in parts and value != 0) or (is_in_groups and "".join(patterns).strip("0#")):
        return None
    shown = _in_groups(number, patterns) if is_in_groups else [_digits(number, pattern) for pattern in patterns]
    texts = [shown.pop(0) if part in patterns else _literal(part) for part in parts if part != "?"]
    is_shown_as_zero = not re.search("[1-9]", "".join(texts))
    return ("" if is_shown_as_zero else sign) + "".join(texts).strip()


def _in_groups(number: Decimal, patterns: list[str]) -> list[str]:
    """They fill from the right, and the first takes what is left."""
    digits = _digits(number, "".join(patterns))
    groups: list[str] = []
    for pattern in reversed(patterns[1:]):
        groups.insert(0, digits[-len(pattern) :])
        digits = digits[: -len(pattern)]
    return [digits, *groups]


def _digits(number: Decimal, pattern: str) -> str:
    if pattern[0] not in "0#":
        return f"{number.normalize():f}"
    pattern, _, exponent_pattern = pattern.lower().partition("e+")
    whole_pattern, point, fraction_pattern = pattern.partition(".")
    exponent = ""
    if exponent_pattern:
        power = Context(len(fraction_pattern) + 1, ROUND_HALF_UP).plus(number).adjusted() if number else 0
        number, exponent = number.scaleb(-power), f"E{power:+0{len(exponent_pattern) + 1}}"

    rounded = _HALF_UP.quantize(number, Decimal(1).scaleb(-len(fraction_pattern)))
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0") + exponent


def _moment(value: Any, section: str) -> str | None:
    """A date, a time of day or a duration."""
    parts = _DATE_PARTS.findall(section)
    midnight = datetime.datetime(1900, 1, 1)
    if isinstance(value, datetime.timedelta):
        moment, elapsed_hours = midnight + value, value // datetime.timedelta(hours=1)
    elif isinstance(value, datetime.time):
        moment, elapsed_hours = datetime.datetime.combine(midnight, value), value.hour
    else:
        moment, elapsed_hours = datetime.datetime.fromisoformat(value.isoformat()), 0

    moment += datetime.timedelta(seconds=0.5)  # to the nearest second
    codes = [part.lower() for part in parts]
    hour = moment.hour
    if "am/pm" in codes:
        hour = hour % 12 or 12
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    texts = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    shown = []
    for index, code in enumerate(codes):
        if code in texts:
            shown.append(moment.strftime(texts[code]))
        elif code in ("[h]", "[hh]"):
            shown.append(str(elapsed_hours).zfill(len(code) - 2))
        elif code[0] in numbers and len(code) <= 2:
            number = moment.minute if _means_minutes(codes, index) else numbers[code[0]]
            shown.append(str(number).zfill(len(code)))
        elif re.fullmatch(r"[a-z0]+|\[[ms]+\]", code) and code != "t":
            return None
        else:
            shown.append(_literal(parts[index]))
    return "".join(shown)


def _means_minutes(codes: list[str], index: int) -> bool:
    """m is the month, except after hours or before seconds."""

    def nearest(others: list[str]) -> str:
        return next((code.strip("[")[0] for code in others if re.fullmatch(r"[ymdhs]+|\[h+\]", code)), "")

    return codes[index][0] == "m" and (nearest(codes[:index][::-1]) == "h" or nearest(codes[index + 1 :]) == "s")
