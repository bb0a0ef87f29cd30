"""The peaks of the recipes for GPUs, on the null device. Run `make null-cuda-setup` first."""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks.cuda_counts import RUN, card
from benchmarks.experiments.common import print_row
from null_cuda import models

RECIPES = Path(__file__).parent.parent / "examples" / "recipes"
CASES = {
    "8b_on_24gb": (models.SHAPES["llama-3.1-8b"], card(24)),
    "30b_a3b_on_24gb": (models.SHAPES["qwen3-moe-cut"] | {"num_hidden_layers": 48}, card(24)),
    "70b_on_8x80gb": (models.shape("llama", 80, 8192, 28672, 64, 8, 128256), {"NULL_RANKS": "8"}),
}


def peaks(name, folder):
    """Allocated and reserved, in GB, over three updates of rows that fill the default --ctx-len."""
    shape, device = CASES[name]
    models.write_model(folder / name, shape)
    command = [RUN, "python", "-m", "null_cuda.finetune", "--config", RECIPES / f"{name}.yaml", "--max-steps", "3"]
    command += [
        "--model-name",
        folder / name,
        "--train-path",
        folder / "rows.jsonl",
        "--output-dir",
        folder / "runs" / name,
    ]
    output = subprocess.check_output(command, env=os.environ | device, text=True)
    lines = [json.loads(line) for line in output.splitlines()]
    return [max(line[f"peak_{kind}_gb"] for line in lines) for kind in ("allocated", "reserved")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        rows = [{"prompt": models.text(8), "completion": " " + models.text(2039)} for _ in range(48)]
        models.write_rows(Path(name, "rows.jsonl"), rows)
        for case in parser.parse_args().cases:
            print_row(case, *peaks(case, Path(name)))


if __name__ == "__main__":
    main()
