"""Runs the CUDA tests and the GPU benchmarks on a node that has no network, with the torch that is already there.

    python -m benchmarks.gpu_kit gather --wheels wheels        on any machine that reaches a package index
    python3 -m benchmarks.gpu_kit run --wheels wheels [STAGE]  on the node, from a copy of the repository

It needs only the standard library and pip, and installs nothing into the node's own environment.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
SECONDS_PER_STAGE = 510
MAX_MEBIBYTES = 55

# What an image with torch, transformers, accelerate, pyarrow, pandas and pytest usually lacks, or has too old.
# Each group has a folder of its own, so that they can travel apart. Only the first is needed for every stage.
PACKAGES = {
    "common": [
        *("datasets", "dill", "multiprocess", "xxhash"),
        *("plotly", "narwhals", "peft", "trl", "liger-kernel", "torchao"),
        *("xopen", "backports.zstd", "isal", "zlib-ng"),
        # DeepSpeed's dependencies
        *("hjson", "einops", "py-cpuinfo", "pydantic", "pydantic-core"),
        *("annotated-types", "typing-inspection", "typing-extensions"),
    ],
    "4bit": ["bitsandbytes"],  # for QLoRA, and for Unsloth
    "unsloth": [
        *("unsloth==2026.10.9", "unsloth_zoo==2026.12.13", "trl==1.15.0", "datasets==4.3.0", "transformers==5.17.0"),
        *("cut_cross_entropy", "hf_transfer", "msgspec", "tyro", "typeguard", "docstring_parser", "structlog"),
    ],
}
PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]

# These run on the CPU, and show quickly whether the node's versions of the libraries work.
LIBRARY_TESTS = ["tests/test_compat.py", "tests/test_loop.py", "tests/models/test_kernels.py"]
LIBRARY_TESTS += ["tests/models/test_compiling.py", "tests/models/test_graphs.py"]
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
# A shape of random_model.py, and settings for all sides. Each is timed with so many rows to an update.
WORKLOADS = {
    "qwen3-0.6b": ("qwen3-0.6b", {"lora_config": LORA}),
    "llama-1b": ("llama-1b", {"lora_config": LORA}),
    "llama-8b": ("llama-8b", {"lora_config": LORA}),
    "hybrid": ("qwen3.5-0.8b", {"lora_config": LORA}),
    "experts": ("qwen3-moe", {"lora_config": LORA}),
    "qlora": ("llama-8b", {"lora_config": LORA, "load_in_4bit": True}),
    "full": ("llama-1b", {"lora_config": None, "lr": 5e-6}),
}
ROWS = (16, 96)
STAGES = ("libraries", "cuda", *(f"{name}-{rows}" for name in WORKLOADS for rows in ROWS))


def gather(options):
    target = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version", options.python_version]
    target += [f"--platform={platform}" for platform in PLATFORMS]
    pinned = ["--constraint", ROOT / "constraints.txt"]
    for group, packages in PACKAGES.items():
        own_pins = [] if group == "unsloth" else pinned
        subprocess.run([*PIP, "download", *target, *own_pins, "--dest", options.wheels / group, *packages], check=True)
    # DeepSpeed is published as source. Built without its compiled operators, its wheel fits any machine.
    build = [*PIP, "wheel", "--quiet", "--no-deps", *pinned, "--wheel-dir", options.wheels / "common", "deepspeed"]
    subprocess.run(build, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})
    for group in PACKAGES:
        check_folder(options.wheels / group)


def check_folder(folder):
    wheels = sorted(folder.glob("*.whl"))
    names = [wheel.name.partition("-")[0].lower() for wheel in wheels]
    if len(set(names)) < len(names):
        sys.exit(f"{folder} holds two versions of a package. Empty it, and gather again.")
    mebibytes = sum(wheel.stat().st_size for wheel in wheels) / 2**20
    print(f"{len(wheels)} wheels, {mebibytes:.1f} MiB, in {folder}.")
    if mebibytes > MAX_MEBIBYTES:
        sys.exit(f"That is more than the kit's limit of {MAX_MEBIBYTES} MiB.")


def stage_commands(stage, scratch, options):
    pytest = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]
    if stage == "libraries":
        return [[*pytest, "-m", "not slow", *LIBRARY_TESTS]]
    if stage == "cuda":
        return [[*pytest, "tests/test_cuda.py", *([] if options.cpu else ["tests/emulated/test_softmax_kernel.py"])]]

    name, _, rows = stage.rpartition("-")
    shape, settings = WORKLOADS[name]
    model = scratch / shape
    make_model = [sys.executable, "-m", "benchmarks.random_model", model, "--shape", shape]
    make_model += ["--tokenizer", options.tokenizer] if options.tokenizer else []
    # Most sizes of pack have been captured by the end of the warm-up.
    updates, warm_up, rivals = 40, 20, ["--find-best"]
    if (scratch / "unsloth").exists() or find_spec("unsloth"):
        rivals += ["--rival", "unsloth"]
    if options.cpu:
        make_model.append("--narrow")
        updates, warm_up, rivals = 3, 1, ["--rival", "varlen"]
    settings = settings | {"global_batch_size": int(rows), "batch_size_per_device": int(rows), "max_steps": updates}
    benchmark = [
        sys.executable,
        "-m",
        "benchmarks.against_trl",
        "--model",
        model,
        "--workloads",
        "bf16",
        "--pairs",
        "1",
        *rivals,
    ]
    benchmark += ["--warm-up", str(warm_up), "--settings", json.dumps(settings | {"compile": True})]
    benchmark += ["--data", options.data] if options.data else []
    return [benchmark] if model.exists() else [make_model, benchmark]


def run_stage(stage, scratch, environment, options):
    """Returns what became of it."""
    if stage == "cuda":
        environment = environment | {"TRAINLOOP_TEST_CUDA": "on-cpu" if options.cpu else "1"}
    started = time.monotonic()
    for command in stage_commands(stage, scratch, options):
        seconds_left = SECONDS_PER_STAGE - (time.monotonic() - started)
        try:
            status = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds_left).returncode
        except subprocess.TimeoutExpired:
            return f"stopped after {SECONDS_PER_STAGE} s"
        if status:
            return "failed"
    return f"passed in {time.monotonic() - started:.0f} s"


def install(wheels_folder, target):
    wheels = sorted(wheels_folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"{wheels_folder} holds no wheels. Fill it with `make gpu-kit`, on a machine that has a network.")
    offline = ["--quiet", "--no-index", "--no-deps", "--no-cache-dir"]
    subprocess.run([*PIP, "install", *offline, "--target", target, *wheels], check=True)


def run(options):
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.cpu and subprocess.run(has_gpu).returncode:
        sys.exit("torch finds no GPU here. To try the kit without one, add --cpu.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if options.wheels:
            install(options.wheels / "common", scratch / "site")
            for group, target in [("4bit", "site"), ("unsloth", "unsloth")]:
                if (options.wheels / group).exists():
                    install(options.wheels / group, scratch / target)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(scratch / "site")]),
            "UNSLOTH_SITE": str(scratch / "unsloth"),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if options.cpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        outcomes = {stage: run_stage(stage, scratch, environment, options) for stage in options.stages or STAGES}
    for stage, outcome in outcomes.items():
        print(f"{stage}: {outcome}")
    if not all(outcome.startswith("passed") for outcome in outcomes.values()):
        sys.exit(1)


def stage_name(word):
    if word not in STAGES:
        raise argparse.ArgumentTypeError(f"the stages are {', '.join(STAGES)}")
    return word


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    gathering = commands.add_parser("gather", help="download the wheels")
    gathering.add_argument("--wheels", type=Path, required=True, help="the folder to fill")
    gathering.add_argument("--python-version", default="3.12", help="the node's")
    gathering.set_defaults(action=gather)
    running = commands.add_parser("run", help="run stages, each of which ends within nine minutes")
    running.add_argument("stages", nargs="*", type=stage_name, help=f"any of {', '.join(STAGES)}; by default all")
    running.add_argument("--wheels", type=Path, help="leave it out where all dependencies are installed")
    running.add_argument("--data", type=Path, help="rows to train on, as benchmarks.against_trl takes them")
    running.add_argument("--tokenizer", type=Path, help="a folder with a real one, for rows of their real length")
    running.add_argument("--cpu", action="store_true", help="try the kit without a GPU, on a tiny model")
    running.set_defaults(action=run)
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    main()
