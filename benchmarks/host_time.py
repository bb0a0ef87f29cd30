"""How long the host takes to issue one LoRA update, with and without --compile.

The models have their real depth, and are too narrow for arithmetic to count. An update is one short row, so that a CPU
calls attention as often as a GPU does. The two kinds of run take turns, on one thread.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

import torch

import trainloop
from benchmarks import random_model
from benchmarks.against_trl import spread
from trainloop.models.fast import batch as batch_module

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
UPDATES, WARM_UP = 40, 5
TOKENS = 4
ROW = {"text": " cat" * TOKENS}


def milliseconds(model, folder, **settings):
    """The medians of an update, and of its forward and backward pass."""
    events = []
    summary = trainloop.train(
        model_name=model,
        train_data=[ROW] * UPDATES,
        output_dir=folder / "run",
        overwrite=True,
        lora_config=LORA,
        global_batch_size=1,
        callbacks=[events.append],
        **settings,
    )
    assert ("compile" in summary["route"]) == settings["compile"], summary["route"]
    steps = [event for event in events if event["event"] == "step"][WARM_UP:]
    update = statistics.median(step["step_time"] for step in steps)
    passes = statistics.median(step["fwd_time"] + step["bwd_time"] for step in steps)
    return 1000 * update, 1000 * passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=random_model.SHAPES, default=list(random_model.SHAPES))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--mx", choices=["bf16", "no"], default="bf16")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up for each product in bf16 is the CPU's arithmetic too
    batch_module.SMALLEST_STEP = TOKENS  # so that compiling adds no padding
    logging.disable(logging.INFO)
    print(torch.cpu.get_capabilities()["cpu_name"])
    print("| Shape | Update, ms | Compiled | Ratio | Forward and backward, ms | Compiled | Ratio |")
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            model = random_model.save(folder / "model", name, narrow=True)
            plain, compiled = [], []
            for _ in range(options.pairs):
                plain.append(milliseconds(model, folder, mx=options.mx, compile=False))
                compiled.append(milliseconds(model, folder, mx=options.mx, compile=True))
        cells = [name]
        for before, after in zip(zip(*plain, strict=True), zip(*compiled, strict=True), strict=True):
            cells += [f"{statistics.median(before):.0f}", f"{statistics.median(after):.0f}"]
            cells.append(spread(one / other for one, other in zip(before, after, strict=True)))
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
