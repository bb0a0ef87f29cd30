"""A model that sees learns an invented word for each handwritten digit. With shuffled images it must stay at chance."""

import random

import numpy as np

import trainloop
from benchmarks.experiments.common import arguments, central_range, interval, print_row, read_rows, write_rows
from examples.make_digit_rows import WORDS, digit_rows

TRAINING_ROWS, TEST_ROWS = 1200, 200
RECIPE = {
    # One tile of 256 pixels, for 16 tokens. By default even the smallest image becomes 17 tiles of 512.
    "processor_kwargs": {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16},
    "lora_r": 8,
    "lora_alpha": 16,
    "lr": 1e-3,
    "global_batch_size": 8,
    "metrics": ["exact_match"],
    "num_samples": TEST_ROWS,  # for `chance`, which needs the answers themselves
    "max_new_tokens": 6,
    "overwrite": True,
}


def chance(answers, references):
    """Where the same answers score if the words are dealt to the digits at random, 95 times in 100.

    The guesses are not independent, since a model answers alike for images that look alike.
    """
    generator, scores = random.Random(0), []
    for _ in range(4000):
        dealt = dict(zip(WORDS, generator.sample(WORDS, len(WORDS)), strict=True))
        scores.append(np.mean([answer == dealt[word] for answer, word in zip(answers, references, strict=True)]))
    return central_range(scores)


def last_answers(run):
    """To the test rows, in their order."""
    samples = [event for event in read_rows(run / "metrics.jsonl") if event["event"] == "samples"][-1]["generations"]
    return [sample["generated"].strip() for sample in samples]


def main():
    options = arguments(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct", "not used").parse_args()
    folder = options.output_dir / "images"
    rows = digit_rows(folder)
    train, test = rows[:TRAINING_ROWS], rows[-TEST_ROWS:]
    others = random.Random(0).sample(train, len(train))
    shuffled = [row | {"image": other["image"]} for row, other in zip(train, others, strict=True)]

    recipe = RECIPE | {"model_name": options.model, "test_path": write_rows(folder / "test.jsonl", test)}
    print_row("Model", "Right words", "Chance", "Test loss", "Minutes")
    for name, chosen in [("tuned", train), ("shuffled images", shuffled)]:
        paths = {"train_path": write_rows(folder / f"{name}.jsonl", chosen), "output_dir": folder / name}
        summary = trainloop.train(**recipe | paths | options.settings)
        right = round(summary["exact_match"] * TEST_ROWS)
        score = interval([1] * right + [0] * (TEST_ROWS - right))
        by_chance = chance(last_answers(folder / name), [row["completion"] for row in test])
        print_row(name, score, by_chance, summary["eval_loss"], summary["loop_time"] / 60)


if __name__ == "__main__":
    main()
