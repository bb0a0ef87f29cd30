import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, Runs, assert_same_run, first_are_quick, mostly_slow
from trainloop import TrainingError, UsageError
from trainloop.checkpoint.format import read_manifest, write_manifest

DROPOUT = LORA | {"lora_dropout": 0.3}


def interrupted(runs, step, during="training", name="run", **settings):
    with injected("SIGTERM", [step], during=during):
        run = runs.train(name, resume=True, **settings)
    assert (run.summary["status"], run.summary["steps"], run.checkpoints[-1]) == ("interrupted", step, step)
    return run


@pytest.mark.parametrize("lora", first_are_quick(1, [None, DROPOUT]), ids=["full", "lora"])
def test_any_number_of_resumes_is_bit_identical(runs, model_folder, lora):
    settings = {"train_path": runs.file("twelve.jsonl", tiny.rows(12)), "global_batch_size": 2, "num_epochs": 3}
    settings |= {"model_name": model_folder(attention_dropout=0.2), "lora_config": lora, "lr_scheduler": "cosine"}
    settings |= {"eval_steps": 5}
    # At an epoch's end, inside the second epoch, and in an evaluation.
    for step, during in [(6, "training"), (8, "training"), (10, "evaluation"), (12, "evaluation")]:
        interrupted(runs, step, during, **settings | {"eval_batch_size_per_device": 1})
    resumed = runs.train(resume=True, **settings | {"eval_batch_size_per_device": 1})
    assert resumed.column("step") == list(range(1, 19))
    assert_same_run(resumed, runs.baseline(**settings | {"eval_batch_size_per_device": 1}), tolerance=0)


@pytest.mark.parametrize("backend", mostly_slow(BACKENDS, "zero3"))
def test_a_signal_to_one_rank_stops_all_and_the_resume_is_bit_identical(runs, two_ranks, backend):
    settings = {"lora_config": DROPOUT | {"r": 3}, "max_steps": 6, "token_budget": 30, "eval_batch_size_per_device": 1}
    settings |= BACKENDS[backend]
    for kind, step, during in [("SIGTERM", 2, "training"), ("SIGUSR1", 3, "evaluation")]:
        fault = {"kind": kind, "steps": [step], "rank": 1, "during": during}
        outcomes = two_ranks.run(runs.settings(resume=True, **settings), **fault)
        assert [(outcome["status"], outcome["steps"]) for outcome in outcomes] == [("interrupted", step)] * 2
    assert not runs["run"].events("eval")
    resumed = two_ranks.train(runs, "run", resume=True, **settings)
    assert_same_run(resumed, two_ranks.train(runs, "unbroken", **settings), tolerance=0)


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "zero2"))
def test_a_bf16_resume_is_bit_identical(runs, two_ranks, backend):
    settings = {"mx": "bf16", "max_steps": 5} | BACKENDS[backend]
    two_ranks.train(runs, "run", fault={"kind": "SIGTERM", "steps": [2]}, **settings)
    resumed = two_ranks.train(runs, "run", resume=True, **settings | {"mx": "auto"})
    assert_same_run(resumed, two_ranks.train(runs, "unbroken", **settings), tolerance=0)


@pytest.mark.parametrize("lora", [None, pytest.param(LORA, marks=pytest.mark.slow)], ids=["full", "lora"])
def test_one_run_across_five_layouts_follows_the_unbroken_curve(runs, model_folder, two_ranks, lora):
    # An odd vocabulary and width leave shards that need padding.
    settings = {
        "model_name": model_folder("qwen3", vocab_size=321, hidden_size=33),
        "lora_config": lora,
        "max_steps": 12,
    }
    interrupted(runs, 2, **settings)
    split = {"global_batch_size": None, "batch_size_per_device": 1, "grad_accum": 7, "resume": True}
    for step, backend in [(4, "zero3"), (6, "fsdp"), (8, "zero2_offload"), (10, "ddp")]:
        run = two_ranks.train(
            runs, "run", {"kind": "SIGTERM", "steps": [step]}, **settings, **split, **BACKENDS[backend]
        )
        assert run.summary["steps"] == step
    assert_same_run(runs.train(**settings, **split), runs.baseline(**settings))
    assert all(("lora_" in name) == bool(lora) for name in run.tensors(12, "weight"))


def test_resume_starts_from_zero_and_does_nothing_once_finished(runs, capsys):
    run = runs.train(resume=True)
    assert "starts from step 0" in capsys.readouterr().err
    before = (run.path / "metrics.jsonl").read_bytes(), run.summary
    for _ in ("with its checkpoints", "without"):
        runs.train(resume=True)
        assert "already finished" in capsys.readouterr().err
        assert ((run.path / "metrics.jsonl").read_bytes(), run.summary) == before and run.weights
        shutil.rmtree(run.path / "checkpoints", ignore_errors=True)


def test_a_run_that_died_before_its_first_save_or_before_its_export_is_completed(runs):
    unbroken = runs.baseline()
    with injected("error", [2]), pytest.raises(RuntimeError, match="on purpose"):
        runs.train()
    assert runs["run"].summary["status"] == "failed"
    assert_same_run(runs.train(resume=True), unbroken, tolerance=0)
    shutil.rmtree(runs["run"].model)
    assert_same_run(runs.train(resume=True), unbroken, tolerance=0)


def test_changes_are_refused_by_name_unless_allowed(runs, model_folder):
    run = interrupted(runs, 2, max_steps=6)
    rows = tiny.rows(11)
    rows[7]["completion"] += " no"
    for change, message in [
        ({"train_path": runs.file("edited.jsonl", rows)}, "the training data changed"),
        ({"test_path": None}, "the test data changed"),
        ({"ctx_len": 20}, "the training data changed"),
        ({"lr": 0.5}, "--lr was 0.001 and is now 0.5"),
        ({"global_batch_size": 2}, "--global-batch-size was 4 and is now 2"),
        ({"seed": 1}, "--seed"),
        ({"mx": "bf16"}, "--mx"),
        ({"max_steps": 4}, "was 6 updates long"),
        ({"model_name": model_folder(pad_token_id=5)}, "the base model changed"),
    ]:
        with pytest.raises(UsageError, match=f"(?s){message}.*--allow-changes"):
            runs.train(resume=True, **{"max_steps": 6} | change)
    assert run.summary["status"] == "interrupted"
    assert runs.train(resume=True, max_steps=6, lr=0.5, allow_changes=True).column("learning_rate")[2] == pytest.approx(
        0.4
    )


def test_moved_files_are_no_change_and_a_longer_run_follows_the_longer_schedule(runs, tmp_path):
    runs.train(max_steps=4)
    moved = {name: shutil.copy(runs.common[name], tmp_path) for name in ("train_path", "test_path")}
    moved["model_name"] = shutil.copytree(runs.common["model_name"], tmp_path / "base")
    runs["run"].path.rename(runs["moved"].path)
    run = runs.train("moved", resume=True, max_steps=7, **moved)
    assert run.column("learning_rate")[4:] == runs.train("long", max_steps=7).column("learning_rate")[4:]
    assert run.column("step") == list(range(1, 8))


def truncate(folder):
    file = folder / "tensors-00000-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def flip_a_bit(folder):
    file = folder / "tensors-00000-00000.safetensors"
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


def edit_the_manifest(folder):
    file = folder / "manifest.json"
    file.write_text(file.read_text().replace('"skipped_updates": 0', '"skipped_updates": 1'))


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, edit_the_manifest, lambda f: (f / "manifest.json").unlink()])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_but_never_to_zero(runs, damage, capsys):
    run = interrupted(runs, 2, save_steps=1)
    damage(run.path / "checkpoints" / "step-000002")
    shutil.copytree(run.path, runs["hopeless"].path)
    assert_same_run(runs.train(resume=True), runs.baseline(), tolerance=0)
    log = capsys.readouterr().err
    assert "step-000002 is damaged" in log and "Resuming after step 1" in log

    damage(runs["hopeless"].path / "checkpoints" / "step-000001")
    for _ in range(2):
        with pytest.raises(UsageError, match="Every checkpoint"):
            runs.train("hopeless", resume=True)


def test_a_newer_format_is_refused(runs):
    file = interrupted(runs, 2, save_steps=1).path / "checkpoints" / "step-000002" / "manifest.json"
    file.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        runs.train(resume=True)


def test_a_renamed_key_is_an_error(runs):
    folder = interrupted(runs, 1, lora=True).path / "checkpoints" / "step-000001"
    write_manifest(folder, json.loads(json.dumps(read_manifest(folder)).replace("0.mlp.up", "0.mlp.uq")))
    with pytest.raises(UsageError, match=r"up_proj.* \(saved: none"):
        runs.train(resume=True, lora=True)


@pytest.mark.slow
def test_an_export_from_a_compiled_model_has_clean_keys_and_is_what_was_trained(runs, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    compiled = runs.train("compiled", lora_config=LORA, max_steps=2)
    monkeypatch.delenv("ACCELERATE_DYNAMO_BACKEND")
    plain = runs.train("plain", lora_config=LORA, max_steps=2)
    assert_same_run(compiled, plain)
    assert compiled.tensors(2, "weight").keys() == plain.tensors(2, "weight").keys()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_explained_and_leaves_earlier_checkpoints_whole(runs, monkeypatch):
    def fill_the_disk(tensors, path):
        save_file(tensors, path)
        if "step-000002" in str(path):
            Path("/dev/full").write_bytes(b"more")

    with monkeypatch.context() as patched:
        patched.setattr("safetensors.torch.save_file", fill_the_disk)
        with pytest.raises(TrainingError, match=r"disk is full.*--resume"):
            runs.train(save_steps=1, num_checkpoints_to_keep=1)
    assert [path.name for path in (runs["run"].path / "checkpoints").iterdir()] == ["step-000001"]
    assert_same_run(runs.train(resume=True), runs.baseline(), tolerance=0)


def test_clocks_stop_and_save(runs):
    assert runs.train("late", max_time="0.001s").summary["status"] == "interrupted"
    run = runs.train(save_minutes=1e-9, max_steps=8)
    assert run.column("step", "save") == list(range(1, 9))
    assert run.checkpoints == [3, 6, 7, 8]  # epochs' ends stay; of the timed saves, only the newest


def test_the_committed_format_1_checkpoint_resumes_to_its_recorded_losses(tmp_path):
    fixture = Path(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "fixture"))
    recorded = json.loads((fixture / "recorded.json").read_text())
    files = {"model_name": fixture / "base", "train_path": fixture / "train.jsonl", "test_path": fixture / "test.jsonl"}
    for name, settings in recorded["settings"].items():
        run = Runs(fixture, files).train(name, resume=True, **settings)
        assert run.column("train_loss_batch") == pytest.approx(recorded["losses"][name], abs=1e-5)
        assert run.column("step_time")[:2] == recorded["step_times"][name]  # resumed, not run again


def test_a_resume_keeps_the_rate_that_was_the_default_when_its_run_began(runs):
    with injected("stop", [1]):
        runs.train(lr=5e-6)
    assert max(runs.train(lr=None, resume=True).column("learning_rate")) == pytest.approx(5e-6)
