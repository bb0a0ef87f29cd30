import math
import os

import pytest

from trainloop import UsageError
from trainloop.checkpoint.folder import OutputFolder
from trainloop.checkpoint.retention import steps_to_keep
from trainloop.checkpoint.state import TrainState
from trainloop.tasks.lm.task import LanguageModelling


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
    with OutputFolder(runs["run"].path).locked(), pytest.raises(UsageError, match="Another run"):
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
    assert steps_to_keep(values, [], state.scores("score", higher_is_better=False), 2) == {3, 5, 6}
    assert steps_to_keep(values, [], state.scores("score", higher_is_better=True), 2) == {2, 6}
    assert steps_to_keep([9, 10, 100], [], {}, 2) == {10, 100}
    assert steps_to_keep([1, 2, 3, 4, 5], [1, 3, 4, 5], {}, None) == {2, 4, 5}
