"""Compares mathematical answers: by the number that a text ends on, or with math-verify.

A number is read whole or not at all: the 2 of `3/2` or of `5\\sqrt{2}` is no answer.
"""

import json
import re
import subprocess
import sys
import unicodedata
from decimal import Decimal
from fractions import Fraction
from functools import cache
from importlib.util import find_spec

import regex

from trainloop.errors import TrainingError, UsageError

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


# math-verify runs in a process of its own, as its time limits need a main thread, which a Ray worker's is not.


def equal_in_math(answer: str, reference: str) -> float | None:
    judge = _judge()
    assert judge.stdin and judge.stdout
    print(json.dumps([answer, reference]), file=judge.stdin, flush=True)
    verdict = judge.stdout.readline()
    if not verdict:
        raise TrainingError(f"math-verify has crashed on the answer {answer[-200:]!r}.")
    return json.loads(verdict)


@cache
def _judge() -> subprocess.Popen[str]:
    """It ends when its input closes. A session of its own keeps a Ctrl-C from it, so that the update can finish."""
    if find_spec("math_verify") is None:
        raise UsageError("`math` needs math-verify. Install it with: pip install math-verify")
    words = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)


def _serve() -> None:
    from math_verify import parse, verify

    def expressions(text: str) -> list[object]:
        """Bare LaTeX is found only between delimiters. Without them, `5\\sqrt{2}` would be read as 5."""
        if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", text.strip()):  # or e would be Euler's
            text = format(Decimal(text), "f")
        is_delimited = any(mark in text for mark in ("$", "\\boxed", "\\(", "\\["))
        is_prose = any(word.isalpha() and len(word) > 1 for word in text.split())
        return parse(text if is_delimited or is_prose else f"${text}$", fallback_mode="no_fallback")

    for line in sys.stdin:
        answer, reference = json.loads(line)
        expected = expressions(reference)
        print(json.dumps(float(verify(expected, expressions(answer))) if expected else None), flush=True)


if __name__ == "__main__":
    _serve()
