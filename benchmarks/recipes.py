"""What to expect of the recipes: scores and times on a CPU, and peaks after `make null-cuda-setup`."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cuda_counts import RUN, card
from benchmarks.defaults import rise_of, sample
from benchmarks.experiments.common import print_row, write_rows
from null_cuda import models

RECIPES = Path(__file__).parent.parent / "examples" / "recipes"
# The data set, its training and test rows, the flags that it needs, and the score.
ON_A_CPU = {
    "calls": ("snips", 5000, 700, [], "json"),
    "classifier": ("banking77", 10003, 1540, ["--label-field", "category"], "accuracy"),
    "preferences": ("convincing", 600, 600, [], "pair_accuracy"),
}
ON_GPUS = {
    "8b_on_24gb": (models.SHAPES["llama-3.1-8b"], card(24)),
    "30b_a3b_on_24gb": (models.SHAPES["qwen3-moe-cut"] | {"num_hidden_layers": 48}, card(24)),
    "70b_on_8x80gb": (models.shape("llama", 80, 8192, 28672, 64, 8, 128256), {"NULL_RANKS": "8"}),
}


def score(name, data, folder):
    """With the rise on general text, and the seconds of the whole command."""
    data_set, rows, test_rows, flags, metric = ON_A_CPU[name]
    train = write_rows(folder / "train.jsonl", sample(data, data_set, "train", rows))
    test = write_rows(folder / "test.jsonl", sample(data, data_set, "test", test_rows))
    command = [sys.executable, "-m", "trainloop.finetune", "--config", RECIPES / f"{name}.yaml", *flags]
    command += ["--train-path", train, "--test-path", test, "--output-dir", folder / "run", "--overwrite"]
    started = time.perf_counter()
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - started
    summary = json.loads((folder / "run/summary.json").read_text())
    return summary[metric], rise_of(summary), seconds


def peaks(name):
    """Allocated and reserved, in GB, over three updates of rows that fill the default --ctx-len."""
    shape, device = ON_GPUS[name]
    random.seed(0)
    rows = [{"prompt": models.text(8), "completion": " " + models.text(2039)} for _ in range(48)]
    with tempfile.TemporaryDirectory() as folder:
        model, train = Path(folder, "model"), Path(folder, "rows.jsonl")
        models.write_model(model, shape)
        models.write_rows(train, rows)
        command = [RUN, "python", "-m", "null_cuda.finetune", "--config", RECIPES / f"{name}.yaml", "--max-steps", "3"]
        command += ["--model-name", model, "--train-path", train, "--output-dir", Path(folder, "run")]
        output = subprocess.check_output(command, env=os.environ | device, text=True)
    lines = [json.loads(line) for line in output.splitlines()]
    return [max(line[f"peak_{kind}_gb"] for line in lines) for kind in ("allocated", "reserved")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for each data set, with its train and test file")
    parser.add_argument("--cases", nargs="+", choices=[*ON_A_CPU, *ON_GPUS], default=[*ON_A_CPU, *ON_GPUS])
    parser.add_argument("--output-dir", type=Path, default=Path("runs/recipes"))
    options = parser.parse_args()
    for name in options.cases:
        if name in ON_A_CPU:
            print_row(name, *score(name, options.data, options.output_dir / name))
        else:
            print_row(name, *peaks(name))


if __name__ == "__main__":
    main()
