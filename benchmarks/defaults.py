"""The defaults on real jobs, beside TRL's default settings and a grid at the same cost. It goes on where it stopped."""

import argparse
import csv
import json
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import yaml

import trainloop
from benchmarks.experiments.common import print_row, read_rows, write_rows

LORA = {"model_name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": True}
# Those of TRL 1.20: its configs, and transformers' TrainingArguments under them. They cost three times the tokens.
TRL = {"lr": 2e-5, "global_batch_size": 8, "num_epochs": 3, "warmup_steps": 0}
TRL_LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}


@dataclass
class Job:
    data: str
    rows: int
    test_rows: int
    settings: dict = field(default_factory=LORA.copy)  # none of them says how to train
    metric: str = "test/eval_loss"
    trl: dict = field(default_factory=dict)  # where that task's defaults differ


GSM8K = LORA | {"prompt_field": "question", "completion_field": "answer"}
TRANSLATION = LORA | {"task": "translation", "max_new_tokens": 1, "num_beams": 1}  # only its loss is compared
CLASSIFIER = {
    "task": "classification",
    "model_name": "sentence-transformers/all-MiniLM-L6-v2",
    "label_field": "category",
}
JOBS = {
    # The rules were fitted on these four.
    "snips": Job("snips", 600, 100),
    "ntrex": Job("ntrex_translation", 400, 80, TRANSLATION, "eval_loss"),
    "banking77": Job("banking77", 1000, 500, CLASSIFIER, "accuracy", trl={"lr": 5e-5}),
    "convincing": Job("convincing", 200, 150, LORA | {"task": "dpo"}, "eval_loss", trl={"lr": 1e-6}),
    # These played no part in that.
    "mts_dialog": Job("mts_dialog", 130, 50),
    "gsm8k": Job("gsm8k", 180, 40, GSM8K),
    "casino_chat": Job("casino_chat", 90, 20),
    "gsm8k-larger": Job("gsm8k", 540, 40, GSM8K),
    "mts_dialog-360M": Job("mts_dialog", 130, 50, LORA | {"model_name": "HuggingFaceTB/SmolLM2-360M-Instruct"}),
    "casino_chat-full": Job("casino_chat", 90, 20, LORA | {"lora": False}),
}


def sample(data, name, split, count):
    (file,) = (data / name).glob(f"{split}.*")
    if file.suffix == ".csv":
        with file.open(encoding="utf-8", newline="") as lines:
            rows = list(csv.DictReader(lines))
    else:
        rows = read_rows(file)
    random.Random(0).shuffle(rows)
    return rows[:count]


def settings_of(job, data, folder):
    """A job of --task lm is also scored on XQuAD's paragraphs, to check the built-in general text against."""
    train = write_rows(folder / "train.jsonl", sample(data, job.data, "train", job.rows))
    tests = [write_rows(folder / "test.jsonl", sample(data, job.data, "test", job.test_rows))]
    if "task" not in job.settings:
        paragraphs = [{"text": row["context"]} for row in sample(data, "xquad_context", "test", 12)]
        tests.append(write_rows(folder / "xquad.jsonl", paragraphs))
    return job.settings | {"train_path": train, "test_path": tests}


def train(folder, **settings):
    """The summary. A run that has finished is not repeated."""
    return trainloop.train(**settings, output_dir=folder, resume=True)


def timed(folder, settings):
    """The summary of a new run, and its seconds."""
    started = time.perf_counter()
    summary = trainloop.train(**settings, output_dir=folder, overwrite=True)
    return summary, time.perf_counter() - started


def warm_up(folder, settings):
    """Or the first run that is timed would pay for the imports and the caches."""
    timed(folder / "warm-up", settings | {"as_test": True})


def first_evaluation(folder):
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return next(event for event in events if event["event"] == "eval")


def rise_of(summary):
    return summary.get("general_text", {}).get("rise", "")


def measure(job, data, folder):
    """Returns the base model's evaluation, and each run's summary by its name."""
    settings = settings_of(job, data, folder)
    runs = {"defaults": train(folder / "defaults", **settings, eval_at_start=True)}
    chosen = yaml.safe_load((folder / "defaults/config.yaml").read_text())
    ours = {name: chosen[name] for name in ("lr", "global_batch_size", "num_epochs", "adam_betas")}
    rate, batch = ours["lr"], ours["global_batch_size"]
    grid = [("lr", rate / 3), ("lr", rate * 3), ("global_batch_size", batch // 2), ("global_batch_size", batch * 4)]
    for name, value in grid:
        runs[f"{name}={value:.2g}"] = train(folder / f"{name}={value:.2g}", **settings | ours | {name: value})
    adapter = {"lora_config": TRL_LORA} if settings.get("lora") else {}
    runs["TRL"] = train(folder / "TRL", **settings | TRL | job.trl | adapter)
    return first_evaluation(folder / "defaults"), runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for each data set, with its train and test file")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--output-dir", type=Path, default=Path("runs/defaults"))
    options = parser.parse_args()
    results = {name: measure(JOBS[name], options.data, options.output_dir / name) for name in options.jobs}

    print_row("Job", "Base", "Defaults", "TRL's", "Best of the grid", "At", "Share of its gain", "General text")
    rises = []
    for name, (base, runs) in results.items():
        metric = JOBS[name].metric
        scores = {run: summary[metric] for run, summary in runs.items()}
        ours, trl = scores.pop("defaults"), scores.pop("TRL")
        best = (max if metric == "accuracy" else min)(scores, key=scores.get)
        share = (ours - base[metric]) / (scores[best] - base[metric])
        print_row(name, base[metric], ours, trl, scores[best], best, f"{share:.0%}", rise_of(runs["defaults"]))
        if "xquad/eval_loss" in base:
            rises += [(rise_of(each), each["xquad/eval_loss"] - base["xquad/eval_loss"]) for each in runs.values()]
    if rises:
        correlation = np.corrcoef(np.transpose(rises))[0, 1]
        print(
            f"Over {len(rises)} runs, the rises on general text and on XQuAD have a correlation of {correlation:.3f}."
        )


if __name__ == "__main__":
    main()
