"""Shows that an update costs the same at the end of a long run, and that a corpus of nodes stays on disk.

The run evaluates and saves after every update. Its model is so tiny that bookkeeping takes most of the time.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests import tiny
from tests.runs import Runs, write_rows
from trainloop.tasks.links.private import Corpus


def long_run(folder, steps, keep):
    settings = {"model_name": tiny.save(folder / "base"), "lora_config": {"r": 1, "target_modules": ["q_proj"]}}
    settings |= {name: write_rows(folder / name, tiny.rows(n)) for name, n in [("train_path", 30), ("test_path", 2)]}
    settings |= {
        "max_steps": steps,
        "save_steps": 1,
        "eval_steps": 1,
        "num_checkpoints_to_keep": keep,
        "patience": steps,
    }
    moments, saves = [], []

    def note(event):
        if event["event"] == "save":
            moments.append(time.perf_counter())
            saves.append(event["save_time"])

    Runs(folder, settings | {"cache_dir": str(folder / "cache")}).train(callbacks=[note])
    tenth = steps // 10
    first, last = (moments[tenth] - moments[0]) / tenth, (moments[-1] - moments[-1 - tenth]) / tenth
    first_save, last_save = statistics.mean(saves[:tenth]), statistics.mean(saves[-tenth:])
    print(
        f"Keeping {keep or 'all'}: an update with all that follows it takes {1000 * first:.1f} ms in the first tenth "
        f"and {1000 * last:.1f} ms in the last ({last / first:.2f} times); its save {1000 * first_save:.1f} and "
        f"{1000 * last_save:.1f} ms ({last_save / first_save:.2f} times)."
    )


def corpus_memory(folder, nodes):
    with (folder / "corpus.tsv").open("w") as file:
        file.writelines(f"{node}\t{f'word {node} ' * 20}\n" for node in range(nodes))
    before = psutil.Process().memory_info().rss
    corpus = Corpus(file.name, folder)
    held = psutil.Process().memory_info().rss - before
    size = Path(file.name).stat().st_size
    print(f"A corpus of {len(corpus):,} nodes and {size / 1e6:.0f} MB holds {held / 1e6:.0f} MB of memory.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--nodes", type=int, default=2_000_000)
    parser.add_argument("--keep", type=int, help="checkpoints; by default all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        corpus_memory(Path(folder), options.nodes)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # two lines of log for each update
    with tempfile.TemporaryDirectory() as folder:
        long_run(Path(folder), options.steps, options.keep)


if __name__ == "__main__":
    main()
