"""Stores what a release writes, and its interface, for test_released.py to hold later versions to.

Run it in a checkout of the release: `PYTHONPATH=. python tests/released/freeze.py FOLDER`. Never edit its output.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import interface

import trainloop
from tests import tiny, tiny_vision, tool_chats
from tests.faults import injected
from tests.runs import Output, as_flags, write_rows
from tests.tasks import rows, test_tools
from trainloop import cli
from trainloop.errors import EXIT_INTERRUPTED

PLACEHOLDER = "/RELEASE"  # stands for the folder, wherever a stored file names it
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
COMMON = {"mx": "no", "lr": 1e-2, "warmup_steps": 2, "global_batch_size": 4, "max_steps": 5, "model_name": "llama"}
LORA = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "down_proj"]}
LINKS = {"task": "link-prediction", "model_name": "bert", "pool_size": 4}
PRIVATE = LINKS | {"private": True, "corpus_path": "corpus.tsv", "negatives": 2, "lora": True}
HYPERNETWORK = rows.SMALL_HYPERNETWORK | {"latent_size": 4, "use_kl_loss": True, "l1_coef": 0.5, "repeat_prob": 0.5}
GRPO = {"task": "grpo", "model_name": "terse", "num_generations": 3, "max_completion_length": 10}
GRPO |= {"reward": ["rewards.py:letters"]}
CLASSIFICATION = {"task": "classification", "batch_size_per_device": 16}
AGENT = {"task": "grpo", "model_name": "caller", "lora_config": LORA, "reward": ["agent.py:by_length"]}
AGENT |= {"num_generations": 3, "max_completion_length": 90, "temperature": 1.4}  # so that a group's episodes differ
STREAM = {"streaming": True, "shuffle_buffer": 3, "lora_config": LORA}
STREAM |= {"train_path": ["stream/train.jsonl", "more.jsonl"], "train_weights": [3, 1]}
BRANCH = {"start_from": "lm/interrupted/checkpoints/step-000002", "lr": 3e-3}


def weighted_rows(count, seed=0):
    return [row | {"weight": 1 + index % 3} for index, row in enumerate(tiny.rows(count, seed))]


def image_rows(count, seed=0):
    """Two rows in three have an image, which is saved beside them."""
    chats = []
    for index, row in enumerate(rows.pairs(count, seed, chat=False)):
        parts = [{"type": "text", "text": row["prompt"]}]
        if index % 3:
            name = f"{seed}-{index}.png"
            tiny_vision.picture(100 * seed + index, (16, 12)).save(Path("images", name))
            parts.insert(0, {"type": "image", "path": name})
        chats.append({"messages": rows.said("user", parts) + rows.said("assistant", row["chosen"])})
    return chats


def questions(count, seed=0):
    """Close to the prompt after which `caller` has learned several ways to go on."""
    return [{"prompt": rows.said("user", f"one {word}")} for word in tiny.WORDS[11 * seed :][:count]]


def learnable_rows(count, seed=0):
    """Each answer is the same, so that a sweep can tell rates apart."""
    return [row | {"completion": " the cat sat"} for row in tiny.rows(count, seed)]


CASES = {
    "lm": (tiny.rows, {"weight_decay": 0.1, "lr_scheduler": "cosine"}),
    "lm-lora-dropout": (tiny.rows, {"lora": True, "special_token_path": "tokens.json", "token_budget": 60}),
    "translation": (rows.translations, {"task": "translation", "lora_config": LORA, "max_new_tokens": 5}),
    "grouped-preference": (rows.groups, {"task": "grouped-preference", "kl_beta": 0.5, "lora_config": LORA}),
    "dpo": (rows.pairs, {"task": "dpo"}),
    "link-prediction": (rows.edges, LINKS | {"lora": True, "batch_size_per_device": 2}),
    "link-prediction-one-pass": (rows.edges, LINKS | {"lora": True, "pooling": "mean", "similarity": "cosine"}),
    "private": (rows.edges, PRIVATE | {"noise_multiplier": 1.5}),
    # With every edge drawn, one node to draw against and no noise, a private run repeats itself.
    "private-without-noise": (rows.edges, PRIVATE | {"noise_multiplier": 0, "global_batch_size": 11, "clip": 0.01}),
    "context-to-lora": (rows.contexts, {"task": "context-to-lora"} | HYPERNETWORK),
    "context-baseline": (rows.contexts, {"task": "context-to-lora", "baseline": True}),
    "weighted": (weighted_rows, {"task": "weighted_task.py:Weighted", "lora_config": LORA}),
    "grpo": (rows.prompts, GRPO | {"lora_config": LORA, "kl_beta": 0.1}),
    "distill": (tiny.rows, {"task": "distill", "teacher": "teacher", "lora_config": LORA}),
    "reward": (rows.pairs, {"task": "reward", "lora_config": LORA}),
    "classification": (rows.labelled, CLASSIFICATION | {"lora_config": LORA}),
    "classification-encoder": (rows.labelled, CLASSIFICATION | {"model_name": "bert"}),
    "images": (image_rows, {"model_name": "idefics3", "lora_config": LORA}),
    "kto": (rows.verdicts, {"task": "kto", "lora_config": LORA}),
    "embedding": (rows.searches, {"task": "embedding", "model_name": "bert", "query_prompt": "one: "}),
    "grpo-tools": (questions, AGENT | {"tools": ["agent.py:look"]}),
    "grpo-environment": (questions, AGENT | {"environment": ["agent.py:Farm"]}),
    "adamw-8bit": (tiny.rows, {"optimizer": "adamw_8bit", "model_name": "wide"}),
    "muon": (tiny.rows, {"optimizer": "muon", "lr_scheduler": "wsd", "decay_ratio": 0.4}),
    "stream": (tiny.rows, STREAM),
    "branch": (tiny.rows, BRANCH),
}
OWN_FLAGS = {
    "weighted": ["--task", "weighted_task.py:Weighted"],
    "dpo": ["--reference-model", "llama"],
    "grpo": ["--reward", "rewards.py:letters"],
    "distill": ["--teacher", "teacher"],
    "grpo-tools": ["--reward", "agent.py:by_length", "--tools", "agent.py:look"],
    "grpo-environment": ["--reward", "agent.py:by_length", "--environment", "agent.py:Farm"],
}


def printed(*words, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(map(str, words))) == status
    return output.getvalue()


def write_data(folder, make_rows, test_rows=4):
    folder.mkdir()
    train_path = write_rows(folder / "train.jsonl", make_rows(11))
    return {"train_path": train_path, "test_path": write_rows(folder / "test.jsonl", make_rows(test_rows, seed=1))}


def freeze_run(name, make_rows, settings):
    """Leaves NAME/interrupted, at step 2 or a branch's 3, and NAME/finished, without its checkpoints."""
    folder = Path(name)
    settings = COMMON | write_data(folder, make_rows) | settings
    with injected("stop", [3 if "start_from" in settings else 2]):
        assert trainloop.train(output_dir=folder / "interrupted", **settings)["status"] == "interrupted"
    shutil.copytree(folder / "interrupted", folder / "finished")
    trainloop.train(output_dir=folder / "finished", resume=True, **settings)
    shutil.rmtree(folder / "finished" / "checkpoints")
    assert len(Output(folder / "finished").events("step")) == 5

    flags = ["--test-path", settings["test_path"], *OWN_FLAGS.get(name, [])]
    checkpoint = max(folder.glob("interrupted/checkpoints/step-*"))
    run = {"settings": settings}
    run["evaluate"] = ["evaluate", f"{name}/finished", *flags]
    run["evaluation"] = json.loads(printed(*run["evaluate"]))
    run["evaluate_checkpoint"] = ["evaluate", str(checkpoint), *flags]
    run["checkpoint_evaluation"] = json.loads(printed(*run["evaluate_checkpoint"]))
    return run


def freeze_sweep():
    """Leaves sweep/interrupted, within its second round, and sweep/finished, without its checkpoints."""
    settings = COMMON | write_data(Path("sweep"), learnable_rows, test_rows=20)
    settings |= {"max_steps": 8, "lr": None}
    settings["lora_config"] = LORA | {"target_modules": ["lm_head"]}  # no norm follows, so a high rate diverges
    words = ["sweep", *as_flags(settings), "--vary", "lr=1e-5,0.02,1000", "--json", "--resume", "--output-dir"]
    with injected("stop", [3]):
        printed(*words, "sweep/interrupted", status=EXIT_INTERRUPTED)
    shutil.copytree("sweep/interrupted", "sweep/finished")
    result = json.loads(printed(*words, "sweep/finished"))
    assert {trial["status"] for trial in result["trials"]} == {"completed", "stopped", "diverged"}
    for folder in list(Path("sweep/finished").glob("trials/*/checkpoints")):
        shutil.rmtree(folder)
    answer = printed("generate", "sweep/finished/best", "--prompt", "a dog", "--max-new-tokens", 5)
    return {"command": words, "result": result, "answer": answer}


def save_caller():
    """A model that calls a tool, as no random one does."""
    with tempfile.TemporaryDirectory() as scratch:
        base = tiny.save(Path(scratch, "base"), chat_template=tool_chats.SHORT, initializer_range=0.02)
        chats = write_rows(Path(scratch, "chats.jsonl"), tool_chats.CLEAR + tool_chats.OPEN)
        settings = COMMON | {"model_name": base, "global_batch_size": 7, "max_steps": 200, "save_steps": 200}
        trainloop.train(train_path=chats, output_dir=Path(scratch, "run"), **settings)
        shutil.copytree(Path(scratch, "run", "model"), "caller", ignore=shutil.ignore_patterns("*.md", "trainloop.*"))


def write_inputs():
    tiny.save("llama", **SHAPE)
    tiny.save("bert", "bert", **SHAPE)
    tiny.save("terse", eos_token_id=list(range(4, 68)), **SHAPE)  # so that its answers differ in length
    tiny.save("teacher", "qwen3", **SHAPE)
    tiny.save("wide", **SHAPE | {"hidden_size": 16})  # 8-bit Adam keeps fp32 for tensors of under 4096 numbers
    tiny_vision.save("idefics3", "idefics3")
    save_caller()
    Path("rewards.py").write_text(inspect.getsource(rows.letters))
    agent = map(inspect.getsource, [tool_chats.look, test_tools.by_length, test_tools.Farm])
    Path("agent.py").write_text("\n\n".join(["import random\n", *agent]))
    Path("corpus.tsv").write_text("0\tthe red tree\n")
    Path("tokens.json").write_text('{"tokens": ["<A>"]}\n')
    Path("document.txt").write_text("the cat sat on the mat\n")
    write_rows(Path("more.jsonl"), tiny.rows(7, seed=2))


def freeze_interface(target):
    """Of a public class, only the members that the docs show as code are promised."""
    code = " ".join(re.findall(r"(?s)```.*?```|`.*?`", Path("docs/python.md").read_text()))
    shown = set(re.findall(r"\w+", code))
    described = {"flags": interface.describe_flags(), "names": interface.describe_names(lambda name: name in shown)}
    lines = {part: ",\n".join(json.dumps({k: v})[1:-1] for k, v in items.items()) for part, items in described.items()}
    (target / "interface.json").write_text('{{"flags": {{\n{flags}\n}}, "names": {{\n{names}\n}}}}\n'.format(**lines))


def freeze(target):
    shutil.copy("examples/weighted_task.py", target)
    with contextlib.chdir(target):
        write_inputs()
        sweep = freeze_sweep()
        runs = {name: freeze_run(name, *case) for name, case in CASES.items()}
        printed("adapt", "context-to-lora/finished", "--document", "document.txt", "--output-dir", "adapted")
    (target / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    (target / "sweep" / "printed.json").write_text(json.dumps(sweep, indent=1) + "\n")
    freeze_interface(target)

    shutil.rmtree(target / "__pycache__", ignore_errors=True)
    for path in [*target.rglob("report.html"), *target.rglob(".lock")]:
        path.unlink()
    for path in target.rglob("*"):
        has_checksum = "checkpoints" in path.parts
        if path.is_file() and path.suffix != ".safetensors" and not has_checksum:
            path.write_bytes(path.read_bytes().replace(bytes(target), PLACEHOLDER.encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(scratch).resolve())
        shutil.copytree(scratch, sys.argv[1], symlinks=True)
