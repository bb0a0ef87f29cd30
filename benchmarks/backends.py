"""Two one-thread ranks against one, and each backend's peak memory per rank in full tuning."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.against_trl import make_rows, spread

BACKENDS = {"ddp": [], "fsdp": ["--fsdp"]} | {name: ["--ds-config", name] for name in ("zero1", "zero2", "zero3")}


def train(options, rows, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "rows.jsonl"), Path(folder, "run")
        path.write_text("".join(json.dumps(row) + "\n" for row in make_rows("pairs", options, 2 * rows)))
        words = [sys.executable, "-m", "trainloop.finetune", "--model-name", options.model, "--train-path", path]
        words += ["--output-dir", out, "--mx", "no", "--global-batch-size", rows, *flags]
        done = subprocess.run(list(map(str, words)), env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        events = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        last = {event["event"]: event for event in events}  # the second update; the first warms up
        peak = json.loads((out / "summary.json").read_text())["peak_memory_bytes"] / 1e9
        return (
            last["step"]["tokens"] / last["step"]["step_time"],
            peak,
            last["step"]["step_time"],
            last["save"]["save_time"],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent.parent / "examples" / "orders_train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    pairs = [[train(options, 8, "--lora", "-nd", ranks) for ranks in (1, 2)] for _ in range(options.pairs)]
    print(f"LoRA, two ranks against one: {spread(two[0] / one[0] for one, two in pairs)} times the tokens/s")
    update, save = (statistics.median(two[column] for _, two in pairs) for column in (2, 3))
    print(f"LoRA on two ranks: update {update:.1f} s, save {save:.2f} s", flush=True)
    baseline = None
    for name, flags in BACKENDS.items():
        _, peak, update, save = train(options, 2, "-nd", 2, *flags)
        baseline = baseline or peak
        print(
            f"{name}: {peak:.2f} GB per rank, {peak / baseline:.0%} of DDP; update {update:.1f} s, save {save:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
