"""Time and peak memory of `trainloop prepare` for 100,000 rows and for ten times as many."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path


def prepare(options, count):
    rows = list(map(json.loads, options.data.read_text(encoding="utf-8").splitlines()))
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("w") as file:
            for number, row in enumerate(islice(cycle(rows), count)):
                print(json.dumps(row | {"prompt": f"{number}. {row['prompt']}"}), file=file)
        words = ["prepare", "--model-name", options.model, "--train-path", file.name, "--cache-dir", folder]
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "trainloop", *words], stderr=subprocess.PIPE, text=True)
        times = {line.rpartition(": ")[2].split()[-1]: time.perf_counter() for line in process.stderr if line.strip()}
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        seconds, encoding = time.perf_counter() - started, times["tokens."] - times["tokenising."]
    print(f"{count:>9,} rows: {encoding:.1f} s ({seconds:.1f} s with start-up), {usage.ru_maxrss / 1e6:.2f} GB")
    return encoding, usage.ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent.parent / "examples" / "orders_train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    small, large = prepare(options, options.rows), prepare(options, 10 * options.rows)
    print(f"Ten times the rows: {large[0] / small[0]:.1f} times the time, {large[1] / small[1]:.2f} times the memory.")


if __name__ == "__main__":
    main()
