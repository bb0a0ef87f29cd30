"""report.html: one offline page for a run, or for several side by side. It is built from the output folders alone."""

import html
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from trainloop.config.tasks.grpo import ROLLOUTS
from trainloop.data.seen import LEFT_OUT, SCORED, describe_seen
from trainloop.errors import UsageError, describe_size
from trainloop.monitor.events import SAMPLING_LABELS, TIME_LABELS, Event, read_events
from trainloop.monitor.progress import Progress
from trainloop.monitor.rollouts import EPISODES_SHOWN, sample_of_run, spread

MAX_POINTS = 1500
COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777"]
NAMES = ("output_dir", "run_name", "model_name")  # the top table has them anyway
NOT_CHARTED_APART = ("eval_loss", "eval_time")
OF_SAMPLING = {
    "flat_groups": "Share of groups with equal rewards",
    "answer_length": "Tokens per answer",
    "cut_off": "Share of answers cut off",
    "entropy": "Entropy per token",
    "judge_unread": "Share of answers that the judge gave no score",
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_errors": "Failed calls per episode",
    "sampler_mismatch": "Gap between sampler and trainer, per token",
    "tool_time": "Seconds of tools",
    "sampling_time": "Seconds of sampling",
    "reward_time": "Seconds of rewarding",
}
SHARES_OF_SAMPLING = ("flat_groups", "cut_off", "judge_unread")
RISE = 1.02  # smaller ones come and go
TRAINING_RISE = 1.1  # its rows differ from one update to the next
FAR_ABOVE, LEAST_RISE = 1.25, 0.25  # a diverged loss is above its start by this factor, and this much besides
LARGE_FORGETTING = 0.1  # a rise of the loss on general text
ROWS_AT_THE_START = 4  # fewer say too little about it


@dataclass
class RunFiles:
    folder: Path
    name: str
    colour: str
    events: list[Event]
    settings: dict[str, Any]
    summary: dict[str, Any]
    progress: Progress | None = None  # known only to the run itself

    @property
    def is_live(self) -> bool:
        return self.progress is not None and not self.summary

    def episodes(self) -> list[dict[str, Any]]:
        """From all parts of the run. Where no rollouts were kept, its events have a few."""
        events = self.of_kind("training_samples")
        in_events = [{"step": event["step"]} | sample for event in events for sample in event["samples"]]
        kept = sample_of_run(self.folder / ROLLOUTS)
        first_kept = kept[0]["step"] if kept else math.inf
        return spread([sample for sample in in_events if sample["step"] < first_kept], EPISODES_SHOWN) + kept

    def divergence(self) -> str | None:
        return describe_divergence(self.of_kind("step"), self.settings.get("global_batch_size") or 1)

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def last(self, kind: str) -> Event:
        return next((event for event in reversed(self.events) if event["event"] == kind), {})

    def result(self) -> Event:
        """The evaluation of the exported step or, until there is one, the last."""
        exported = (event for event in self.of_kind("eval") if event["step"] == self.summary.get("exported_step"))
        return next(exported, self.last("eval"))

    def headline(self) -> str | None:
        """The metric that ranks its checkpoints. Until a summary names it, the first one that is no loss."""
        evaluation = self.last("eval")
        measured = [name for name, value in evaluation.items() if isinstance(value, float)]
        candidates = [self.summary.get("headline"), *(name for name in measured if not name.startswith("eval_"))]
        return next((name for name in candidates if name in evaluation and name != "eval_loss"), None)

    def warning(self) -> str | None:
        exported_step = self.summary.get("exported_step")
        if divergence := self.divergence():
            return divergence
        overfitting = _describe_overfitting(self.of_kind("step"), self.of_kind("eval"), exported_step)
        return " ".join(filter(None, [overfitting, describe_forgetting(self.general_rise())])) or None

    def general_rise(self) -> float | None:
        return self.summary.get("general_text", {}).get("rise")

    def seen_rows(self) -> str:
        return describe_seen(self.result().get(LEFT_OUT, 0), self.result().get(SCORED, 0))

    def export_size(self) -> str:
        size = self.summary.get("export_bytes")
        return describe_size(size) if isinstance(size, int) else "-"

    def line(self, kind: str, metric: str, label: str = "", **style: Any) -> dict[str, Any]:
        points = [(e["step"], e[metric]) for e in self.of_kind(kind) if _is_finite(e.get(metric))]
        # A long run is thinned to each stretch's highest point, so that spikes stay visible.
        stretch = max(1, math.ceil(len(points) / MAX_POINTS))
        points = [max(points[i : i + stretch], key=lambda point: point[1]) for i in range(0, len(points), stretch)]
        return {
            "x": [step for step, _ in points],
            "y": [value for _, value in points],
            "name": html.escape(f"{self.name} {label}".strip(), quote=False),  # plotly reads tags in names
            "mode": "lines+markers" if kind == "eval" or len(points) < 3 else "lines",
            "line": {"color": self.colour, "width": 1.6} | style,
            "meta": {"has_diverged": self.divergence() is not None},
            "opacity": 0.55 if label == "training" else 1,
        }


def render_report(folders: list[Path], ranking: list[list[str]] | None = None, remarks: Sequence[str] = ()) -> str:
    """A sweep has a `ranking`, with the header first and then the winner."""
    runs = [read_run(folder, COLOURS[index % len(COLOURS)]) for index, folder in enumerate(folders)]
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder)
    return render_runs(runs, ranking, remarks)


def render_runs(runs: list[RunFiles], ranking: list[list[str]] | None = None, remarks: Sequence[str] = ()) -> str:
    setting_names = [name for run in runs for name in run.settings]
    settings = {name: [run.settings.get(name) for run in runs] for name in setting_names}
    charts = _charts(runs)
    differing = [name for name, values in settings.items() if name not in NAMES and values.count(values[0]) < len(runs)]
    return render_page(
        "report.html.jinja",
        runs=runs,
        ranking=ranking,
        remarks=remarks,
        charts=charts,
        differing=differing,
        settings=settings,
        number=_number,
        plotly=files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    )


def render_run(folder: Path, progress: Progress) -> str:
    """Of a run that may still go on."""
    return render_runs([replace(read_run(folder), progress=progress)])


def render_curves(folder: Path) -> str:
    """For a notebook: the losses and the scores as plain SVG, which shows without scripts and stays small."""
    run = replace(read_run(folder), name="")
    charts = takewhile(lambda chart: chart["title"] != "Learning rate", _charts([run]))
    return render_page("curves.html.jinja", run=run, charts=charts, colours=COLOURS, number=_number)


def read_run(folder: Path, colour: str = COLOURS[0]) -> RunFiles:
    if not (folder / "metrics.jsonl").is_file():
        raise UsageError(f"{folder} is not a run's output folder: it has no metrics.jsonl.")
    settings = _read_mapping(folder / "config.yaml", lambda text: yaml.load(text, yaml.CSafeLoader))
    summary = _read_mapping(folder / "summary.json", json.loads)
    events = read_events(folder / "metrics.jsonl")
    for event in events:
        if event.get("step_time") and "tokens" in event:
            event["tokens_per_second"] = event["tokens"] / event["step_time"]
    return RunFiles(folder, str(settings.get("run_name") or folder.resolve().name), colour, events, settings, summary)


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    """The page does without a file that is missing or damaged."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        if isinstance(content := parse(path.read_bytes()), dict):
            return content
    return {}


def _charts(runs: list[RunFiles]) -> list[dict[str, Any]]:
    def evaluations(run: RunFiles, metric: str) -> list[dict[str, Any]]:
        by_set = [name for name in run.last("eval") if name.endswith(f"/{metric}")]
        dashes = ["dot", "dash", "dashdot", "longdash"]
        lines = [run.line("eval", name, name.rpartition("/")[0], dash=dashes[i % 4]) for i, name in enumerate(by_set)]
        return [run.line("eval", metric, "test", width=2.5), *lines]

    def seconds(run: RunFiles) -> dict[str, Any]:
        labels = {name: label for name, label in SAMPLING_LABELS.items() if name in run.last("step")} | TIME_LABELS
        totals = [sum(event.get(name) or 0 for event in run.events) for name in labels]
        return {
            "type": "bar",
            "x": [*labels.values()] if any(totals) else [],
            "y": totals,
            "name": run.line("", "")["name"],
            "marker": {"color": run.colour},
        }

    charts: dict[str, list[dict[str, Any]]] = {"Loss": []}
    for run in runs:
        charts["Loss"] += [run.line("step", "train_loss_batch", "training"), *evaluations(run, "eval_loss")]
    scores: set[str] = set()  # the titles of the charts that may show a share
    measured = [name for run in runs for name, value in run.last("eval").items() if isinstance(value, float)]
    for name in measured:
        if "/" not in name and name not in NOT_CHARTED_APART:
            title = name.replace("_", " ").capitalize()
            charts[title] = [line for run in runs for line in evaluations(run, name)]
            if not name.startswith("eval_"):  # as the means of a task's own sums do
                scores.add(title)
    of_sampling = [
        name for run in runs for name in run.last("step") if name.startswith("reward") or name in OF_SAMPLING
    ]
    for name in dict.fromkeys(of_sampling):
        title = OF_SAMPLING.get(name) or name.replace("_", " ").capitalize()
        charts[title] = [run.line("step", name, "training") for run in runs] + charts.get(title, [])
        if name in SHARES_OF_SAMPLING or name not in OF_SAMPLING:  # or a reward
            scores.add(title)
    charts["Learning rate"] = [run.line("step", "learning_rate") | {"meta": {}} for run in runs]
    charts["Gradient norm, before clipping"] = [run.line("step", "grad_norm") for run in runs]
    charts["Tokens per second"] = [run.line("step", "tokens_per_second") for run in runs]
    charts["Where the time goes, in seconds"] = [seconds(run) for run in runs]

    with_points = {title: [trace for trace in traces if trace["x"]] for title, traces in charts.items()}
    return [
        {"title": title, "traces": traces, "range": _range(traces, title in scores)}
        for title, traces in with_points.items()
        if traces
    ]


def _range(traces: list[dict[str, Any]], is_a_score: bool) -> list[float] | None:
    """None leaves it to plotly. A run that has diverged does not count, since it would flatten the others."""
    if is_a_score and all(0 <= y <= 1 for trace in traces for y in trace["y"]):
        return [0, 1]  # so that a small change in a share does not look large
    values = [y for trace in traces if not trace.get("meta", {}).get("has_diverged") for y in trace["y"]]
    highest = max(y for trace in traces for y in trace["y"])
    if not values or highest <= max(values) + (span := max(values) - min(values)) or not span:
        return None
    return [min(values) - 0.05 * span, max(values) + 0.25 * span]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"


def as_text_table(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def render_page(template: str, **values: Any) -> str:
    """All values are escaped, so users' text stays text."""
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)


# Warnings: a model that has forgotten, a training loss that has diverged, and a test loss that has turned up again


def describe_forgetting(rise: float | None) -> str | None:
    if rise is None or not rise >= LARGE_FORGETTING:
        return None
    return (
        f"The model has forgotten some of what it knew: its loss on general text is up by {rise:.2f}. If it must do "
        "more than this task, train it less. Under --task lm or translation, you can instead add general rows, with "
        "--replay or --train-weights."
    )


def describe_divergence(steps: list[Event], rows_per_update: int) -> str | None:
    losses = [event["train_loss_batch"] for event in steps if "train_loss_batch" in event and "reward" not in event]
    losses = [loss if isinstance(loss, int | float) and not math.isnan(loss) else math.inf for loss in losses]
    if len(losses) < 2:
        return None
    start = fmean(losses[: math.ceil(ROWS_AT_THE_START / rows_per_update)])
    last = sorted(losses[1:][-max(3, len(losses) // 10) :])
    end = last[len(last) // 3]  # not a spike, or a batch of hard rows
    if not end > FAR_ABOVE * abs(start) + LEAST_RISE:
        return None
    return (
        f"The training loss began at {start:.4g} and ends far above that, at {end:.4g}. The run has diverged, "
        "and the model is likely worse than before. Lower --lr."
    )


def _describe_overfitting(steps: list[Event], evaluations: list[Event], exported_step: int | None) -> str | None:
    test_losses = _finite(evaluations, "eval_loss")
    if len(test_losses) < 2:
        return None
    best, last = min(test_losses, key=test_losses.__getitem__), max(test_losses)
    if not test_losses[last] > RISE * test_losses[best] > 0:
        return None
    lowest, latest = test_losses[best], test_losses[last]
    rise = f"The test loss was lowest at update {best}, and has risen from {lowest:.4g} to {latest:.4g}"

    training_losses = _finite(steps, "train_loss_batch")
    window = max(1, (last - best) // 3)
    then = [loss for step, loss in training_losses.items() if abs(step - best) <= window]
    now = [loss for step, loss in training_losses.items() if last - window < step <= last]
    if then and now and fmean(now) > TRAINING_RISE * fmean(then):
        return f"{rise}. The training loss has risen too, so --lr may be too high."
    if exported_step == best:
        return f"{rise}. That is overfitting, but the export is from before it."
    return f"{rise}. That is overfitting: train less, add rows, or use --export-best."


def _finite(events: list[Event], name: str) -> dict[int, float]:
    return {event["step"]: event[name] for event in events if _is_finite(event.get(name))}
