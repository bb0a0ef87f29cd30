"""Benchmarks --task grpo and --task distill against TRL, in fp32 with LoRA: a fresh process each, taking turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import torch

from benchmarks.against_trl import ALLOCATOR, LORA, spread
from benchmarks.contenders import DEVICE, begun, clock, run_trainloop
from trainloop.config.flags import config_from_dict
from trainloop.data.schedule import Schedule
from trainloop.monitor.timers import peak_memory
from trainloop.training.plan import make_plan

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
COMMON = {"lora_config": LORA, "mx": "no", "lr": 1e-5, "lr_scheduler": "constant", "warmup_steps": 0, "chat": True}
COMMON |= {"model_name": STUDENT, "prompt_field": "question", "completion_field": "answer", "max_steps": 3}
WORKLOADS = {
    "grpo": {"global_batch_size": 4, "max_completion_length": 48, "reward": [f"{__file__}:characters"]},
    "distill": {"global_batch_size": 8, "teacher": TEACHER},
}


def characters(completions, **_):
    """It leaves no group flat, so trainloop skips no backward pass."""
    return [len(str(completion)) for completion in completions]


def run_trl(spec, folder):
    import datasets
    import peft
    import transformers
    import trl
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    settings, ends, losses = spec["settings"], [], []

    class Stopwatch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(clock())

        def on_step_end(self, *_, **__):
            ends.append(clock())

        def on_log(self, *_, logs, **__):
            losses.extend([logs["loss"]] if "loss" in logs else [])

    def load(name):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)

    model, tokenizer = load(STUDENT), transformers.AutoTokenizer.from_pretrained(STUDENT)
    torch.manual_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
    sequences = settings["global_batch_size"] * (8 if settings["task"] == "grpo" else 1)
    options = {
        "per_device_train_batch_size": spec["rows_at_once"],
        "gradient_accumulation_steps": sequences // spec["rows_at_once"],
        "max_steps": settings["max_steps"],
        "learning_rate": settings["lr"],
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": DEVICE.type == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    shared = {"train_dataset": datasets.Dataset.from_list(spec["rows"]), "processing_class": tokenizer}
    if settings["task"] == "grpo":
        options |= {"max_completion_length": settings["max_completion_length"], "shuffle_dataset": False}
        trainer = trl.GRPOTrainer(model, characters, trl.GRPOConfig(folder, **options), **shared)
    else:  # its DistillationTrainer only trains on samples; this one also trains on stored rows
        arguments = GKDConfig(folder, lmbda=0.0, beta=0.0, train_sampling_strategy="sequential", **options)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = GKDTrainer(model, load(TEACHER), arguments, collator, **shared)
    trainer.add_callback(Stopwatch())
    trainer.train()
    return {"losses": losses, "seconds": [end - start for start, end in pairwise(ends)]}


def make_spec(task, data, folder):
    settings = COMMON | WORKLOADS[task] | {"task": task, "train_path": str(folder / "rows.jsonl")}
    with data.open(encoding="utf-8") as file:
        Path(settings["train_path"]).write_text(
            "".join(islice(file, settings["global_batch_size"] * COMMON["max_steps"]))
        )
    config = config_from_dict(settings | {"output_dir": folder})
    train = make_plan(config).data.train
    schedule = Schedule.from_config(train.sizes, config)
    rows = []
    for example in train.fetch(row for step in range(1, schedule.total_steps + 1) for row in schedule.rows(step)):
        ids, scored = example.sequences[0].ids, example.sequences[0].scored
        if task == "grpo":
            rows.append({"prompt": [{"role": "user", "content": example.extra["prompt"]}]})
        else:
            rows.append({"input_ids": ids, "labels": [i if s else -100 for i, s in zip(ids, scored, strict=True)]})
    return {"settings": settings, "rows": rows, "evaluate": False}


def run(spec, folder, **side):
    (folder / "spec.json").write_text(json.dumps(spec | side))
    variables = ALLOCATOR if "rows_at_once" in side else {"THP_MEM_ALLOC_ENABLE": "1"}
    words = [sys.executable, "-m", "benchmarks.teaching", "--contender", folder / "spec.json"]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"update": statistics.mean(result["seconds"][1:])}  # the first one warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=WORKLOADS, default="grpo")
    parser.add_argument("--data", type=Path, help="rows of question and answer")
    parser.add_argument("--rows-at-once", type=int, nargs="+", default=[1, 8], help="TRL's micro-batches to time")
    parser.add_argument("--memory-limit", type=float, help="also time trainloop within so many GB")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--contender", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if options.contender:
            spec = json.loads(options.contender.read_text())
            result = (run_trl if "rows_at_once" in spec else run_trainloop)(spec, temporary)
            loading_peak = begun.get("loading_peak", 0)
            print("\n" + json.dumps(result | {"peak_gb": max(peak_memory(DEVICE), loading_peak) / 1e9}))
            return
        sides = {"trainloop": {"options": {}}}
        if options.memory_limit:
            sides[f"trainloop within {options.memory_limit} GB"] = {"options": {"memory_limit": options.memory_limit}}
        sides |= {f"TRL, {rows} at once": {"rows_at_once": rows} for rows in options.rows_at_once}
        spec = make_spec(options.task, options.data, Path(temporary))
        rounds = [
            {name: run(spec, Path(temporary), **side) for name, side in sides.items()} for _ in range(options.rounds)
        ]

    print("| | Seconds per update | Times trainloop's | Peak GB | Losses |")
    for name in sides:
        seconds = spread((each[name]["update"] for each in rounds), ".1f")
        ratio = spread(each[name]["update"] / each["trainloop"]["update"] for each in rounds)
        losses = ", ".join(f"{loss:.5f}" for loss in rounds[0][name]["losses"])
        print(f"| {name} | {seconds} | {ratio} | {rounds[0][name]['peak_gb']:.2f} | {losses} |")


if __name__ == "__main__":
    main()
