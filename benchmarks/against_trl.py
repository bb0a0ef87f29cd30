"""Times trainloop against TRL or Unsloth: the same rows, losses and gradients, a fresh process each, taking turns."""

import argparse
import atexit
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import torch

from benchmarks.contenders import DEVICE
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import TECHNIQUES
from trainloop.data.schedule import Schedule
from trainloop.models.device_setup import DeviceSetup
from trainloop.training.memory_plan import memory_model_of
from trainloop.training.plan import make_plan

LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
# The allocator is no setting of TRL's, but it speeds TRL up too, so its best runs get it.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "THP_MEM_ALLOC_ENABLE": "1",
}
# Its chunked loss is on in all of them, as it is by default.
TRL = {
    "defaults": {"rows_at_once": 8},
    "one row": {"rows_at_once": 1, "gradient_checkpointing": False},
    "two rows": {"rows_at_once": 2, "gradient_checkpointing": False, "padding_free": True},
    "padded": {"rows_at_once": 1024, "gradient_checkpointing": False},
    "padding-free": {"rows_at_once": 1024, "gradient_checkpointing": False, "padding_free": True},
}
TRL["varlen"] = TRL["padding-free"] | {"varlen": True}
if torch.cuda.is_available() and find_spec("liger_kernel"):
    TRL["padded with Liger"] = TRL["padded"] | {"use_liger_kernel": True}
    TRL["varlen with Liger"] = TRL["varlen"] | {"use_liger_kernel": True}
UNSLOTH = {"rows_at_once": 1024, "gradient_checkpointing": False}
UNSLOTH_SITE = os.environ.get("UNSLOTH_SITE")  # a folder with it, and with the older TRL and datasets that it pins
UPDATES = 6  # the first one warms up
EVALUATED_ROWS = 40
SYSTEM_PROMPT = "You are a careful tutor. Work through the problem step by step, and end with the number alone. "


@dataclass
class Workload:
    data: str  # pairs, prefixed, chats or long
    settings: dict = field(default_factory=dict)
    rival: str = "two rows"  # used without --find-best, whose choice can differ from one processor to another
    evaluate: bool = False


WORKLOADS = {
    "lora": Workload("pairs"),
    "prefix": Workload("prefixed", rival="one row"),
    "bf16": Workload("pairs", {"mx": "bf16"}, rival="padded"),
    "chat": Workload("chats", {"global_batch_size": 4}, rival="one row"),
    "full": Workload("pairs", {"lora_config": None, "lr": 5e-6}),
    "evaluation": Workload("pairs", {"lora_config": None}, evaluate=True),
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
    settings |= {"global_batch_size": 8, "max_steps": UPDATES, "ctx_len": 2048, "long_rows": "cut"}
    settings |= workload.settings | options.settings
    count = EVALUATED_ROWS if workload.evaluate else settings["global_batch_size"] * settings["max_steps"]
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in make_rows(workload.data, options, count)))
    settings |= {"train_path": str(path)}
    config = config_from_dict(settings | {"output_dir": folder})
    plan = make_plan(config)
    task, data = plan.task, plan.data
    setup = DeviceSetup(DEVICE, settings["mx"], memory_limit=settings.get("memory_limit"))
    memory_model_of(task, setup, data).budget(None, may_recompute=True)  # which warms the caches of the start-up check
    train = data.train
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
        "same_adapter": True,
        "tokens": [sum(tokens)] if workload.evaluate else tokens,
    }


class Contenders:
    """On a GPU, each contender's successor imports its libraries meanwhile. On a CPU that would slow the timed run."""

    def __init__(self):
        self.waiting = {}
        atexit.register(self.close)

    def take(self, tool, variables):
        key = tool, *sorted(variables.items())
        process = self.waiting.pop(key, None) or self._start(tool, variables)
        if DEVICE.type == "cuda":
            self.waiting[key] = self._start(tool, variables)
        return process

    def _start(self, tool, variables):
        words = [sys.executable, "-m", "benchmarks.contenders", tool]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(words, env=os.environ | variables, **pipes)

    def close(self):
        for process in self.waiting.values():
            process.kill()


contenders = Contenders()


def run(spec, folder, tool, options=None, **variables):
    (folder / "spec.json").write_text(json.dumps(spec | {"options": options or {}}))
    if tool != "trl" and "allocator" not in (options or {}).get("without", []):
        variables["THP_MEM_ALLOC_ENABLE"] = "1"  # the command sets it itself, but a contender imports torch first
    started = time.time()
    process = contenders.take(tool, variables)
    output, errors = process.communicate(f"{folder / 'spec.json'}\n")
    if process.returncode:
        sys.exit(errors)
    result = json.loads(output.splitlines()[-1]) | {"wall": time.time() - started}
    if tool != "product":
        timed = slice(-max(len(spec["tokens"]) - spec.get("warm_up", 1), 1), None)  # at least the last update
        seconds = sum(result["seconds"][timed])
        result["launch"] = result["began_at"] - started
        result["speed"] = sum(spec["tokens"][timed]) / seconds
        result["flops_per_second"] = sum(result.get("flops", [])[timed]) / seconds
    return result


def run_rival(spec, folder, rival):
    if rival == "unsloth":
        path = os.pathsep.join(filter(None, [UNSLOTH_SITE, os.environ.get("PYTHONPATH")]))
        return run(spec, folder, "unsloth", UNSLOTH, PYTHONPATH=path, UNSLOTH_DISABLE_STATISTICS="1")
    return run(spec, folder, "trl", TRL[rival], **({} if rival == "defaults" else ALLOCATOR))


def find_best(name, spec, folder, updates):
    """TRL's fastest settings, each tried on the first updates."""
    if not spec["evaluate"]:
        spec = spec | {"settings": spec["settings"] | {"max_steps": updates}, "tokens": spec["tokens"][:updates]}
        spec["warm_up"] = 1
    # On a CPU, the variable-length kernel is trainloop's own.
    left_out = ["defaults", "one row", "two rows"] if DEVICE.type == "cuda" else ["defaults", "varlen"]
    speeds = {rival: run_rival(spec, folder, rival)["speed"] for rival in TRL if rival not in left_out}
    print(f"{name}, TRL's tokens/s:", ", ".join(f"{rival} {speed:.0f}" for rival, speed in speeds.items()), flush=True)
    return max(speeds, key=speeds.get)


def spread(values, form=".2f"):
    values = list(values)
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def compare_speed(name, spec, folder, pairs, rival):
    ours, theirs = [], []
    for _ in range(pairs):
        ours.append(run(spec, folder, "trainloop"))
        theirs.append(run_rival(spec, folder, rival))
    both = list(zip(ours, theirs, strict=True))
    gaps = [abs(a - b) for o, t in both if t["losses"] for a, b in zip(o["losses"], t["losses"], strict=True)]
    if max(gaps, default=0) > (1e-4 if spec["settings"]["mx"] == "no" else 0.03):
        sys.exit(f"{name}: the losses differ: {ours[0]['losses']} against {theirs[0]['losses']}")
    for our_run, their_run in both:
        norms = zip(our_run.get("norms", []), their_run.get("norms", []), strict=True)
        # A rival whose backward pass leaves something out has the same first losses, and is faster.
        if not all(math.isclose(*pair, rel_tol=1e-3 if spec["settings"]["mx"] == "no" else 0.1) for pair in norms):
            sys.exit(f"{name}: the gradients' norms differ: {our_run['norms']} against {their_run['norms']}")

    def medians(key, form):
        return " / ".join(f"{statistics.median(result[key] for result in side):{form}}" for side in (ours, theirs))

    ratio, gap = spread(o["speed"] / t["speed"] for o, t in both), f"{max(gaps):.0e}" if gaps else "-"
    cells = [name, rival, pairs, ratio, medians("speed", ".0f"), medians("peak_gb", ".2f")]
    cells += [medians("launch", ".0f"), medians("wall", ".0f"), gap]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if DEVICE.type == "cuda":
        return f"{name}: {ours[0].get('route')}."
    if name in ("lora", "bf16"):
        limit = run(spec, folder, "product")["flops_per_second"]
        share = spread((result["flops_per_second"] / limit for result in ours), ".0%")
        overhead = spread((result["overhead"] for result in ours), ".2%")
        return f"{name}: {share} of the best product ({limit / 1e9:.0f} GFLOP/s); data, logs and timers {overhead}."
    return None


def ablate(name, spec, folder, rounds, techniques):
    """Each technique switched off alone, as a share of the speed with all of them on in the same round."""
    variants = {"all on": {}} | {f"without {technique}": {"without": [technique]} for technique in techniques}
    results = [
        {label: run(spec, folder, "trainloop", change) for label, change in variants.items()} for _ in range(rounds)
    ]
    for label in variants:
        shares = spread(result[label]["speed"] / result["all on"]["speed"] for result in results)
        first = results[0][label]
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
    parser.add_argument(
        "--rival", nargs="+", choices=[*TRL, "unsloth"], help="instead of the best known of TRL's settings"
    )
    parser.add_argument("--warm-up", type=int, default=1, help="updates that are not timed")
    parser.add_argument("--settings", type=json.loads, default={}, help="trainloop settings for both sides, as JSON")
    parser.add_argument(
        "--find-best", type=int, nargs="?", const=3, metavar="UPDATES", help="first search TRL's settings"
    )
    parser.add_argument("--ablate", nargs="+", choices=TECHNIQUES, help="switch each of these off alone instead")
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else torch.cpu.get_capabilities()["cpu_name"])
    if not options.ablate:
        print("| Workload | Rival | Pairs | Ratio | Tokens/s | Peak GB | Launch, s | Whole, s | Loss gap |")
    notes = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        if workload.data == "chats" and not options.chats:
            continue
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            spec = make_spec(workload, options, folder) | {"warm_up": options.warm_up}
            if options.ablate:
                ablate(name, spec, folder, options.pairs, options.ablate)
                continue
            rivals = list(options.rival or [])
            if options.find_best:
                rivals.insert(0, find_best(name, spec, folder, options.find_best))
            for rival in rivals or [workload.rival]:
                notes.append(compare_speed(name, spec, folder, options.pairs, rival))
    print(*filter(None, notes), sep="\n")


if __name__ == "__main__":
    main()
