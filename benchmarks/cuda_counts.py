"""What an update of LoRA costs on the null device, against our targets. Run `make null-cuda-setup` first."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from null_cuda import models

RUN = Path(__file__).parent.parent / "null_cuda/run"
QLORA = "--load-in-4bit --global-batch-size 1 --max-steps 3"


@dataclass
class Case:
    model: str
    flags: str
    targets: dict[str, float]  # the most that each figure should be
    tokens: int | None = None  # in each row, unless the rows are short
    card: dict[str, str] = field(default_factory=dict)


def card(gib):
    return {"NULL_GB": str(gib), "NULL_SM": "89"}


CASES = {
    "0.6b": Case("qwen3-0.6b", "--max-steps 20", {"launches": 3865}),
    "8b": Case("llama-3.1-8b", "--max-steps 20", {"launches": 4457, "allocated GB": 31, "reserved / allocated": 1.25}),
    "8b-compiled": Case("llama-3.1-8b", "--max-steps 40 --compile", {"launches": 66}),
    "qlora-2k": Case("llama-3.1-8b", QLORA, {"launches": 7000}, 2048, card(8)),
    "qlora-78k": Case("llama-3.1-8b", QLORA, {"pinned GB": 22}, 78_000, card(24)),
    "qlora-175k": Case("llama-3.1-8b", QLORA, {}, 175_000, card(24)),
}


def measure(case, folder):
    rows = folder / (f"rows-{case.tokens}.jsonl" if case.tokens else "rows.jsonl")
    command = [RUN, "python", "-m", "null_cuda.finetune", "--model-name", folder / case.model, "--train-path", rows]
    command += ["--output-dir", folder / "run", "--overwrite", "--lora-r", "16", "--ctx-len", str(case.tokens or 2048)]
    output = subprocess.check_output([*command, *case.flags.split()], env=os.environ | case.card, text=True)
    lines = [json.loads(line) for line in output.splitlines()]
    later = lines[2:]  # the first update also makes the optimiser's state
    allocated, reserved = (max(line[f"peak_{kind}_gb"] for line in lines) for kind in ("allocated", "reserved"))
    return {
        "launches": statistics.median(line["launches"] for line in later),
        "waits": statistics.median(line["waits"] for line in later),
        "host ms": statistics.median(line["host_cpu_ms"] for line in later),
        "allocated GB": allocated,
        "reserved GB": reserved,
        "reserved / allocated": round(reserved / allocated, 2),
        "pinned GB": max(line["pinned_host_gb"] for line in lines),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models.write_all(Path(folder), [case.tokens for case in CASES.values() if case.tokens])
        for name in options.cases:
            figures = measure(CASES[name], Path(folder))
            shares = {figure: round(figures[figure] / most, 2) for figure, most in CASES[name].targets.items()}
            print(json.dumps({"case": name} | figures | {"share of the target": shares}), flush=True)


if __name__ == "__main__":
    main()
