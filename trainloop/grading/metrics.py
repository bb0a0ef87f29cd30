"""The metrics that --metrics names: built-in ones, and the user's own functions."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainloop.config.objects import Objects
from trainloop.config.tasks.shared import metric_name
from trainloop.config.user_code import find_function
from trainloop.errors import UsageError, describe
from trainloop.grading import scores
from trainloop.grading.mathematics import equal_in_math
from trainloop.grading.row_metrics import Answer, Counts, RowMetric
from trainloop.grading.tool_calls import TOOL_CALL_METRICS

Score = Callable[[str, str], float | None]

SCORES: dict[str, Score] = {
    "exact_match": scores.exact_match,
    "f1": scores.f1,
    "rouge_l": scores.rouge_l,
    "number": scores.number,
    "math": equal_in_math,
    "json": scores.json_equal,
    "json_valid": scores.json_valid,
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
        try:
            result = function(*([text] if takes_lists else text for text in texts), **options)
        except Exception as error:
            raise UsageError(
                f"The metric {name} fails on {answer.source}, with {describe(error)}. It is called as "
                f"{name}(answer, reference), here with the answer {answer.generated[:200]!r}."
            ) from error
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
