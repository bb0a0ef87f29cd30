"""Asks math-verify whether two expressions are equal.

It runs in a process of its own, as its time limits need a main thread, which a Ray worker's training is not on.
"""

import json
import re
import subprocess
import sys
from decimal import Decimal
from functools import cache
from importlib.util import find_spec

from trainloop.errors import TrainingError, UsageError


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
