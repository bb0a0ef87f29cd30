"""Right answers to held-out sums after GRPO, against the untuned model and rewards shuffled within each group."""

import random

import numpy as np

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, write_rows
from examples.make_task_rows import sums
from trainloop.grading.metrics import number
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decode_loop import Request

ANSWER_TOKENS, SAMPLES = 12, 4
RECIPE = {"lora_r": 8, "lora_alpha": 16, "lr": 3e-4, "warmup_steps": 2, "global_batch_size": 4, "max_steps": 30}


def shuffled(prompts, completions, answer, trainer_state, **_):
    rewards = [number(text, str(right)) for text, right in zip(completions, answer, strict=True)]
    return random.Random(f"{trainer_state.global_step} {prompts[0]}").sample(rewards, len(rewards))


def rewards(settings, adapter, rows):
    """For each row the mean over answers sampled as in training, and that of the greedy answer."""
    task = loaded_task(**settings, init_adapter=adapter)
    requests = [Request(task.encode(row).sequences[0].ids, ANSWER_TOKENS, (index,)) for index, row in enumerate(rows)]
    results = []
    for count, temperature in [(SAMPLES, 1.0), (1, 0.0)]:
        groups = task.language_model.decode_loop(requests, count, Chooser(temperature))
        texts = [[task.tokenizer.decode(sample.ids, skip_special_tokens=True) for sample in group] for group in groups]
        scores = [[number(text, str(row["answer"])) for text in group] for group, row in zip(texts, rows, strict=True)]
        results.append(np.mean(scores, axis=1))
    return results


def main():
    options = arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "not used").parse_args()
    rows, folder = sums(random.Random(0)), options.output_dir / "grpo"
    train, test = rows[:300], rows[300:]
    common = {"task": "grpo", "model_name": options.model, "mx": "no", "chat": True, "reward": ["number"]}
    common |= {"max_completion_length": ANSWER_TOKENS, "train_path": write_rows(folder / "train.jsonl", train)}
    results = {}
    for name, reward in {"tuned": "number", "shuffled rewards": f"{__file__}:shuffled"}.items():
        settings = common | RECIPE | options.settings | {"reward": [reward]}
        trainloop.train(**settings, output_dir=folder / name, overwrite=True)
        results[name] = rewards(common, folder / name, test)
    results["untuned"] = rewards(common, None, test)
    print_row(f"{len(test)} test sums", "Sampled", "Minus untuned", "Greedy", "Minus untuned")
    for name, found in results.items():
        pairs = zip(found, results["untuned"], strict=True)
        print_row(name, *(cell for scores, before in pairs for cell in (interval(scores), interval(scores - before))))


if __name__ == "__main__":
    main()
