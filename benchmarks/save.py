"""Times a save on two ranks in full tuning, with the bytes that each rank writes and the memory that it adds.

With --against, another checkout of trainloop does the same in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.backends import BACKENDS

ROOT = Path(__file__).parent.parent


def watch_save(launcher, checkpoints):
    """For each rank: GB written, and the most GB resident above what it had when the save began."""
    while not list(checkpoints.glob(".unfinished-step-*")):
        if launcher.poll() is not None:
            sys.exit(launcher.stderr.read())
        time.sleep(0.005)
    ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.environ()["RANK"])
    written = [rank.io_counters().write_bytes for rank in ranks]
    resident = peaks = [rank.memory_info().rss for rank in ranks]
    while not list(checkpoints.glob("step-*")):
        peaks = [max(peak, rank.memory_info().rss) for peak, rank in zip(peaks, ranks, strict=True)]
        time.sleep(0.005)
    written = [(rank.io_counters().write_bytes - start) / 1e9 for start, rank in zip(written, ranks, strict=True)]
    return [*written, *((peak - start) / 1e9 for peak, start in zip(peaks, resident, strict=True))]


def one_save(checkout, model, flags):
    with tempfile.TemporaryDirectory() as name:
        out = Path(name, "run")
        words = [sys.executable, "-m", "trainloop.finetune", "--model-name", model, "--output-dir", out, "-nd", 2]
        words += ["--train-path", ROOT / "examples" / "orders_train.jsonl", "--global-batch-size", 2]
        words += ["--max-steps", 1, "--mx", "no", *flags]
        variables = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        launcher = subprocess.Popen(list(map(str, words)), env=variables, cwd=name, **pipes)
        by_rank = watch_save(launcher, out / "checkpoints")
        launcher.communicate()
        events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        (seconds,) = (event["save_time"] for event in events if event["event"] == "save")
        return [seconds, json.loads((out / "summary.json").read_text())["peak_memory_bytes"] / 1e9, *by_rank]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["ddp", "fsdp", "zero3"])
    parser.add_argument("--against", type=Path)
    parser.add_argument("--pairs", type=int, default=1)
    options = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": options.against.absolute()} if options.against else {})
    for backend in options.backends:
        rounds = [
            {name: one_save(checkout, options.model, BACKENDS[backend]) for name, checkout in checkouts.items()}
            for _ in range(options.pairs)
        ]
        for name in checkouts:
            seconds, peak, *by_rank = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
            written, added = ("{:.2f} and {:.2f} GB".format(*pair) for pair in (by_rank[:2], by_rank[2:]))
            print(f"{backend}, {name}: {seconds:.1f} s; written {written}; added {added}; run's peak {peak:.2f} GB")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
