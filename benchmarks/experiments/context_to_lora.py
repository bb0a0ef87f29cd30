"""Answers under the right context's adapter, against the wrong context's and the base model with and without it."""

import random

import numpy as np
import torch

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, read_rows, write_rows
from examples.make_task_rows import ANIMALS, COLOURS, fact, facts

RECIPE = {"latent_size": 128, "n_latent_queries": 16, "num_blocks": 2, "attention_heads": 4, "head_size": 32}
RECIPE |= {"lr": 1e-3, "warmup_steps": 20, "global_batch_size": 8}


@torch.no_grad()
def predictions(task, rows, adapted, rows_at_once):
    """For each row, the log-probabilities at its labels, and the labels."""
    for start in range(0, len(rows), rows_at_once):
        examples = list(map(task.encode, rows[start : start + rows_at_once]))
        batch = task.collate(examples)
        if adapted:
            task.generator.adapters.use(
                task.generator.network.with_shared(task.generator(batch["contexts"])), *batch["owners"]
            )
        (tokens,), sizes = batch["tokens"], [example.units for example in examples]
        yield from zip(task.score.distribution(tokens).split(sizes), tokens.targets.split(sizes), strict=True)
        task.generator.adapters.clear()


def conditions(rows, wrong_contexts):
    in_prompt = [row | {"prompts": [f"{row['context']}\n\n{prompt}" for prompt in row["prompts"]]} for row in rows]
    wrong = [row | {"context": context} for row, context in zip(rows, wrong_contexts, strict=True)]
    yield from [("right adapter", rows, True), ("wrong adapter", wrong, True)]
    yield from [("base model", rows, False), ("base model, context in the prompt", in_prompt, False)]


def score_facts(task, animals):
    cases, generator = [(animal, colour) for animal in animals for colour in COLOURS], random.Random(1)
    wrong = [fact(animal, generator.choice([c for c in COLOURS if c != colour]))["context"] for animal, colour in cases]
    choices = torch.tensor([task.tokenizer.encode(f" {colour}", add_special_tokens=False) for colour in COLOURS])[:, 0]
    print_row(f"{len(cases)} facts", "Colour right among 16")
    for name, rows, adapted in conditions([fact(*case) for case in cases], wrong):
        found = predictions(task, rows, adapted, 32)
        print_row(name, interval([bool(choices[each[0, choices].argmax()] == labels[0]) for each, labels in found]))


def score_documents(task, test):
    results = {}
    print_row(f"{len(test)} contexts", "Perplexity", "Token accuracy", "Loss per token, minus the right adapter's")
    # Neighbouring rows share an article.
    for name, rows, adapted in conditions(test, [test[row - 20]["context"] for row in range(len(test))]):
        sums = [
            (-float(each.gather(1, labels[:, None]).sum()), int((each.argmax(1) == labels).sum()), len(labels))
            for each, labels in predictions(task, rows, adapted, 2)
        ]
        results[name], correct, counts = np.array(sums).T
        gap = interval(results[name] - results["right adapter"], counts)
        print_row(name, np.exp(results[name].sum() / counts.sum()), correct.sum() / counts.sum(), gap)


def main():
    parser = arguments(__doc__, "HuggingFaceTB/SmolLM2-135M", "train.jsonl and test.jsonl; else synthetic facts")
    parser.add_argument("--validation", action="store_true", help="score other animals, to adjust the recipe")
    options = parser.parse_args()
    folder = options.output_dir / ("documents" if options.data else "facts")
    common = {"task": "context-to-lora", "model_name": options.model, "mx": "no"}
    if options.data:
        common["train_path"], recipe = options.data / "train.jsonl", RECIPE | {"num_epochs": 3}
    else:
        common["train_path"] = write_rows(folder / "train.jsonl", facts(random.Random(0), 600 * 8, ANIMALS[:40]))
        recipe = RECIPE
    trainloop.train(**common | recipe | options.settings, output_dir=folder / "run", overwrite=True)
    task = loaded_task(**common, init_hypernetwork=folder / "run")
    if options.data:
        score_documents(task, read_rows(options.data / "test.jsonl"))
    else:
        score_facts(task, ANIMALS[40:56] if options.validation else ANIMALS[56:])


if __name__ == "__main__":
    main()
