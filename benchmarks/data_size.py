"""Time and peak memory of `trainloop prepare` for ten times the rows, the turns of a chat, or a row's characters."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path


def many_rows(rows, count):
    return (row | {"prompt": f"{number}. {row['prompt']}"} for number, row in enumerate(islice(cycle(rows), count)))


def one_chat(rows, count):
    texts = (row[name] for row in cycle(rows) for name in ("prompt", "completion"))
    turns = zip(cycle(["user", "assistant"]), islice(texts, count))
    return [{"messages": [{"role": role, "content": text} for role, text in turns]}]


def one_text(rows, count):
    text = " ".join(row["prompt"] for row in rows)
    return [{"text": (text * (count // len(text) + 1))[:count]}]


# What grows, how the rows are made, the smaller size, and --long-rows.
CASES = {
    "rows": ("rows", many_rows, 100_000, "cut"),
    "chat-cut": ("turns", one_chat, 2_000, "cut"),
    "chat-split": ("turns", one_chat, 2_000, "split"),
    "text-cut": ("characters", one_text, 1_600_000, "cut"),
    "text-split": ("characters", one_text, 1_600_000, "split"),
}


def prepare(model, rows, long_rows):
    """Seconds without start-up, and the peak in GB."""
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("w") as file:
            for row in rows:
                print(json.dumps(row), file=file)
        words = ["prepare", "--model-name", model, "--train-path", file.name, "--cache-dir", folder]
        command = [sys.executable, "-m", "trainloop", *words, "--long-rows", long_rows]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        times = {line.split()[-1]: time.perf_counter() for line in process.stderr if line.strip()}
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
    return times["tokens."] - times["tokenising."], usage.ru_maxrss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent.parent / "examples" / "orders_train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, help="The smaller size of the case called rows.")
    options = parser.parse_args()
    rows = list(map(json.loads, options.data.read_text(encoding="utf-8").splitlines()))
    for name in options.cases:
        unit, make, size, long_rows = CASES[name]
        if name == "rows" and options.rows:
            size = options.rows
        results = [prepare(options.model, make(rows, count), long_rows) for count in (size, 10 * size)]
        for count, (seconds, peak) in zip((size, 10 * size), results, strict=True):
            print(f"{name}: {count:>10,} {unit}: {seconds:.2f} s, {peak:.2f} GB")
        (small_time, small_peak), (large_time, large_peak) = results
        print(f"{name}: {large_time / small_time:.1f} times the time, {large_peak / small_peak:.2f} times the memory.")


if __name__ == "__main__":
    main()
