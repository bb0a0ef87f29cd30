"""Memory on one long row under LoRA: within a limit, beside TRL as it saves most memory, and split over two ranks.

Attention makes a row that fills 8 GB take hours on a CPU, so its length is extrapolated from two shorter ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import against_trl
from tests.runs import as_flags

# TRL recomputes every layer and chunks its loss by default. It also gets the allocator that trainloop uses here.
SMALLEST_TRL = {"rows_at_once": 1}, {"MALLOC_MMAP_THRESHOLD_": str(2**18), "THP_MEM_ALLOC_ENABLE": "1"}
TOO_LITTLE_GB = 0.5  # so that trainloop does all it can, as it would on a row that fills its limit


def one_row(options, folder, tokens, **settings):
    settings |= {"global_batch_size": 1, "max_steps": 1, "ctx_len": tokens}
    return against_trl.make_spec(against_trl.Workload("long", settings), options, folder)


def within_a_limit(options, folder):
    result = against_trl.run(one_row(options, folder, options.tokens[0], memory_limit=2), folder, "trainloop")
    print(f"{options.tokens[0]} tokens under --memory-limit 2 peak at {result['peak_gb']:.2f} GB.", flush=True)


def longest_rows(options, folder):
    results = {"trainloop": [], "trl": []}
    for tokens in options.tokens:
        spec = one_row(options, folder, tokens, memory_limit=TOO_LITTLE_GB)
        results["trainloop"].append(against_trl.run(spec, folder, "trainloop"))
        results["trl"].append(against_trl.run(spec, folder, "trl", SMALLEST_TRL[0], **SMALLEST_TRL[1]))
    for tool, runs in results.items():
        low, high = (run["training_peak_gb"] for run in runs)
        per_token = (high - low) / (options.tokens[1] - options.tokens[0])
        longest = options.tokens[1] + (8 - high) / per_token
        print(
            f"{tool}: {low:.2f} and {high:.2f} GB, so {1e6 * per_token:.0f} kB a token and {longest:,.0f} tokens in "
            f"8 GB. The longer row takes {runs[1]['seconds'][0]:.0f} s, at a loss of {runs[1]['losses'][0]:.5f}.",
            flush=True,
        )


def over_two_ranks(options, folder):
    """With nothing recomputed. What does not grow with the row cancels out."""
    lengths = options.tokens[0] // 4, options.tokens[0] // 2
    for ranks in (1, 2):
        peaks = []
        for tokens in lengths:
            settings = one_row(options, folder, tokens, memory_limit=10)["settings"]
            settings |= {"num_devices": ranks, "sequence_parallel": ranks, "output_dir": folder / "run"}
            words = [sys.executable, "-m", "trainloop.finetune", "--overwrite", *as_flags(settings)]
            subprocess.run(words, check=True, capture_output=True)
            peaks.append(json.loads((folder / "run" / "summary.json").read_text())["peak_memory_bytes"])
        per_token = (peaks[1] - peaks[0]) / (lengths[1] - lengths[0])
        print(f"--sequence-parallel {ranks}: each rank holds {per_token / 1e3:.0f} kB a token of the row.", flush=True)


def main():
    parts = {"limit": within_a_limit, "longest": longest_rows, "ranks": over_two_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).parent.parent / "examples" / "orders_train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, nargs=2, default=[4096, 8192])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.set_defaults(settings={})
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
