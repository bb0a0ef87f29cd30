"""Kills a run again and again with SIGKILL, and checks that it ends bit-identical to an unbroken one."""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests import tiny
from tests.runs import Runs, assert_same_run, write_rows
from trainloop.finetune import training_function


def train_quietly(settings):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    training_function(settings)


def is_saving(run, since):
    try:
        return any(path.stat().st_mtime > since for path in run.path.glob("checkpoints/.unfinished-*"))
    except FileNotFoundError:  # published while we looked
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    folder = options.folder or Path(tempfile.mkdtemp())
    settings = {"model_name": tiny.save(folder / "base", attention_dropout=0.1, hidden_size=128)}
    settings |= {name: write_rows(folder / name, tiny.rows(n)) for name, n in [("train_path", 30), ("test_path", 5)]}
    settings |= {"max_steps": 4 * options.kills + 60, "save_steps": 1, "eval_steps": 3, "num_checkpoints_to_keep": 2}
    runs = Runs(folder, settings | {"resume": True, "cache_dir": str(folder / "cache")})
    # Each attempt is a process of its own, forked from one that has only imported the libraries.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["trainloop.training.run", "trainloop.tasks.lm", "tests.tiny"])

    def start(name):
        process = processes.Process(target=train_quietly, args=(runs.settings(name),))
        process.start()
        return process

    start("unbroken").join()
    update = statistics.median(runs["unbroken"].column("step_time"))
    save = statistics.median(runs["unbroken"].column("save_time", "save"))
    generator, run, kills, during_saves = random.Random(options.seed), runs["killed"], 0, 0
    while kills < options.kills:
        launched, process = time.time(), start("killed")
        moment = generator.choices(["start-up", "save", "any"], [1, 4, 5])[0]
        # Past start-up, the kill comes at a random time after this attempt's first save has begun.
        while moment != "start-up" and process.is_alive() and not is_saving(run, launched):
            time.sleep(0.001)
        time.sleep(generator.uniform(0, {"start-up": 0.5, "save": save, "any": 3 * (update + save)}[moment]))
        process.kill()
        process.join()
        assert process.exitcode == -9, f"the run ended by itself, with status {process.exitcode}"
        kills += 1
        during_saves += is_saving(run, launched)
    reached = max(run.checkpoints, default=0)
    start("killed").join()
    assert_same_run(run, runs["unbroken"], tolerance=0)
    print(f"{kills} kills, {during_saves} of them during a save, over the first {reached} updates: bit-identical.")
    print(f"A save takes {1000 * save:.1f} ms and an update {1000 * update:.1f} ms.")


if __name__ == "__main__":
    main()
