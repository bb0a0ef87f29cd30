"""What each remedy for forgetting gains and costs on SNIPS, beside the default run. Run it on a quiet machine."""

import argparse
import time
from pathlib import Path

import trainloop
from benchmarks.defaults import JOBS, rise_of, sample, settings_of
from benchmarks.experiments.common import print_row, write_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with snips/ and xquad_context/")
    parser.add_argument("--output-dir", type=Path, default=Path("runs/forgetting"))
    options = parser.parse_args()
    settings = settings_of(JOBS["snips"], options.data, options.output_dir)
    settings["test_path"] = settings["test_path"][:1]
    paragraphs = [{"text": row["context"]} for row in sample(options.data, "xquad_context", "train", 32)]
    general = write_rows(options.output_dir / "general.jsonl", paragraphs)
    variants = {
        "defaults": {},
        "replay": {"replay": True},
        "general rows": {"train_path": [settings["train_path"], general], "train_weights": [95, 5]},
        "usual momentum": {"adam_betas": [0.9, 0.999]},
    }
    trainloop.train(**settings, as_test=True, output_dir=options.output_dir / "warm-up", overwrite=True)

    print_row("", "Test loss", "Rise on general text", "Tokens", "Seconds")
    for name, changes in variants.items():
        started = time.perf_counter()
        summary = trainloop.train(**settings | changes, output_dir=options.output_dir / name, overwrite=True)
        print_row(name, summary["eval_loss"], rise_of(summary), summary["tokens"], time.perf_counter() - started)


if __name__ == "__main__":
    main()
