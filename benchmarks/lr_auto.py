"""What --lr auto chooses, gains and costs, beside the default run. Run it on a quiet machine."""

import argparse
from pathlib import Path

from benchmarks.defaults import JOBS, settings_of, timed, warm_up
from benchmarks.experiments.common import print_row
from trainloop.config.stored import run_settings


def measure(name, data, folder):
    job = JOBS[name]
    settings = settings_of(job, data, folder)
    warm_up(folder, settings)
    plain, alone = timed(folder / "defaults", settings)
    searched, with_search = timed(folder / "auto", settings | {"lr": "auto"})
    rates = [run_settings(folder / run)["lr"] for run in ("defaults", "auto")]
    print_row(name, *rates, plain[job.metric], searched[job.metric], alone, with_search / alone)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for each data set, with its train and test file")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["gsm8k", "banking77", "convincing"])
    parser.add_argument("--output-dir", type=Path, default=Path("runs/lr-auto"))
    options = parser.parse_args()
    print_row("Job", "Default rate", "Chosen", "Score at the default", "At the chosen", "Seconds of a run", "Cost")
    for name in options.jobs:
        measure(name, options.data, options.output_dir / name)


if __name__ == "__main__":
    main()
