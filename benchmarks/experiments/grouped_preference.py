"""Pair accuracy on held-out groups, against the untuned model and rewards shuffled within each group."""

import random

import numpy as np
import torch

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, read_rows, write_rows
from examples.make_task_rows import groups


def scores(settings, adapter, rows):
    """Each group's pair accuracy, and the best answers' loss per token."""
    task = loaded_task(**settings, init_adapter=adapter)
    with torch.no_grad():
        sums = [task(task.collate([task.encode(row)])) for row in rows]
    best_nll = sum(each["best_nll"] for each in sums) / sum(each["best_labels"] for each in sums)
    return np.array([float(each["pair_accuracy"]) for each in sums]), float(best_nll)


def main():
    parser = arguments(
        __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "train.jsonl and test.jsonl; else planted colours"
    )
    parser.add_argument("--validation", action="store_true", help="score other planted groups, to adjust the recipe")
    options, generator = parser.parse_args(), random.Random(0)
    if options.data:
        train, test = (
            [row for row in read_rows(options.data / name) if len(set(row["rewards"])) > 1]
            for name in ("train.jsonl", "test.jsonl")
        )
        train = train[:60]
    else:
        rows = groups(generator, 250)
        train, test = rows[:150], rows[200:] if options.validation else rows[150:200]
    rewards = {"tuned": lambda given: given, "shuffled rewards": lambda given: generator.sample(given, len(given))}
    if not options.data:
        rewards["negated rewards"] = lambda given: [-reward for reward in given]
    folder = options.output_dir / ("groups" if options.data else "planted")
    common = {"task": "grouped-preference", "model_name": options.model, "mx": "no"}
    common["train_path"] = write_rows(folder / "test.jsonl", test)
    rate = 2e-4 if options.data else 5e-4  # the second was chosen on the validation groups
    recipe = {"lora": True, "lr": rate, "global_batch_size": 4, "warmup_steps": 3} | options.settings
    results = {}
    for name, change in ({"tuned": rewards["tuned"]} if options.validation else rewards).items():
        path = write_rows(folder / "train.jsonl", [row | {"rewards": change(row["rewards"])} for row in train])
        trainloop.train(**common | recipe | {"train_path": path}, output_dir=folder / name, overwrite=True)
        results[name] = scores(common, folder / name, test)
    results["untuned"] = scores(common, None, test)
    print_row(f"{len(train)} training and {len(test)} test groups", "Pair accuracy", "Tuned minus this", "best_nll")
    for name, (accuracies, best_nll) in results.items():
        print_row(name, interval(accuracies), interval(results["tuned"][0] - accuracies), best_nll)


if __name__ == "__main__":
    main()
