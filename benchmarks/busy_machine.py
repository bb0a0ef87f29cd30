"""A run's speed alone and beside other busy processes, by how long OpenMP's idle threads spin before they sleep.

Each setting has a process of its own, as OpenMP reads it only once. They take turns, one update at a time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import trainloop

OPENMPS_OWN = 300_000
ROWS = Path(__file__).parent.parent / "examples" / "orders_train.jsonl"


def serve(model, mx):
    """Takes an update for each line that it reads, and prints its tokens per second."""

    def wait_for_its_turn(event):
        if event["event"] == "step":
            print("speed", event["tokens"] / event["step_time"], flush=True)
            if not sys.stdin.readline():
                os._exit(0)

    settings = {"model_name": model, "train_path": ROWS, "lora": True, "global_batch_size": 4, "mx": mx}
    trainloop.train(**settings, output_dir=os.environ["FOLDER"], callbacks=[wait_for_its_turn])


def start(stack, *words, **options):
    process = stack.enter_context(subprocess.Popen([sys.executable, *words], **options))
    stack.callback(process.kill)
    return process


def next_speed(worker):
    return float(next(line for line in worker.stdout if line.startswith("speed")).split()[1])


def speeds(workers, rounds):
    found = {spins: [] for spins in workers}
    for _ in range(rounds):
        for spins, worker in workers.items():
            print(file=worker.stdin, flush=True)
            found[spins].append(next_speed(worker))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--mx", default="no")
    parser.add_argument("--spins", type=int, nargs="+", default=[10_000, 1000])
    parser.add_argument("--others", type=int, default=5, help="busy processes")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.model, options.mx)

    with ExitStack() as stack:
        folder, workers = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for spins in [OPENMPS_OWN, *options.spins]:
            variables = os.environ | {"GOMP_SPINCOUNT": str(spins), "FOLDER": f"{folder}/{spins}"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
            workers[spins] = start(stack, "-m", __spec__.name, *sys.argv[1:], "--serve", env=variables, **pipes)
            next_speed(workers[spins])
        alone = speeds(workers, rounds=15)
        for _ in range(options.others):
            start(stack, "-c", "while True: pass")
        crowded = speeds(workers, rounds=2)

    print("| GOMP_SPINCOUNT | Tokens/s alone | Share of OpenMP's own | Tokens/s beside the others |")
    for spins in workers:
        share = statistics.median(ours / own for ours, own in zip(alone[spins], alone[OPENMPS_OWN], strict=True))
        print(
            f"| {spins} | {statistics.median(alone[spins]):.0f} | {share:.0%} | {statistics.mean(crowded[spins]):.0f} |"
        )
    return None


if __name__ == "__main__":
    main()
