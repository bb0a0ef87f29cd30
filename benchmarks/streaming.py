"""Time to the first update, peak memory and the data's share of a step, for streams of 10 MB, 100 MB and 1 GB."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks.experiments.common import print_row, read_rows

UPDATES = 6


def write_corpus(path, rows, megabytes):
    with path.open("w", encoding="utf-8") as file:
        size = 0
        for number, row in enumerate(cycle(rows)):
            size += file.write(json.dumps({"text": f"{number}. {row['question']} {row['answer']}"}) + "\n")
            if size >= megabytes * 1e6:
                return


def train(model, corpus, output):
    """Seconds from the launch to the start of the first update."""
    flags = ["--model-name", model, "--train-path", corpus, "--output-dir", output, "--cache-dir", corpus.parent]
    flags += ["--streaming", "--lora", "--mx", "no", "-bs", "8", "--max-steps", str(UPDATES)]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "trainloop", "finetune", *flags], stderr=subprocess.PIPE) as process:
        (waited,) = [time.perf_counter() - started for line in process.stderr if b" updates of " in line]
    assert process.returncode == 0
    return waited


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K, as JSON lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    options = parser.parse_args()
    rows = read_rows(options.data)
    print_row("MB", "Launch to first update, s", "Peak GB", "Data's share of a step")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        for index, megabytes in enumerate([1, *options.megabytes]):  # the first run pays for the start-up check
            write_corpus(corpus, rows, megabytes)
            output = Path(folder, str(index))
            waited = train(options.model, corpus, output)
            steps = [event for event in read_rows(output / "metrics.jsonl") if event["event"] == "step"]
            share = statistics.median(step["data_time"] / step["step_time"] for step in steps)
            peak = json.loads((output / "summary.json").read_text())["peak_memory_bytes"] / 1e9
            if index:
                print_row(megabytes, waited, peak, f"{share:.2%}")


if __name__ == "__main__":
    main()
