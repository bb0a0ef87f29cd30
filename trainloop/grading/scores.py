"""How well one answer matches its reference, from 0 to 1. None means that the reference cannot be judged this way."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import regex

from trainloop.grading.numbers import final_number

# A number keeps its sign, unless that joins two words, and whatever stands between its digits.
_NUMBER = r"(?:(?<![\w)])-)?(?:(?<![\w.])\.)?\d+(?:[.,:/]\d+)*"
_WORD = regex.compile(rf"{_NUMBER}(?![\p{{L}}\d])|[\p{{L}}\p{{M}}\p{{N}}]+|\p{{So}}")
_PUNCTUATION = regex.compile(rf"{_NUMBER}(*SKIP)(*FAIL)|[\p{{P}}$+<=>^`|~]")
_NOT_JSON = object()


def exact_match(answer: str, reference: str) -> float:
    return float(answer.strip() == reference.strip())


def f1(answer: str, reference: str) -> float:
    """SQuAD's: the overlap of words, without case, punctuation and English articles."""
    if not _squad_words(answer) and not _squad_words(reference):  # as in a choice between A and B
        return rouge_l(answer, reference)
    return _rouge("rouge1", _squad_words).score(reference, answer)["rouge1"].fmeasure


def rouge_l(answer: str, reference: str) -> float:
    if not _words(reference):  # it is all punctuation
        return exact_match(answer, reference)
    return _rouge("rougeL", _words).score(reference, answer)["rougeL"].fmeasure


@cache
def _rouge(kind: str, split: Callable[[str], list[str]]) -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import

    return RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def _words(text: str) -> list[str]:
    """As ROUGE splits English, but for numbers. Its own tokenizer would drop all letters but a to z."""
    return _WORD.findall(_plain(text))


def _squad_words(text: str) -> list[str]:
    words = _PUNCTUATION.sub("", _plain(text)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _plain(text: str) -> str:
    """In lower case, with one kind of minus sign, and without the commas that group thousands."""
    text = regex.sub(r"[\N{MINUS SIGN}\N{EN DASH}]", "-", text.lower())
    return regex.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)


def number(answer: str, reference: str) -> float | None:
    expected = final_number(reference)
    return None if expected is None else float(final_number(answer) == expected)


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
