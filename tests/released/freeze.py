"""Stores what a release writes, and its interface, for test_released.py to hold later versions to.

Run it in a checkout of the release: `PYTHONPATH=. python tests/released/freeze.py FOLDER`. Never edit its output.
"""

import contextlib
import inspect
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import interface

import trainloop
from tests import tiny, tiny_vision
from tests.faults import injected
from tests.runs import Output, write_rows
from tests.tasks import rows
from trainloop import cli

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
}


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(map(str, words))) == 0
    return output.getvalue()


def freeze_run(name, make_rows, settings):
    """Leaves NAME/interrupted, at step 2, and NAME/finished, without its checkpoints."""
    folder = Path(name)
    folder.mkdir()
    settings = COMMON | settings
    settings["train_path"] = write_rows(folder / "train.jsonl", make_rows(11))
    settings["test_path"] = write_rows(folder / "test.jsonl", make_rows(4, seed=1))
    with injected("stop", [2]):
        assert trainloop.train(output_dir=folder / "interrupted", **settings)["status"] == "interrupted"
    shutil.copytree(folder / "interrupted", folder / "finished")
    trainloop.train(output_dir=folder / "finished", resume=True, **settings)
    shutil.rmtree(folder / "finished" / "checkpoints")

    evaluate = ["evaluate", f"{name}/finished", "--test-path", settings["test_path"]]
    own_flags = {"weighted": ["--task", "weighted_task.py:Weighted"], "dpo": ["--reference-model", "llama"]}
    own_flags |= {"grpo": ["--reward", "rewards.py:letters"], "distill": ["--teacher", "teacher"]}
    evaluate += own_flags.get(name, [])
    assert len(Output(folder / "finished").events("step")) == 5
    return {"settings": settings, "evaluate": evaluate, "evaluation": json.loads(printed(*evaluate))}


def freeze(target):
    shutil.copy("examples/weighted_task.py", target)
    with contextlib.chdir(target):
        tiny.save("llama", **SHAPE)
        tiny.save("bert", "bert", **SHAPE)
        tiny.save("terse", eos_token_id=list(range(4, 68)), **SHAPE)  # so that its answers differ in length
        tiny.save("teacher", "qwen3", **SHAPE)
        tiny_vision.save("idefics3", "idefics3")
        Path("rewards.py").write_text(inspect.getsource(rows.letters))
        Path("corpus.tsv").write_text("0\tthe red tree\n")
        Path("tokens.json").write_text('{"tokens": ["<A>"]}\n')
        runs = {name: freeze_run(name, *case) for name, case in CASES.items()}
        Path("document.txt").write_text("the cat sat on the mat\n")
        printed("adapt", "context-to-lora/finished", "--document", "document.txt", "--output-dir", "adapted")
    (target / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    described = {"flags": interface.describe_flags()}
    lines = {part: ",\n".join(json.dumps({k: v})[1:-1] for k, v in items.items()) for part, items in described.items()}
    (target / "interface.json").write_text('{{"flags": {{\n{flags}\n}}, "names": {{\n{names}\n}}}}\n'.format(**lines))

    shutil.rmtree(target / "__pycache__", ignore_errors=True)
    for path in [*target.rglob("report.html"), *target.rglob(".lock")]:
        path.unlink()
    for path in target.rglob("*"):
        has_checksum = "checkpoints" in path.parts
        if path.is_file() and path.suffix not in (".safetensors", ".png") and not has_checksum:
            path.write_text(path.read_text().replace(str(target), PLACEHOLDER))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(scratch).resolve())
        shutil.copytree(scratch, sys.argv[1])
