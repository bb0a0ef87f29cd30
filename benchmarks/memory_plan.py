"""Holds the peaks that `trainloop check` foresees against those of real runs on this machine's CPUs.

The models are random, at about 60 million parameters. The memory model's constants for CPUs were set on Llama alone.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests import tiny
from tests.runs import write_rows
from trainloop import cli

_SIZES = {"hidden_size": 512, "num_hidden_layers": 10, "num_attention_heads": 8, "vocab_size": 32000}
_SIZES |= {"intermediate_size": 1536, "num_key_value_heads": 2, "max_position_embeddings": 1024}
MODELS = {
    "llama": _SIZES,
    "gemma2": _SIZES | {"head_dim": 64, "sliding_window": 128, "vocab_size": 64000},
    "gpt2": {"n_embd": 640, "n_head": 10, "num_hidden_layers": 8, "vocab_size": 50257, "max_position_embeddings": 1024},
    "qwen3_moe": _SIZES | {"head_dim": 64, "num_experts": 8, "moe_intermediate_size": 256, "num_hidden_layers": 8},
}
BACKENDS = {"single": [], "ddp": ["-nd", 2], "fsdp": ["-nd", 2, "--fsdp"]}
BACKENDS |= {name: ["-nd", 2, "--ds-config", name] for name in ("zero1", "zero2", "zero3")}


def make_rows(count):
    generator = random.Random(0)

    def text(fewest, most):
        return " ".join(generator.choices(tiny.WORDS, k=generator.randint(fewest, most)))

    return [{"prompt": text(20, 60), "completion": " " + text(40, 160)} for _ in range(count)]


def foreseen(flags, backend):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        cli.main(["check", "--json", *flags])
    return json.loads(printed.getvalue())["plan"][backend]["peak_gb"]


def measured(flags, folder):
    words = [sys.executable, "-m", "trainloop.finetune", *flags, "--output-dir", str(folder), "--overwrite"]
    done = subprocess.run(words, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads((folder / "summary.json").read_text())["peak_memory_bytes"] / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=MODELS, default=["gemma2", "gpt2", "qwen3_moe"])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["single", "ddp"])
    parser.add_argument("--methods", nargs="+", choices=["lora", "full"], default=["lora", "full"])
    parser.add_argument("--mx", default="no")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = write_rows(folder / "rows.jsonl", make_rows(24))
        for family in options.families:
            model = tiny.save(folder / family, family, torch.bfloat16, initializer_range=0.02, **MODELS[family])
            for method, backend in itertools.product(options.methods, options.backends):
                flags = ["--model-name", model, "--train-path", rows, "--mx", options.mx, "--global-batch-size", 8]
                flags = list(map(str, [*flags, *BACKENDS[backend], *["--lora"] * (method == "lora")]))
                real = measured(flags, folder / "run")
                plan = foreseen([*flags, "--plan-for", "cpu"], backend)
                print(f"{family} {method} {backend}: {plan:.2f} GB foreseen, {real:.2f} real, {plan / real - 1:+.0%}")
                sys.stdout.flush()


if __name__ == "__main__":
    main()
