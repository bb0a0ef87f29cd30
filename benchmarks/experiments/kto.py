"""A planted preference for 8 of 16 colours, learned from thumbs up and down, beside shuffled labels."""

import random

import numpy as np
import torch

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, write_rows
from examples.make_task_rows import verdicts


def rewards(settings, adapter, rows):
    task = loaded_task(**settings, init_adapter=adapter, reference_has_adapter=False)
    with torch.no_grad():
        return np.array([float(task(task.collate([task.encode(row)]))["log_ratios"]) for row in rows])


def main():
    options, generator = (
        arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "unused").parse_args(),
        random.Random(0),
    )
    rows, folder = verdicts(generator, 420), options.output_dir / "kto"
    train, test = rows[:320], rows[320:]
    labels, is_good = [row["label"] for row in train], np.array([row["label"] for row in test])
    print_row("", "Label accuracy", "Log-ratio of good answers", "Of bad answers")
    for name, given in {"tuned": labels, "shuffled labels": generator.sample(labels, len(labels))}.items():
        path = write_rows(folder / "train.jsonl", [row | {"label": x} for row, x in zip(train, given, strict=True)])
        common = {"task": "kto", "model_name": options.model, "mx": "no", "train_path": path}
        recipe = {"lora": True, "lr": 5e-4, "global_batch_size": 8} | options.settings
        trainloop.train(**common | recipe, output_dir=folder / name, overwrite=True)
        found = rewards(common, folder / name, test)
        print_row(name, interval((found > 0) == is_good), interval(found[is_good]), interval(found[~is_good]))


if __name__ == "__main__":
    main()
