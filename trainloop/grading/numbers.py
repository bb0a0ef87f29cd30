"""Reads the number that a text ends on, whole or not at all: the 2 of `3/2` or of `5\\sqrt{2}` is no answer."""

import unicodedata
from decimal import Decimal
from fractions import Fraction

import regex

LONGEST_NUMBER = 200  # characters
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Other ways to write the same, in the order in which they are replaced.
_SPELLINGS = [
    (r"[\p{Pd}\N{MINUS SIGN}]", "-"),
    (r"[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda power: "^" + unicodedata.normalize("NFKC", power[0]).replace("\N{MINUS SIGN}", "-")),
    (r"[¼-¾⅐-⅞]", lambda part: " " + unicodedata.normalize("NFKC", part[0]).replace("\N{FRACTION SLASH}", "/")),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"\b([kcm]?m|ft|in|inches|feet|units?|meters?|metres?)\s*\^\{?[23]\}?", r"\1"),
    (r"\^\s*\{?\\circ\}?|°[CF]?|\\?[%$]|\p{Sc}", ""),  # units
    (r"\\left|\\right|\\displaystyle|\\[!()\[\]]|\*\*", ""),  # typesetting
    (r"</?[a-zA-Z_|][\w|]*>", "\n"),  # tags
    (r"\{,\}", ","),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"(?m)^[ \t]*[-*] ", ""),  # a list's bullet
    (r"(?:\\[, ;]|[^\S\n])+", " "),
]
# What parts a number from the prose around it. `18 or 19` is one statement, and one letter may be a variable.
_BREAK = regex.compile(
    r"""
      (?<=\d,?[ ]) (?:or|and|to) (?=[ ]-?\d) (*SKIP)(*FAIL)
    | \\approx | [=≈\n\#。\uff1a] | [.:;?!](?!\d)
    | \\[a-zA-Z]+ (*SKIP)(*FAIL)                    # any other LaTeX command is a part of the formula
    | \p{L}[\p{L}\p{M}]+-? | \b[aAI]\b              # words
    | [^\P{L}a-zA-Z\p{Greek}]                       # a letter that is no variable, as in Chinese
    | (?<=\d[ ]?) [mgshlL]\b                        # units
    """,
    regex.VERBOSE,
)
_DECORATION = " ,\"'`*_~()[]{}\uff0c"

_GROUPED = r"\d{1,3}(?:(?:,\d\d)*(?:,\d{3})+|(?:[ ']\d{3})+)"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)"
_WITH_DECIMAL_COMMA = r"(?:\d{1,3}(?:[. ]\d{3})+|\d+),\d+|\d{1,3}(?:\.\d{3}){2,}"
_POWER = r"10 ?\^ ?\{?(?P<exponent>[-+]?\d{1,3})\}?"
_NUMBER = regex.compile(
    r"(?P<sign>[-+]?) ?(?:"
    rf"(?:(?P<whole>\d+) ?)??\\frac ?\{{(?P<above>-?{_DECIMAL})\}} ?\{{(?P<below>-?{_DECIMAL})\}}?"
    rf"|(?:(?P<whole>\d+) )??(?P<above>{_DECIMAL}) ?/ ?(?P<below>{_DECIMAL})"
    rf"|(?:(?P<above>{_DECIMAL})|(?P<with_comma>{_WITH_DECIMAL_COMMA}))"
    rf"(?:[eE](?P<exponent>[-+]?\d{{1,3}})| ?(?:\\times|\\cdot|[x*·\N{{MULTIPLICATION SIGN}}]) ?{_POWER})?"
    rf"|{_POWER})"
)
_COMPOUND = regex.compile(r"\d+(?:[-:/.,]\d+)+")


def final_number(text: str) -> Fraction | str | None:
    """That in the last box, or else the last one. A time, a ratio or a date stays text, and equals only itself."""
    box = _last_box(text)
    text = text if box is None else box
    for pattern, replacement in _SPELLINGS:
        text = regex.sub(pattern, replacement, text)
    last_digit = regex.search(r"(?r)\d", text)
    if last_digit is None:
        return None

    first = max(0, last_digit.start() - LONGEST_NUMBER)
    breaks = list(_BREAK.finditer(text, first, last_digit.end() + LONGEST_NUMBER))
    start = max((each.end() for each in breaks if each.end() <= last_digit.start()), default=0)
    after = next((each for each in breaks if each.start() >= last_digit.end()), None)
    if start < first:
        return None
    written = text[start : after.start() if after else None].strip(_DECORATION).rstrip("-/ ")

    if number := _NUMBER.fullmatch(written):
        value = _value(number)
        return value and value * SCALES.get(after[0].lower() if after else "", 1)
    return written if _COMPOUND.fullmatch(written) else None


def _last_box(text: str) -> str | None:
    start = text.rfind("\\boxed")
    box = regex.match(r"\\boxed\s*(\{(?:[^{}]++|(?1))*+\})", text, pos=start) if start >= 0 else None
    return box[1][1:-1] if box else None


def _value(number: regex.Match[str]) -> Fraction | None:
    def read(digits: str) -> Fraction:
        return Fraction(Decimal(regex.sub("[, ']", "", digits)))

    above = number["above"] or "1"
    if number["with_comma"]:
        above = number["with_comma"].replace(".", "").replace(",", ".")
    below = read(number["below"] or "1")
    if below == 0:
        return None
    value = (read(number["whole"] or "0") + read(above) / below) * Fraction(10) ** int(number["exponent"] or 0)
    return -value if number["sign"] == "-" else value
