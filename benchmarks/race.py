"""Races trainloop against TRL's SFTTrainer: the same rows, the same losses, a fresh process each, taking turns."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch

from trainloop.config.flags import config_from_dict
from trainloop.config.groups import TECHNIQUES
from trainloop.data.schedule import Schedule
from trainloop.tasks.find import prepare_task

LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}  # no dropout, so that the losses can be compared
# The allocator is no setting of TRL's, but it speeds TRL up too, so its best runs get it.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "THP_MEM_ALLOC_ENABLE": "1",
}
TRL = {
    "defaults": {"rows_at_once": 8},
    "one row": {"rows_at_once": 1, "gradient_checkpointing": False},
    "two rows": {"rows_at_once": 2, "gradient_checkpointing": False, "padding_free": True},
    "padding-free": {"rows_at_once": 1024, "gradient_checkpointing": False, "padding_free": True},
}
SYSTEM_PROMPT = "You are a careful tutor. Work through the problem step by step, and end with the number alone. "


@dataclass
class Workload:
    data: str  # pairs, prefixed, chats or long
    settings: dict = field(default_factory=dict)
    rival: str = "one row"
    evaluate: bool = False


WORKLOADS = {
    "lora": Workload("pairs"),
    "lora-defaults": Workload("pairs", rival="defaults"),
    "prefix": Workload("prefixed"),
    "bf16": Workload("pairs", {"mx": "bf16"}),
    "chat": Workload("chats", {"global_batch_size": 4}),
    "full": Workload("pairs", {"lora_config": None, "lr": 5e-6}),
    "evaluation": Workload("pairs", {"max_steps": 1, "eval_at_start": True}, evaluate=True),
    "long": Workload(
        "long", {"global_batch_size": 2, "max_steps": 1, "ctx_len": 4096, "memory_limit": 2}, rival="defaults"
    ),
}


def make_rows(kind, options, count):
    with (options.chats if kind == "chats" else options.data).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, 60 * count)]
    if kind == "chats":
        return rows[:count]
    pairs = [
        {"prompt": row["question"] + "\n", "completion": row["answer"]} if "question" in row else row for row in rows
    ]
    if kind == "long":
        texts = [row["prompt"] + row["completion"] for row in pairs]
        return [
            {"text": "\n".join((texts[start:] + texts[:start]) * (1 + 600 // len(texts)))[:40000]}
            for start in range(0, 60 * count, 60)
        ]
    if kind == "prefixed":
        prefix = SYSTEM_PROMPT * 20  # 400 tokens
        return [row | {"prompt": prefix + row["prompt"]} for row in pairs[:count]]
    return pairs[:count]


def make_spec(workload, options, folder):
    settings = {"model_name": options.model}
    if workload.data == "chats" and "SmolLM2" in options.model:
        settings["model_name"] += "-Instruct"
    settings |= {"lora_config": LORA, "mx": "no", "lr": 2e-4, "lr_scheduler": "constant", "warmup_steps": 0}
    settings |= {"global_batch_size": 8, "max_steps": 2, "ctx_len": 2048} | workload.settings | options.settings
    count = 16 if workload.evaluate else settings["global_batch_size"] * settings["max_steps"]
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in make_rows(workload.data, options, count)))
    settings |= {"train_path": str(path), "test_path": str(path) if workload.evaluate else None}
    config = config_from_dict(settings | {"output_dir": folder})
    train = prepare_task(config)[1].train
    schedule = Schedule.from_config(train.sizes, config)
    steps = schedule.steps_per_epoch if workload.evaluate else schedule.total_steps
    updates = [train.fetch(schedule.rows(step)) for step in range(1, steps + 1)]
    sequences = [example.sequences[0] for update in updates for example in update]
    rows = [
        {"input_ids": s.ids, "labels": [i if scored else -100 for i, scored in zip(s.ids, s.scored, strict=True)]}
        for s in sequences
    ]
    tokens = [sum(example.tokens for example in update) for update in updates]
    return {
        "settings": settings,
        "rows": rows,
        "evaluate": workload.evaluate,
        "tokens": [sum(tokens)] if workload.evaluate else tokens,
    }


def run(spec, folder, tool, options=None, **variables):
    (folder / "spec.json").write_text(json.dumps(spec | {"tool": tool, "options": options or {}}))
    if tool != "trl" and "allocator" not in (options or {}).get("without", []):
        variables["THP_MEM_ALLOC_ENABLE"] = "1"  # the command sets it itself, but a contender imports torch first
    started = time.perf_counter()
    words = [sys.executable, "-m", "benchmarks.contenders", folder / "spec.json"]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1]) | {"wall": time.perf_counter() - started}
    if tool != "product":
        timed = slice(-max(len(spec["tokens"]) - 1, 1), None)  # the first update warms up, unless it is the only one
        seconds = sum(result["seconds"][timed])
        result["speed"] = sum(spec["tokens"][timed]) / seconds
        result["flops_per_second"] = sum(result.get("flops", [])[timed]) / seconds
    return result


def run_trl(spec, folder, rival):
    return run(spec, folder, "trl", TRL[rival], **({} if rival == "defaults" else ALLOCATOR))


def spread(values, form=".2f"):
    values = list(values)
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def race(name, spec, folder, pairs, rival):
    ours, theirs = [], []
    for _ in range(pairs):
        ours.append(run(spec, folder, "trainloop"))
        theirs.append(run_trl(spec, folder, rival))
    both = list(zip(ours, theirs, strict=True))
    gaps = [abs(a - b) for o, t in both if t["losses"] for a, b in zip(o["losses"], t["losses"], strict=True)]
    if max(gaps, default=0) > (1e-4 if spec["settings"]["mx"] == "no" else 0.03):
        sys.exit(f"{name}: the losses differ: {ours[0]['losses']} against {theirs[0]['losses']}")

    def medians(key, form):
        return " / ".join(f"{statistics.median(result[key] for result in side):{form}}" for side in (ours, theirs))

    ratio, gap = spread(o["speed"] / t["speed"] for o, t in both), f"{max(gaps):.0e}" if gaps else "-"
    cells = [name, rival, pairs, ratio, medians("speed", ".0f"), medians("peak_gb", ".2f"), medians("wall", ".0f"), gap]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if name in ("lora", "bf16"):
        limit = run(spec, folder, "product")["flops_per_second"]
        share = spread((result["flops_per_second"] / limit for result in ours), ".0%")
        overhead = spread((result["overhead"] for result in ours), ".2%")
        return f"{name}: {share} of the best product ({limit / 1e9:.0f} GFLOP/s); data, logs and timers {overhead}."
    return None


def ablate(name, spec, folder, rounds, techniques):
    """Each technique switched off alone, as a share of the speed with all of them on in the same round."""
    variants = {"all on": {}} | {f"without {technique}": {"without": [technique]} for technique in techniques}
    if "compile" in techniques:  # off by default
        variants["with compile"] = {"compile": True}
        del variants["without compile"]
    results = [
        {label: run(spec, folder, "trainloop", change) for label, change in variants.items()} for _ in range(rounds)
    ]
    for label in variants:
        shares = spread(result[label]["speed"] / result["all on"]["speed"] for result in results)
        first = results[0][label]  # only it pays for compiling; later ones find the code cached
        print(f"| {name} | {label} | {shares} | {first['peak_gb']:.2f} GB | {first['wall']:.0f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    examples = Path(__file__).parent.parent / "examples"
    parser.add_argument(
        "--data",
        type=Path,
        default=examples / "orders_train.jsonl",
        help="prompt and completion, or question and answer",
    )
    parser.add_argument("--chats", type=Path, help="rows of messages; without it the chat workload is left out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rival", choices=TRL, help="TRL's settings, instead of each workload's best known")
    parser.add_argument("--settings", type=json.loads, default={}, help="trainloop settings for both sides, as JSON")
    parser.add_argument("--find-best", action="store_true", help="time each of TRL's settings once instead")
    parser.add_argument(
        "--ablate", nargs="+", choices=[*TECHNIQUES, "compile"], help="switch each of these off alone instead"
    )
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else torch.cpu.get_capabilities()["cpu_name"])
    if not (options.find_best or options.ablate):
        print("| Workload | TRL's settings | Pairs | Ratio | Tokens/s | Peak GB | Start to finish, s | Loss gap |")
    notes = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        if workload.data == "chats" and not options.chats:
            continue
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            spec = make_spec(workload, options, folder)
            if options.find_best:
                for rival in TRL.keys() - {"defaults"}:
                    print(f"{name}: {rival}: {run_trl(spec, folder, rival)['speed']:.0f} tokens/s", flush=True)
            elif options.ablate:
                ablate(name, spec, folder, options.pairs, options.ablate)
            else:
                notes.append(race(name, spec, folder, options.pairs, options.rival or workload.rival))
    print(*filter(None, notes), sep="\n")


if __name__ == "__main__":
    main()
