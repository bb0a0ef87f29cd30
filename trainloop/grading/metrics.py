"""The metrics that --metrics names: built-in ones, and the user's own functions."""

import inspect
import json
import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import regex

from trainloop.config.objects import Objects, find_function
from trainloop.config.tasks.shared import metric_name
from trainloop.errors import CodeFailed, UsageError
from trainloop.grading.mathematics import equal_in_math, final_number
from trainloop.grading.row_metrics import Answer, Counts, RowMetric
from trainloop.grading.tool_calls import TOOL_CALL_METRICS
from trainloop.user_code import UserCall, results_of

# A number keeps its sign, unless that joins two words, and whatever stands between its digits.
_NUMBER = r"(?:(?<![\w)])-)?(?:(?<![\w.])\.)?\d+(?:[.,:/]\d+)*"
_WORD = regex.compile(rf"{_NUMBER}(?![\p{{L}}\d])|[\p{{L}}\p{{M}}\p{{N}}]+|\p{{So}}")
_PUNCTUATION = regex.compile(rf"{_NUMBER}(*SKIP)(*FAIL)|[\p{{P}}$+<=>^`|~]")
_NOT_JSON = object()


# How well one answer matches its reference, from 0 to 1. None means that the reference cannot be judged this way.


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


Score = Callable[[str, str], float | None]

SCORES: dict[str, Score] = {
    "exact_match": exact_match,
    "f1": f1,
    "rouge_l": rouge_l,
    "number": number,
    "math": equal_in_math,
    "json": json_equal,
    "json_valid": json_valid,
}
SHARE_STOPPED = RowMetric("share_stopped", lambda answer: (answer.stopped, 1))


def find_metrics(names: list[str], objects: Objects) -> list[RowMetric]:
    metrics = []
    for name in names:
        if ":" in name:
            metrics.append(_against_any_reference(_users_metric(name, objects)))
        elif name == "tool_call":
            metrics += TOOL_CALL_METRICS
        elif name == "chrf":
            metrics.append(chrf())
        else:
            metrics.append(_mean_of(name))
        if name == "json":
            metrics.append(_mean_of("json_valid"))
    return metrics


def _mean_of(name: str) -> RowMetric:
    def count(answer: Answer) -> Counts | None:
        score = SCORES[name](answer.generated, answer.reference)
        return None if score is None else (score, 1)

    return _against_any_reference(RowMetric(name, count))


def _against_any_reference(metric: RowMetric) -> RowMetric:
    def count(answer: Answer) -> Counts | None:
        references = [answer.reference, *answer.other_references]
        found = [counts for text in references if (counts := metric.count(replace(answer, reference=text)))]
        best = max if metric.higher_is_better else min
        return best(found, key=lambda counts: counts[0], default=None)

    return replace(metric, count=count)


def chrf() -> RowMetric:
    """Of the whole corpus, from 0 to 100, in the two steps that sacrebleu's own significance tests take."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()

    def count(answer: Answer) -> Counts:
        references = [[text] for text in (answer.reference, *answer.other_references)]
        return metric._extract_corpus_statistics([answer.generated], references)[0]

    def of_sums(sums: Any) -> float:
        return metric._compute_score_from_stats(sums).score

    return RowMetric("chrf", count, of_sums)


def _users_metric(path: str, objects: Objects) -> RowMetric:
    name, function = metric_name(path), find_function(path, "--metrics", "metric", objects)
    parameters = list(inspect.signature(function).parameters)
    # Given a string, a function that was written for lists would quietly score its letters.
    takes_lists = bool(parameters) and parameters[0].endswith("s")

    def count(answer: Answer) -> Counts | None:
        texts = [answer.generated, answer.reference]
        options = {"prompt": answer.prompt} if "prompt" in parameters else {}
        arguments = [[text] if takes_lists else text for text in texts]
        where = f"on {answer.source} with the answer {answer.generated[:200]!r}"
        advice = f"It is called as {name}(answer, reference)."
        call = UserCall(f"The metric {name}", where, partial(function, *arguments, **options), advice=advice)
        try:
            (result,) = results_of([call])
        except CodeFailed as error:
            raise UsageError(str(error)) from error
        if isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        if result is None:
            return None
        if not (hasattr(result, "__float__") and math.isfinite(result)):
            raise UsageError(
                f"The metric {name} returns {str(result)[:80]!r} for {answer.source}. "
                "Return one finite number, or None to leave the row out."
            )
        return (float(result), 1)

    if not hasattr(function, "higher_is_better"):
        return RowMetric(name, count, is_judged=False)
    return RowMetric(name, count, higher_is_better=bool(function.higher_is_better))
