"""Benchmarks --task classification against transformers' Trainer: one epoch of the same rows, model and batch size.

Each contender runs in a process of its own, one after another. Only the training loop is timed, with its batching.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

BATCH_SIZE, LR = 32, 1.4e-4
# The Trainer at its defaults, and with the two changes that make it faster.
TRAINER_SETTINGS = {
    "Trainer": {},
    "Trainer, no dropout": {"dropout": False},
    "Trainer, no dropout, rows grouped by length": {"dropout": False, "grouped": True},
}


def run_trainloop(options, rows, folder):
    import trainloop

    summary = trainloop.train(
        task="classification",
        model_name=options.model,
        train_data=rows,
        num_epochs=1,
        lr=LR,
        global_batch_size=BATCH_SIZE,
        mx=options.mx,
        output_dir=folder,
    )
    return summary["train_time"]


def run_trainer(options, rows, folder, dropout=True, grouped=False):
    import datasets
    import transformers

    from trainloop.models.parts import disable_dropout

    names = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(names))
    if not dropout:
        disable_dropout(model)
    encoded = [dict(tokenizer(row["text"]), label=names.index(row["label"])) for row in rows]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        learning_rate=LR,
        per_device_train_batch_size=BATCH_SIZE,
        bf16=options.mx == "bf16",
        use_cpu=True,
        save_strategy="no",
        train_sampling_strategy="group_by_length" if grouped else "random",
    )
    dataset = datasets.Dataset.from_list(encoded)
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    return trainer.train().metrics["train_runtime"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a CSV file whose columns are a text and its label")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--mx", choices=["no", "bf16"], default="bf16")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth row")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        with options.data.open(encoding="utf-8", newline="") as file, tempfile.TemporaryDirectory() as folder:
            rows = [{"text": text, "label": label} for text, label in csv.reader(file)][1 :: options.every]
            if options.only == "trainloop":
                seconds = run_trainloop(options, rows, Path(folder, "run"))
            else:
                seconds = run_trainer(options, rows, folder, **TRAINER_SETTINGS[options.only])
        print(f"\n{json.dumps(seconds)}")
        return

    seconds = {}
    for name in ["trainloop", *TRAINER_SETTINGS]:
        command = [sys.executable, "-m", "benchmarks.classifying", *sys.argv[1:], "--only", name]
        seconds[name] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
        print(f"| {name} | {seconds[name]:.1f} s | {seconds[name] / seconds['trainloop']:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
