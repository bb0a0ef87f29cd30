"""What each remedy for forgetting gains and costs on SNIPS, beside the default run. Run it on a quiet machine."""

import argparse
from pathlib import Path

from benchmarks.against_trl import spread
from benchmarks.defaults import JOBS, rise_of, sample, settings_of, timed, warm_up
from benchmarks.experiments.common import print_row, write_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with snips/ and xquad_context/")
    parser.add_argument("--pairs", type=int, default=3, help="of runs without and with --replay, which take turns")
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
    warm_up(options.output_dir, settings)

    print_row("", "Test loss", "Rise on general text", "Tokens", "Seconds")
    seconds = {name: [] for name in variants}
    for name in ["defaults", "replay"] * options.pairs + ["general rows", "usual momentum"]:
        summary, took = timed(options.output_dir / name, settings | variants[name])
        seconds[name].append(took)
        print_row(name, summary["eval_loss"], rise_of(summary), summary["tokens"], took)
    ratios = [replay / plain for plain, replay in zip(seconds["defaults"], seconds["replay"], strict=True)]
    print(f"A run with --replay takes {spread(ratios)} times as long.")


if __name__ == "__main__":
    main()
