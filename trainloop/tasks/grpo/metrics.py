"""--metrics, on the greedy answers that the rewards get. Nothing is generated for them."""

from dataclasses import replace

from trainloop.data.example import Example
from trainloop.grading.questions import applies, final_answer
from trainloop.grading.row_metrics import Answer, Counts, RowMetric
from trainloop.grading.tool_calls import TOOL_CALL_METRICS
from trainloop.tasks.grpo.rows import references_for


def fitted_metric(metric: RowMetric, rows: list[Example]) -> RowMetric | None:
    """It leaves out the rows without a reference. None if those are all."""
    if metric in TOOL_CALL_METRICS:
        return metric if any(row.extra.get("wanted") for row in rows) else None

    def count(answer: Answer) -> Counts | None:
        """`answer.generated` is a whole episode, for people to read."""
        references = references_for(metric.name, answer.details["extra"])
        if not references:
            return None
        generated = final_answer(answer.details["last_answer"])
        return metric.count(
            replace(answer, generated=generated, reference=references[0], other_references=references[1:])
        )

    unanswered = []
    for row in rows:
        if references := references_for(metric.name, row.extra):
            unanswered.append(Answer(row.row, row.source, "", references[0], "", other_references=references[1:]))
    return replace(metric, count=count) if applies(metric, unanswered) else None
