"""What `trainloop compare` shows: a table, the same as JSON, and a page with the rows side by side."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from trainloop.evaluation.bootstrap import fewest_differing
from trainloop.evaluation.compare import Results
from trainloop.evaluation.judging import WIN_RATE, Judged
from trainloop.evaluation.scoring import metrics_of
from trainloop.evaluation.verdicts import TOO_FEW, Difference, Line, Scored, compare_on
from trainloop.grading.metrics import SHARE_STOPPED
from trainloop.grading.row_metrics import Answer
from trainloop.monitor.report import as_text_table, describe_forgetting, render_page
from trainloop.tasks.judge.judges import Judgement

MOST_ROWS_SHOWN = 1000
MOST_TEXTS_SHOWN = 20
SHOWN_CHARACTERS = 4000


@dataclass
class ComparedSet:
    name: str
    results: Results
    size: int  # in rows
    lines: list[Line]
    rows: list[dict[str, Any]]  # for the page, those that got worse first
    has_answers: bool

    @property
    def judged(self) -> Judged | None:
        return self.results.judged.get(self.name)

    def table(self) -> list[list[str]]:
        cells = [["Metric", "Model", "Value", "Difference", "95% interval", "Verdict"]]
        for line in self.lines:
            cells.append([line.metric, self.results.base_label, f"{line.base:.4g}", "", "", ""])
            for run, found in line.runs.items():
                cells.append(["", run, *_cells(found)])
            for run, found in line.runs.items():
                for name, of_slice in found.slices.items():
                    size = len(self.results.slices[self.name][name])
                    cells.append([f"  {name}, {size} rows", run, *_cells(of_slice)])
        return cells

    def notes(self) -> list[str]:
        notes = list(self.results.caveats[self.name].notes)
        for line in self.lines:
            if 0 < (rows := max(len(found.gain_by_row) for found in line.runs.values())) < self.size:
                notes.append(f"{line.metric} applies to {rows} of the rows.")
        if passages := self.results.base.results(self.name).get("ranked_passages"):
            notes.append(f"Each query is ranked against {passages} passages.")
        verdicts = {found.verdict for line in self.lines for found in line.runs.values()}
        if "within chance" in verdicts:
            notes.append('"Within chance" means that a guess, or the untrained head, can score the same.')
        if TOO_FEW in verdicts:
            notes.append(f'"Too few rows" means that the two models differ on fewer than {fewest_differing()} inputs.')
        if self.results.slices[self.name]:
            notes.append("The slices' intervals are widened, so that all those of a metric hold together.")
        if self.judged:
            notes += self.judged.describe() + self._cut_off()
        return notes

    def _cut_off(self) -> list[str]:
        notes = []
        for name, model in {self.results.base_label: self.results.base, **self.results.runs}.items():
            if count := sum(not answer.stopped for answer in model.evaluation.answers[self.name]):
                notes.append(f"The limit has cut off {count} of the answers of {name}. They are judged as they are.")
        return notes

    def warnings(self) -> list[str]:
        warnings = []
        if self.judged:
            reasons = {run: trial.why_no_verdict for run, trial in self.judged.trials.items()}
            warnings += [f"The win rate of {run} says nothing, as {why}." for run, why in reasons.items() if why]
        for line in self.lines:
            if line.metric == "perplexity" and not self.has_answers:  # so the rows are general text
                warnings += _forgetting(line)
        return warnings


def _forgetting(line: Line) -> list[str]:
    return [
        f"{run} has forgotten some of this kind of text: its perplexity is up {found.change / line.base:.1%}."
        for run, found in line.runs.items()
        if found.verdict == "worse"
    ]


def _cells(found: Difference) -> list[str]:
    interval = "{:+.3g} to {:+.3g}".format(*found.interval) if found.interval else ""
    verdict = found.verdict
    if worse := [name for name, of_slice in found.slices.items() if of_slice.verdict == "worse"]:
        verdict += f"; worse on {', '.join(worse)}"
    return [f"{found.value:.4g}", f"{found.change:+.3g}", interval, verdict]


def compare_sets(results: Results) -> list[ComparedSet]:
    base, runs = results.base, results.runs
    sets = []
    for name, examples in base.tests.items():
        lines = compare_on(name, base, runs, results.guesses, results.slices[name])
        if judged := results.judged.get(name):
            _distrust_its_rewards(lines, judged)
            lines.insert(0, judged.line)
        differences = [found for line in lines for found in line.runs.values()]
        if reason := results.caveats[name].why_no_verdict:
            for found in differences:
                found.withhold_verdict(reason)
        size = max((len(found.gain_by_row) for found in differences), default=0) or len(examples)
        has_answers = all(model.evaluation.answers.get(name) for model in (base, *runs.values()))
        rows = _answer_rows(name, lines, results) if has_answers else _text_rows(name, differences, base)
        sets.append(ComparedSet(name, results, size, lines, rows, has_answers))
    return sets


def _distrust_its_rewards(lines: list[Line], judged: Judged) -> None:
    """Under --reward judge, a judge that has failed its control has given those too."""
    by_metric = {line.metric: line for line in lines}
    if "reward_judge" in by_metric and (reason := judged.control.why_no_verdict):
        for found in [*by_metric["reward"].runs.values(), *by_metric["reward_judge"].runs.values()]:
            found.withhold_verdict(reason)


@dataclass
class ShownAnswer:
    answer: Answer
    gains: dict[str, float]  # by metric, above 0 where it is better than the baseline's
    judgement: Judgement | None

    @property
    def metric(self) -> str:
        """The first that has changed decides."""
        return next((name for name, gain in self.gains.items() if gain), "")

    @property
    def change(self) -> str:
        if not self.metric:
            return ""
        return "better" if self.gains[self.metric] > 0 else "worse"


def _answer_rows(set_name: str, lines: list[Line], results: Results) -> list[dict[str, Any]]:
    """Those that got worse in any run come first, and then those that got better."""
    names = {metric.name for metric in [WIN_RATE, *results.base.row_metrics]} - {SHARE_STOPPED.name}
    judged = results.judged.get(set_name)
    shown: dict[int, list[ShownAnswer]] = defaultdict(list)  # by row, one for each run
    for run, scored in results.runs.items():
        for answer in scored.evaluation.answers[set_name]:
            gains = {line.metric: line.runs[run].gain_by_row.get(answer.row, 0.0) for line in lines}
            gains = {name: gain for name, gain in gains.items() if name in names}
            judgement = judged.trials[run].judgements.get(answer.row) if judged else None
            shown[answer.row].append(ShownAnswer(answer, gains, judgement))

    rows: list[dict[str, Any]] = []
    for before in results.base.evaluation.answers[set_name]:
        after = shown[before.row]
        if len(after) == len(results.runs):
            changes = [each.change for each in after]
            order = ("worse" not in changes, not any(changes), min(list(each.gains.values()) for each in after))
            rows.append({"before": before, "after": after, "order": order})
    return sorted(rows, key=lambda row: row["order"])[:MOST_ROWS_SHOWN]


def _text_rows(set_name: str, differences: list[Difference], base: Scored) -> list[dict[str, Any]]:
    """Those whose loss rose most, in any run."""
    rises: dict[int, float] = {}
    for found in differences:
        for number, gain in found.gain_by_row.items():
            rises[number] = max(rises.get(number, 0.0), -gain)
    shown = set(sorted(filter(rises.get, rises), key=rises.__getitem__)[-MOST_TEXTS_SHOWN:])
    if not shown:
        return []
    rows: list[dict[str, Any]] = []
    for number, source, row in base.tests[set_name].parts[0].read_again():
        if number in shown:
            as_json = json.dumps(dict(dict.items(row)), ensure_ascii=False, default=str)
            text = row["text"] if list(row) == ["text"] else as_json
            rows.append({"source": source, "text": text, "rise": rises[number]})
    return sorted(rows, key=lambda row: -row["rise"])


def general_text_notes(sets: list[ComparedSet]) -> dict[str, str]:
    """A sentence on each run's loss on general text, with the warning that it deserves, if any."""
    notes = {}
    for results in (compared.results for compared in sets):
        before, base = results.base.general_loss, results.base_label
        for run, scored in results.runs.items():
            after = scored.general_loss
            if before is None or after is None:
                continue
            if scored.general_token_ids != results.base.general_token_ids:
                notes[f"{run} and {base} read general text as other tokens, so those losses do not compare."] = ""
                continue
            note = f"{run} has a loss of {after:.3f} on general text, {after - before:+.3f} from {base}."
            notes[note] = describe_forgetting(after - before) or ""
    return notes


def as_table(sets: list[ComparedSet]) -> str:
    blocks = []
    for compared in sets:
        title, table = f"{compared.name}, {compared.size} rows", as_text_table(compared.table())
        blocks.append("\n".join([title, table, *compared.notes(), *compared.warnings()]))
    if notes := general_text_notes(sets):
        blocks.append("\n".join(f"{note} {warning}".rstrip() for note, warning in notes.items()))
    return "\n\n".join(blocks)


def values_by_model(results: list[Results], sets: list[ComparedSet]) -> dict[str, dict[str, float]]:
    """As `evaluate` names them. Those in the table are on the rows that all models could score."""
    by_task: dict[str, list[Scored]] = {}
    for each in results:
        for model, scored in ({each.base_name: each.base} | each.runs).items():
            by_task.setdefault(model, []).append(scored)
    values = {
        model: {name: value for name, value in metrics_of(scored).items() if isinstance(value, int | float)}
        for model, scored in by_task.items()
    }
    for model, (scored, *_) in by_task.items():
        if scored.general_loss is not None:
            values[model]["general_text_loss"] = scored.general_loss
    has_several_sets = len({compared.name for compared in sets}) > 1
    for compared in sets:
        prefix, of_base = f"{compared.name}/" if has_several_sets else "", values[compared.results.base_name]
        trials = compared.judged.trials if compared.judged else {}
        for run, trial in trials.items():
            values[run] |= {prefix + name: share for name, share in trial.shares().items()}
        for line in compared.lines:
            of_base[prefix + line.metric] = line.base
            for run, found in line.runs.items():
                if line.metric == WIN_RATE.name and trials and trials[run].why_no_verdict:
                    continue  # a number would be taken for a result
                values[run][prefix + line.metric] = found.value
                for name, of_slice in found.slices.items():
                    values[run][f"{prefix}{name}/{line.metric}"] = of_slice.value
                    of_base[f"{prefix}{name}/{line.metric}"] = of_slice.value - of_slice.change
    return values


def as_page(sets: list[ComparedSet]) -> str:
    return render_page("compare.html.jinja", sets=sets, general_text=general_text_notes(sets), limit=SHOWN_CHARACTERS)
