"""The plan of `trainloop check`, made without a GPU, against what the run then allocates on the null device."""

import json
import random

import pytest

from null_cuda import models
from null_cuda.models import short_row, text
from tests.runs import ROOT, first_are_quick

SMALL, MEDIUM, LARGE, ENCODER = "qwen3-0.6b", "llama-3.2-1b", "llama-3.1-8b", "bert-base"


def some(least, most):
    return text(random.randint(least, most))


ROWS = {
    "lm": short_row,
    "translation": lambda: (
        {"task": "translate", "src_lang": "w1", "tgt_lang": "w2", "src_segm": some(20, 150), "tgt_segm": some(20, 150)}
    ),
    "grouped-preference": lambda: (
        {"prompt": some(200, 400), "completions": [" " + some(30, 200) for _ in range(4)], "rewards": [0, 1, 2, 3]}
    ),
    "dpo": lambda: {"prompt": some(50, 200), "chosen": " " + some(30, 200), "rejected": " " + some(30, 200)},
    "kto": lambda: short_row() | {"label": random.random() < 0.5},
    "grpo": lambda: {"prompt": some(30, 90)},
    "classification": lambda: {"text": some(20, 400), "label": random.choice(["red", "green", "blue"])},
    "embedding": lambda: {"query": some(5, 30), "positive": some(50, 250), "negative": some(50, 250)},
    "link-prediction": lambda: {"q_text": some(5, 40), "k_text": some(5, 40)},
    "context-to-lora": lambda: (
        {"context": some(200, 800), "prompts": [some(10, 30)] * 3, "responses": [some(10, 80) for _ in range(3)]}
    ),
}
ROWS |= {"distill": ROWS["lm"], "reward": ROWS["dpo"]}

GRPO = f"--lora --reward {ROOT}/null_cuda/reward.py:by_position"
LONG_ROWS = "--load-in-4bit --ctx-len 0 --global-batch-size 1"
# The task, the model, the GiB of the device, and further flags.
CASES = [
    ("lm", SMALL, 24, "--lora"),
    ("distill", SMALL, 24, "--lora --teacher {shapes}/llama-3.2-1b"),
    ("lm", SMALL, 24, "--lora --compile"),
    ("lm", LARGE, 80, "--lora --compile"),
    ("lm", MEDIUM, 80, ""),
    ("lm", MEDIUM, 24, "--global-batch-size 32"),
    ("lm", MEDIUM, 24, "--lora --mx no"),
    ("lm", LARGE, 80, "--lora"),
    ("lm", LARGE, 24, "--lora"),
    ("lm", LARGE, 8, "--load-in-4bit --lora-r 16 --train-path {shapes}/rows-2048.jsonl"),
    # Without a limit, the run would first try that row without tiles, until the device is full.
    ("lm", LARGE, 24, LONG_ROWS + " --memory-limit 25.7 --train-path {shapes}/rows-175000.jsonl"),
    ("translation", SMALL, 24, ""),
    ("grouped-preference", SMALL, 24, "--lora"),
    ("dpo", MEDIUM, 80, ""),
    ("dpo", MEDIUM, 8, "--load-in-4bit"),
    ("kto", SMALL, 24, "--lora"),
    ("grpo", SMALL, 24, GRPO + " {shapes}/reward-1b --max-completion-length 32"),
    ("grpo", SMALL, 16, GRPO + " --max-completion-length 128 --token-budget 1024 --global-batch-size 16"),
    ("distill", SMALL, 80, "--on-policy --max-completion-length 32 --teacher {shapes}/llama-3.2-1b"),
    ("reward", MEDIUM, 24, "--lora"),
    ("classification", ENCODER, 24, ""),
    ("classification", SMALL, 24, "--lora"),
    ("embedding", ENCODER, 24, ""),
    ("embedding", SMALL, 24, "--lora"),
    ("link-prediction", ENCODER, 24, "--lora --global-batch-size 128 -bs 128"),
    ("context-to-lora", SMALL, 24, ""),
    ("context-to-lora", SMALL, 24, "--use-kl-loss"),
]


def flags_of(task, model, further, shapes, folder):
    random.seed(0)
    models.write_rows(folder / "rows.jsonl", [ROWS[task]() for _ in range(600)])
    flags = ["--task", task, "--model-name", f"{shapes}/{model}", "--max-steps", "3", "--output-dir", f"{folder}/run"]
    if "--train-path" not in further:
        flags += ["--train-path", f"{folder}/rows.jsonl"]
    return flags + further.format(shapes=shapes).split()


@pytest.mark.parametrize(("task", "model", "gib", "further"), first_are_quick(2, CASES))
def test_the_plan_is_within_a_tenth_of_the_peak_and_never_under_it(
    on_null, command, shapes, tmp_path, task, model, gib, further
):
    flags = flags_of(task, model, further, shapes, tmp_path)
    found = json.loads(command("check", *flags, "--plan-for", "gpu", "--memory-limit", gib * 2**30 / 1e9, "--json"))
    plan = found["plan"]["single"]
    counts = on_null(flags, NULL_GB=gib, NULL_SM=89)
    allocated = counts.peak("peak_allocated_gb")
    assert plan["fits"]
    assert allocated <= plan["peak_gb"] - found["context_gb"] <= 1.1 * allocated
    if (pinned := counts.peak("pinned_host_gb")) > 1:
        assert plan["host_gb"] == pytest.approx(pinned, rel=0.1)
