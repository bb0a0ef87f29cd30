"""A model that mostly guesses sums learns by GRPO to use a calculator, and does not with shuffled rewards."""

import random

import numpy as np

import trainloop
from benchmarks.experiments.common import arguments, interval, loaded_task, print_row, write_rows
from examples.calculator import chat, sums
from trainloop.grading.metrics import number
from trainloop.models.sampling.choice import Chooser

COMMON = {"mx": "no", "lora": True, "chat_template": "default", "warmup_steps": 2, "overwrite": True}
TEACHING = {"lora_r": 8, "lora_alpha": 16, "lr": 1e-3, "global_batch_size": 8, "max_steps": 30}
RECIPE = {"lr": 1e-4, "global_batch_size": 4, "max_steps": 15}
EPISODES = {"task": "grpo", "tools": ["examples/calculator.py:add"], "max_completion_length": 80, "max_turns": 3}
SAMPLES = 2


def shuffled(prompts, completions, answer, trainer_state, **_):
    rewards = [number(messages[-1]["content"], str(right)) for messages, right in zip(completions, answer, strict=True)]
    return random.Random(f"{trainer_state.global_step} {prompts[0]}").sample(rewards, len(rewards))


def outcomes(settings, adapter, rows):
    """For each row, over episodes sampled as in training: the share that are right, and that with a call."""
    task = loaded_task(**settings, init_adapter=adapter)
    examples = [task.encode(row) for row in rows]
    groups = task.sampler.start(examples, SAMPLES, 0)
    task.sampler.play(groups, task.language_model.decode_loop, Chooser(1.0))
    right = [
        [number(episode.turns[-1].text, str(row["answer"])) * episode.stopped for episode in group]
        for group, row in zip(groups, rows, strict=True)
    ]
    calling = [[bool(episode.turns[0].calls) for episode in group] for group in groups]
    return np.mean(right, axis=1), np.mean(calling, axis=1)


def main():
    options = arguments(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "not used").parse_args()
    folder, common = options.output_dir / "tools", COMMON | {"model_name": options.model}
    chats = [chat(row, uses_the_tool=index % 4 == 0) for index, row in enumerate(sums(240, seed=0))]
    taught = folder / "taught"
    trainloop.train(**common, **TEACHING, train_path=write_rows(folder / "chats.jsonl", chats), output_dir=taught)

    train, test = ([{key: row[key] for key in ("prompt", "answer")} for row in sums(100, seed)] for seed in (1, 2))
    common |= EPISODES | {"reward": ["number"], "train_path": write_rows(folder / "sums.jsonl", train)}
    results = {"taught only": outcomes(common, taught, test)}
    for name, reward in {"tuned": "number", "shuffled rewards": f"{__file__}:shuffled"}.items():
        settings = common | RECIPE | options.settings | {"reward": [reward]}
        trainloop.train(**settings, init_adapter=taught, output_dir=folder / name)
        results[name] = outcomes(common, folder / name, test)
    print_row(f"{len(test)} test sums", "Right", "Minus taught only", "Calls the tool")
    for name, (right, calling) in results.items():
        print_row(name, interval(right), interval(right - results["taught only"][0]), interval(calling))


if __name__ == "__main__":
    main()
