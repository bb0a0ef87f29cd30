"""Distillation against plain tuning on the same rows: held-out loss on the labels, and KL from the teacher."""

import numpy as np
import torch

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, read_rows, write_rows

RECIPE = {"lora_r": 8, "lora_alpha": 16, "lr": 5e-4, "warmup_steps": 2, "global_batch_size": 4}
TRAINING_ROWS, TEST_ROWS = 80, 30


def losses(settings, adapter, rows):
    """For each row: its summed cross-entropy, its summed KL, and its labels."""
    task = loaded_task(**settings, init_adapter=adapter)
    examples = [task.encode(row) for row in rows]
    with torch.no_grad():
        sums = [task(task.collate([example])) for example in examples]
    return np.array(
        [[each["label_loss"], each["kl"], example.units] for each, example in zip(sums, examples, strict=True)]
    ).T


def main():
    parser = arguments(
        __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "train.jsonl and test.jsonl of question and answer"
    )
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    folder, test = options.output_dir / "distillation", read_rows(options.data / "test.jsonl")[:TEST_ROWS]
    common = {"model_name": options.model, "mx": "no", "chat": True, "prompt_field": "question"}
    common["train_path"] = write_rows(folder / "train.jsonl", read_rows(options.data / "train.jsonl")[:TRAINING_ROWS])
    distilling = {"task": "distill", "teacher": options.teacher}
    results = {}
    for name, settings in {"distilled": distilling, "plain tuning": {}}.items():
        trainloop.train(**common | RECIPE | settings | options.settings, output_dir=folder / name, overwrite=True)
        results[name] = losses(common | distilling, folder / name, test)
    results["untuned"] = losses(common | distilling, None, test)
    print_row(f"{len(test)} test rows", "Loss on labels", "Minus untuned", "KL from the teacher", "Minus untuned")
    for name, (*found, labels) in results.items():
        pairs = zip(found, results["untuned"], strict=False)
        cells = [cell for sums, before in pairs for cell in (interval(sums, labels), interval(sums - before, labels))]
        print_row(name, *cells)


if __name__ == "__main__":
    main()
