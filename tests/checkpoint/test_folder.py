import json
import math
import os
import shutil
import stat

import pytest

from tests.faults import injected
from tests.runs import LORA
from trainloop import TrainingError, UsageError, cli
from trainloop.checkpoint import checkpoints
from trainloop.checkpoint.checkpoints import steps_to_keep
from trainloop.checkpoint.format import Ranking, TrainState, read_manifest
from trainloop.checkpoint.owned import locked
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.lm import LanguageModelling


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_used_folder_is_untouched_without_overwrite_or_by_a_run_that_cannot_start(runs):
    before = contents(runs.train(max_steps=7).path)
    with pytest.raises(UsageError, match=r"--resume.*--overwrite"):
        runs.train(as_test=True)
    with pytest.raises(UsageError, match="nowhere"):
        runs.train(overwrite=True, train_path="nowhere.jsonl")
    with pytest.raises(UsageError, match="would replace --model-name"):
        runs.train(overwrite=True, model_name=runs["run"].model)
    assert contents(runs["run"].path) == before


def test_overwrite_replaces_only_what_trainloop_wrote(runs):
    run = runs.train(max_steps=7)
    notes = [run.path / "notes.txt", run.model / "notes.txt", run.path / "checkpoints" / "notes.txt"]
    for path in notes:
        path.write_text("mine")
    runs.train(overwrite=True, as_test=True, lora=True, num_checkpoints_to_keep=1)
    assert run.checkpoints == run.column("step") == [1]
    assert not (run.model / "model.safetensors").exists()
    assert [path.read_text() for path in notes] == ["mine"] * 3


def test_files_of_the_same_name_that_trainloop_did_not_write_are_safe(runs):
    runs["run"].model.mkdir(parents=True)
    (runs["run"].path / "config.yaml").write_text("mine")
    with pytest.raises(UsageError, match=r"config\.yaml, model, which trainloop did not write"):
        runs.train(overwrite=True)
    assert (runs["run"].path / "config.yaml").read_text() == "mine"


def test_every_file_is_synced_before_it_gets_its_name(runs, monkeypatch):
    synced = []
    monkeypatch.setattr("os.fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, published())))

    def published():
        return {path.stat().st_ino for name in ("checkpoints/step-*/*", "model/*") for path in output.glob(name)}

    output = runs["run"].path
    runs.train(as_test=True)
    assert len(published()) > 5
    assert published() <= {inode for inode, already_published in synced if inode not in already_published}


def test_a_second_run_is_kept_out(runs):
    with locked(runs["run"].path), pytest.raises(UsageError, match="Another run"):
        runs.train(resume=True)


def test_the_best_and_the_newest_are_kept_across_a_resume(runs, monkeypatch):
    perplexities = iter([9] * 8 + [2, 5, 4])
    monkeypatch.setattr(LanguageModelling, "metrics", lambda *_: {"perplexity": next(perplexities)})
    settings = {"num_checkpoints_to_keep": 1, "save_steps": 1, "eval_steps": 1, "resume": True}
    assert runs.train(max_steps=10, **settings).checkpoints == [9, 10]
    assert runs.train(max_steps=11, **settings).checkpoints == [9, 11]


def test_retention():
    values = {1: math.nan, 2: 3.0, 3: 1.0, 4: math.inf, 5: 2.0, 6: 9.0}
    state = TrainState(evaluations=[{"step": step, "score": value} for step, value in values.items()])
    assert steps_to_keep(values, [], state.scores(Ranking("score", higher_is_better=False)), 2) == {3, 5, 6}
    assert steps_to_keep(values, [], state.scores(Ranking("score", higher_is_better=True)), 2) == {2, 6}
    assert steps_to_keep([9, 10, 100], [], {}, 2) == {10, 100}
    assert steps_to_keep([1, 2, 3, 4, 5], [1, 3, 4, 5], {}, None) == {2, 4, 5}


@pytest.fixture
def outside(tmp_path):
    """A folder elsewhere that looks like an export, a checkpoint and logs at once. Nothing in it may change."""
    folder = tmp_path / "outside"
    (folder / "step-000001").mkdir(parents=True)
    (folder / "trainloop.json").write_text('{"settings": {}, "files": ["precious"]}')
    for name in ("precious", "events.out.tfevents.1", "step-000001/manifest.json"):
        (folder / name).write_text("mine")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def link(path, outside):
    is_folder = path.name.removeprefix(".unfinished-") in ("model", "checkpoints", "tensorboard") or "step" in path.name
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.symlink_to(outside if is_folder else outside / "precious")


def test_a_link_under_one_of_our_names_is_refused(runs, outside, command):
    for name in ("model", "report.html", "checkpoints", "metrics.jsonl", "summary.json", ".trainloop", "tensorboard"):
        folder = shutil.copytree(runs.baseline().path, runs[f"with-{name}"].path)
        link(folder / name, outside)
        with pytest.raises(UsageError, match=f"{name} is a symbolic link"):
            runs.train(folder.name, overwrite=True, report_to="tensorboard")
    assert "symbolic link" in command("report", runs["with-report.html"].path, status=2)


def test_other_links_and_those_made_during_a_run_are_not_followed(runs, outside):
    run = runs["run"]
    shutil.copytree(runs.baseline().path, run.path)
    for name in (".unfinished-model", "tensorboard", "model/model", "checkpoints/step-000001"):
        link(run.path / name, outside)

    def plant_links(event):
        if event["event"] == "step":
            for name in ("report.html", "summary.json", ".unfinished-summary.json", ".unfinished-model"):
                (run.path / name).unlink(missing_ok=True)
                link(run.path / name, outside)

    runs.train(overwrite=True, callbacks=[plant_links], save_steps=1, num_checkpoints_to_keep=1)
    assert run.summary["status"] == "completed" and (run.model / "model").readlink() == outside


def test_users_files_under_our_names_or_in_our_folders_stay(runs):
    run = runs.train(lora_config=LORA)
    mine = ["ds_config.json", "profile.json", "model/config.json", "checkpoints/step-000003/notes.txt"]
    for name in mine:
        (run.path / name).write_text(json.dumps({"mine": name}))
    with pytest.raises(UsageError, match=r"profile\.json, which trainloop did not write"):
        runs.train(overwrite=True, profile=True)
    runs.train(overwrite=True)  # a whole model, which has a config.json of its own
    assert {content for content in contents(run.path).values() if b"mine" in content[:8]} == {
        json.dumps({"mine": name}).encode() for name in mine
    }
    assert (run.path / "earlier-model" / "config.json").exists() and "llama" in (run.model / "config.json").read_text()


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_summary_that_is_cut_short_costs_no_export(runs, has_checkpoints):
    run = runs["run"]
    shutil.copytree(runs.baseline().path, run.path)
    (run.path / "summary.json").write_text('{"status": "comp')
    if not has_checkpoints:
        shutil.rmtree(run.path / "checkpoints")
    with injected("error", [1]):
        runs.train(resume=True)
    assert run.summary["status"] == "completed" and run.summary["eval_loss"] == runs.baseline().summary["eval_loss"]
    assert (run.model / "model.safetensors").read_bytes() == (runs.baseline().model / "model.safetensors").read_bytes()


def test_a_damaged_export_is_refused_and_a_resume_makes_it_afresh(runs, command):
    run = runs["run"]
    weights = shutil.copytree(runs.baseline().path, run.path) / "model" / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "does not match its checksum" in command("generate", run.path, "--prompt", "a", status=2)
    assert "does not match its checksum" in command("check", *runs.flags(model_name=run.model), status=2)
    runs.train(resume=True)
    assert weights.read_bytes() == whole and (run.path / "earlier-model" / "model.safetensors").exists()


def test_metrics_that_are_cut_short_are_noticed(runs, capsys):
    metrics = shutil.copytree(runs.baseline().path, runs["run"].path) / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes().partition(b"\n")[0] + b'\n{"event": "st')
    for max_steps in (None, 4):
        runs.train(resume=True, max_steps=max_steps)
        assert "lacks 2 of 3 updates, from update 2 on" in capsys.readouterr().err
    assert cli.main(["report", str(runs["run"].path)]) == 0 and "lacks 2 of 4 updates" in capsys.readouterr().err


def test_weights_that_are_not_finite_are_neither_saved_nor_exported(runs, monkeypatch):
    step, rates = Engine.step, []

    def overflowing_step(self, lr):
        rates.append(lr)
        step(self, math.inf if len(rates) == 3 else lr)

    monkeypatch.setattr(Engine, "step", overflowing_step)
    with pytest.raises(TrainingError, match=r"no longer finite.*--lr"):
        runs.train(save_steps=1, num_checkpoints_to_keep=1, test_path=None)
    run = runs["run"]
    assert (run.summary["status"], run.checkpoints, run.model.exists()) == ("failed", [2], False)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_follows_the_umask(runs, command, umask, mode):
    before = os.umask(umask)
    try:
        run = runs.train(lora_config=LORA, as_test=True)
        command("merge", run.path, "--output-dir", run.path / "merged")
    finally:
        os.umask(before)
    files = list(contents(run.path))
    assert len([path for path in files if path.suffix == ".safetensors"]) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}


def test_neither_a_checkpoint_nor_the_work_of_a_save_grows_with_the_run(runs, monkeypatch):
    perplexities = iter([9, 8, 3, *range(4, 99)])
    monkeypatch.setattr(LanguageModelling, "metrics", lambda *_: {"perplexity": next(perplexities)})
    reads = []
    monkeypatch.setattr(checkpoints, "read_manifest", lambda path: reads.append(path) or read_manifest(path))
    settings = {"save_steps": 1, "eval_steps": 1, "max_steps": 50, "patience": 9, "export_best": True, "resume": True}
    with injected("stop", [7]):
        runs.train(**settings)
    run = runs.train(**settings)
    assert (run.summary["steps"], run.summary["exported_step"]) == (12, 3)
    assert (run.summary["perplexity"], run.summary["eval_step"]) == (3, 3)
    kept = read_manifest(run.path / "checkpoints" / "step-000012")["state"]["evaluations"]
    assert [evaluation["step"] for evaluation in kept] == [3, 12] and len(reads) < 12
