"""What --lr auto chooses and costs on four jobs, against full runs at the rates that it tried."""

import argparse
import json
import random
import time
from pathlib import Path

import trainloop
from benchmarks.experiments.common import print_row, read_rows, write_rows
from examples.make_task_rows import pairs
from trainloop.config.stored import run_settings
from trainloop.sweep.sweep import Sweep
from trainloop.sweep.workers import workers

SMALL = "HuggingFaceTB/SmolLM2-135M"
JOBS = ("lora", "full", "classifier", "dpo")


def job(name, options):
    folder = options.output_dir / name
    if name == "classifier":
        settings = {"task": "classification", "model_name": "sentence-transformers/all-MiniLM-L6-v2"}
        settings |= {"train_path": options.banking77 / "train.csv", "test_path": options.banking77 / "test.csv"}
        return settings | {"label_field": "category", "max_steps": 160, "max_test_rows": 500}
    if name == "dpo":
        rows = pairs(random.Random(0))
        settings = {"task": "dpo", "model_name": f"{SMALL}-Instruct", "lora": True}
    else:
        translations = [row for row in read_rows(options.ntrex) if row["task"] == "translate"]
        short = random.Random(0).sample([row for row in translations if len(row["src_segm"]) < 90], 240)
        rows = [{"prompt": f"{row['src_segm']}\nEnglish:", "completion": f" {row['tgt_segm']}"} for row in short]
        settings = {"model_name": SMALL, "lora": name == "lora"}
    paths = {"train_path": write_rows(folder / "train.jsonl", rows[:160])}
    return settings | paths | {"test_path": write_rows(folder / "test.jsonl", rows[160:]), "global_batch_size": 4}


def timed(**settings):
    started = time.perf_counter()
    trainloop.train(**settings, overwrite=True)
    return time.perf_counter() - started


def measure(name, options):
    folder, settings = options.output_dir / name, job(name, options) | {"mx": "no"}
    with_search = timed(**settings, lr="auto", output_dir=folder / "auto")
    chosen = run_settings(folder / "auto")["lr"]
    alone = timed(**settings, lr=chosen, output_dir=folder / "plain")
    scores = sorted(folder.glob("auto/.lr-search/scores/*.json"))
    tried = sorted(float(file.name.partition("lr=")[2].rpartition("-")[0]) for file in scores)

    (folder / "grid").mkdir()
    with workers(1) as run_segments:
        grid = Sweep(folder / "grid", json.loads(json.dumps(settings, default=str)), run_segments)
        grid.run([{"lr": rate} for rate in tried])
    print_row(name, f"chose {chosen:g}", f"{with_search / alone:.2f} times one run's {alone:.0f} s")
    for trial in grid.trials:
        behind = f"{trial.behind.low:+.3g} to {trial.behind.high:+.3g}" if trial.behind else ""
        print_row("", trial.name, trial.status, trial.score.metric, trial.score.value, behind)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ntrex", type=Path, help="rows of the translation task")
    parser.add_argument("--banking77", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/lr-auto"), help="a new folder")
    options = parser.parse_args()
    for name in options.jobs:
        measure(name, options)


if __name__ == "__main__":
    main()
