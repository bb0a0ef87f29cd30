"""A checkpoint works wherever a model does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import reference, tiny
from tests.data.test_chats import chat
from tests.faults import injected
from tests.released.test_released import FORMAT_1, RUNS, in_releases, release  # noqa: F401 (a fixture)
from tests.runs import BACKENDS, LORA, Output, assert_same_run, first_are_quick, mostly_slow
from tests.tasks.rows import set_up


def checkpoint(run, step):
    return run.path / "checkpoints" / f"step-{step:06d}"


def loss(command, *words):
    return json.loads(command("evaluate", *words))["eval_loss"]


@pytest.mark.parametrize(
    "settings",
    first_are_quick(
        2,
        [
            {},
            {"lora_config": LORA},
            {"unfreeze": ["*.up_proj"]},
            {"lora_config": LORA | {"target_modules": ["lm_head"]}},
        ],
    ),
    ids=["full", "lora", "unfreeze", "adapted head"],
)
def test_far_from_its_run_it_equals_the_export_of_its_step(runs, command, tmp_path, settings):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<B>", "<A>"]}')
    (tmp_path / "own.jinja").write_text("Go " + tiny.CHATML)
    path = runs.file("chats.jsonl", [chat("a <A> cat", "sat <B>"), chat("dog", "ran")])
    files = {
        "special_token_path": tmp_path / "tokens.json",
        "chat_template": tmp_path / "own.jinja",
        "train_path": path,
    }
    run = runs.train(test_path=None, lr=0.02, max_steps=2, system_prompt="Rule", **files, **settings)
    moved = shutil.move(checkpoint(run, 2), tmp_path / "moved")
    for file in files.values():
        Path(file).unlink()

    rows = ["--test-path", runs.file("test.jsonl", [chat("the <B>", "mat <A>")])]
    assert loss(command, moved, *rows) == loss(command, run.path, *rows)
    prompt = ["--prompt", "a cat", "--max-new-tokens", 5]
    assert command("generate", moved, *prompt) == command("generate", run.path, *prompt)
    command("merge", moved, "--output-dir", tmp_path / "merged")
    ids = torch.tensor([[5, tiny.VOCAB, 7]])
    logits = [reference.load(folder)[0](input_ids=ids).logits for folder in (tmp_path / "merged", run.model)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_that_of_a_run_in_progress_gives_that_steps_figures(runs, command, tmp_path):
    found = {}

    def look(event):
        if event["event"] == "save" and event["step"] == 1:
            found["error"] = command("generate", runs["run"].path, "--prompt", "a", status=2)
            shutil.copytree(runs["run"].path, tmp_path / "then")

    run = runs.train(lora_config=LORA, lr=0.02, save_steps=1, eval_steps=1, callbacks=[look])
    assert f"its newest checkpoint, {checkpoint(run, 1)}" in found["error"]
    first = checkpoint(Output(tmp_path / "then"), 1)
    assert loss(command, first) == pytest.approx(run.column("eval_loss", "eval")[0])
    flags = ["--json", "--output", tmp_path / "page.html", "--max-new-tokens", 1]
    compared = json.loads(command("compare", checkpoint(run, 1), checkpoint(run, 3), *flags))
    assert [values["eval_loss"] for values in compared.values()][1:] == pytest.approx(
        run.column("eval_loss", "eval")[::2]
    )


@pytest.mark.slow
def test_it_starts_another_run_as_its_export_would(runs, command):
    first = runs.baseline(lora_config=LORA)
    with injected("SIGTERM", [1]):
        runs.train(init_adapter=checkpoint(first, 3))
    command("finetune", "--config", runs["run"].path / "config.yaml", "--resume")
    assert_same_run(runs["run"], runs.train("from export", init_adapter=first.path), tolerance=0)

    full = checkpoint(runs.baseline(), 3)
    assert "holds no adapter" in command("finetune", *runs.flags("a", init_adapter=full), status=2)
    assert "trainloop merge" in command("finetune", *runs.flags("b", model_name=full), status=2)


def test_an_adapters_checkpoint_opens_without_reading_the_base_model(runs, tmp_path):
    from trainloop.tasks.snapshots import open_model

    base = shutil.copytree(runs.common["model_name"], tmp_path / "base")
    run = runs.train(model_name=base, lora_config=LORA)
    (base / "model.safetensors").unlink()
    export = open_model(str(checkpoint(run, 3)), None, False)
    torch.testing.assert_close(load_file(export.folder / "adapter_model.safetensors"), run.weights, atol=0, rtol=0)
    for name in ("adapter_config.json", "generation_config.json", "tokenizer.json"):
        found, expected = (json.loads((folder / name).read_text()) for folder in (export.folder, run.model))
        assert sorted(found.pop("target_modules", [])) == sorted(expected.pop("target_modules", []))
        assert found == expected


@pytest.mark.slow
def test_a_sharded_checkpoint_opens_on_one_process(runs, two_ranks, command):
    run = two_ranks.train(runs, "run", max_steps=2, **BACKENDS["fsdp"])
    assert loss(command, checkpoint(run, 2)) == pytest.approx(run.summary["eval_loss"], abs=1e-5)


def test_a_damaged_one_is_refused(runs, command, tmp_path):
    copy = shutil.copytree(checkpoint(runs.baseline(), 3), tmp_path / "copy")
    file = next(copy.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "does not match its checksum" in command("generate", copy, "--prompt", "a", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    mostly_slow(
        ["dpo", "translation", "distill", "link-prediction", "context-to-lora"], "translation", "link-prediction"
    ),
)
def test_every_tasks_checkpoint_evaluates_as_its_export(runs, command, task):
    run = set_up(runs, task).baseline(max_steps=2)
    flags = ["--max-new-tokens", 2]
    assert command("evaluate", checkpoint(run, 2), *flags) == command("evaluate", run.path, *flags)


@in_releases(FORMAT_1)
@pytest.mark.parametrize("name", mostly_slow(RUNS[FORMAT_1], "lm-lora-dropout"))
def test_format_1_evaluates_as_its_resumed_run_does(release, command, name):  # noqa: F811
    flags = release[name]["evaluate"][2:]
    run = Output(f"{name}/interrupted")
    found = json.loads(command("evaluate", checkpoint(run, 2), *flags))
    command("finetune", "--config", run.path / "config.yaml", "--resume", "--max-steps", 2, "--allow-changes")
    expected = json.loads(command("evaluate", run.path, *flags))
    metric = "mrr" if "mrr" in expected else "eval_loss"
    assert found[metric] == pytest.approx(expected[metric], abs=1e-5)


def test_format_1_without_its_run_needs_the_base_model_named(command):
    folder = Path(__file__).parent / "format_1"
    flags = ["evaluate", checkpoint(Output(folder / "lora"), 2), "--test-path", folder / "test.jsonl"]
    assert "Give it as --model-name" in command(*flags, status=2)
    tuned = loss(command, *flags[1:], "--model-name", folder / "base")
    assert 0 < abs(tuned - reference.eval_loss(folder / "base", folder / "test.jsonl")) < 0.1
