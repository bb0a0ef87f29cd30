"""chrF, BLEU and language accuracy."""

from collections import defaultdict
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF


class Outcome(NamedTuple):
    row: dict[str, str]  # an example's `extra`
    language: str
    translation: str | None
    stopped: bool


def measure(outcomes: list[Outcome]) -> dict[str, Any]:
    """chrF and BLEU over all parallel rows, and for each language pair as PAIR/METRIC."""
    right_languages = sum(outcome.language == outcome.row["language"] for outcome in outcomes)
    metrics: dict[str, Any] = {"language_accuracy": right_languages / len(outcomes)}

    parallel = [outcome for outcome in outcomes if "pair" in outcome.row]
    by_prefix = defaultdict(list)
    for outcome in parallel:
        by_prefix[""].append(outcome)
        by_prefix[f"{outcome.row['pair']}/"].append(outcome)
    for prefix, group in by_prefix.items():
        translations = [str(outcome.translation) for outcome in group]
        references = [outcome.row["reference"] for outcome in group]
        for name, metric in [("chrf", CHRF()), ("bleu", BLEU())]:
            metrics[prefix + name] = metric.corpus_score(translations, [references]).score
            metrics[f"{name}_signature"] = str(metric.get_signature())
    if parallel:
        metrics["share_stopped"] = sum(outcome.stopped for outcome in parallel) / len(parallel)
    return metrics
