"""The four preference tasks on people's judgements of which argument is more convincing, at several rates."""

import argparse
import math
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.defaults import LORA, first_evaluation, rise_of, sample, train
from benchmarks.experiments.common import print_row, write_rows

PAIRS, TEST_PAIRS, GROUP_SIZE = 200, 150, 4
TASKS = {"dpo": {}, "kto": {}, "reward": {}, "grouped-preference": {"num_samples": 0, "eval_at_start": True}}


def groups_from(pairs, count):
    """Arguments for one stance, each rewarded with the share of its comparisons that it has won."""
    outcomes = defaultdict(lambda: defaultdict(list))
    for pair in pairs:
        outcomes[pair["prompt"]][pair["chosen"]].append(1)
        outcomes[pair["prompt"]][pair["rejected"]].append(0)
    groups = []
    for prompt, by_argument in outcomes.items():
        arguments = list(by_argument)
        for start in range(0, len(arguments) - GROUP_SIZE + 1, GROUP_SIZE):
            members = arguments[start : start + GROUP_SIZE]
            groups.append(
                {"prompt": prompt, "completions": members, "rewards": [fmean(by_argument[m]) for m in members]}
            )
    return random.Random(0).sample(groups, count)


def rows_for(task, data):
    pairs, test = sample(data, "convincing", "train", None), sample(data, "convincing", "test", TEST_PAIRS)
    if task != "grouped-preference":
        return pairs[:PAIRS], test
    as_groups = [{"prompt": p["prompt"], "completions": [p["chosen"], p["rejected"]], "rewards": [1, 0]} for p in test]
    return groups_from(pairs, 2 * PAIRS // GROUP_SIZE), as_groups


def with_margin(share, count):
    return f"{share:.2f} ± {1.96 * math.sqrt(share * (1 - share) / count):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with convincing/train.jsonl and test.jsonl")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 5e-4])
    parser.add_argument("--output-dir", type=Path, default=Path("runs/preferences"))
    options = parser.parse_args()

    test = sample(options.data, "convincing", "test", TEST_PAIRS)
    longer = fmean(len(pair["chosen"]) > len(pair["rejected"]) for pair in test)
    lines = [("the longer wins", "", "", with_margin(longer, TEST_PAIRS), "", "")]
    for task in options.tasks:
        folder, (rows, test) = options.output_dir / task, rows_for(task, options.data)
        files = {
            "train_path": write_rows(folder / "train.jsonl", rows),
            "test_path": write_rows(folder / "test.jsonl", test),
        }
        for rate in options.rates:
            found = train(folder / f"{rate:g}", **LORA, **TASKS[task], **files, task=task, lr=rate, global_batch_size=4)
            accuracy = with_margin(found.get("pair_accuracy") or found["label_accuracy"], TEST_PAIRS)
            chosen = found.get("chosen_reward") or found.get("good_reward") or found["best_nll"]
            lines.append((task, rate, found["eval_loss"], accuracy, chosen, rise_of(found)))
        if "eval_at_start" in TASKS[task]:
            base = first_evaluation(folder / f"{rate:g}")
            lines.append(
                (task, 0, base["eval_loss"], with_margin(base["pair_accuracy"], TEST_PAIRS), base["best_nll"], "")
            )
    print_row("Task", "Rate", "Test loss", "Accuracy", "The chosen answers' reward or loss", "General text")
    for line in lines:
        print_row(*line)


if __name__ == "__main__":
    main()
