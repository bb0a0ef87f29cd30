"""How well one answer matches its reference, from 0 to 1. None means that the reference cannot be judged this way."""

import json
import re
import string
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

# A minus sign counts unless it joins two words or numbers, and commas only where they group thousands.
_NUMBER = re.compile(r"((?<![\w)])-\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_NOT_JSON = object()


def exact_match(answer: str, reference: str) -> float:
    return float(answer.strip() == reference.strip())


def f1(answer: str, reference: str) -> float:
    """SQuAD's: the overlap of words, without case, punctuation and English articles."""
    if not _squad_words(answer) and not _squad_words(reference):  # as in a choice between A and B
        return float(_words(answer) == _words(reference))
    return _rouge("rouge1", _squad_words).score(reference, answer)["rouge1"].fmeasure


def rouge_l(answer: str, reference: str) -> float:
    return _rouge("rougeL", _words).score(reference, answer)["rougeL"].fmeasure


@cache
def _rouge(kind: str, split: Callable[[str], list[str]]) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    return RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def _words(text: str) -> list[str]:
    """As ROUGE splits English. Its own tokenizer would drop all letters but a to z."""
    return re.findall(r"[^\W_]+", text.lower())


def _squad_words(text: str) -> list[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def number(answer: str, reference: str) -> float | None:
    expected = _last_number(reference)
    return None if expected is None else float(_last_number(answer) == expected)


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal(sign[:1] + digits.replace(",", ""))


def json_equal(answer: str, reference: str) -> float | None:
    expected = _json_value(reference)
    return None if expected is _NOT_JSON else float(_json_value(answer) == expected)


def json_valid(answer: str, reference: str) -> float | None:
    return None if _json_value(reference) is _NOT_JSON else float(_json_value(answer) is not _NOT_JSON)


def _json_value(text: str) -> Any:
    """Numbers are wrapped, because to Python true equals 1."""

    def wrapped(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_int=wrapped, parse_float=wrapped, parse_constant=refuse)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON
