"""Code runs only when the user asks for it. A config may ask, and is then named. An export never may."""

import json
import shutil

import pytest

from tests.runs import ROOT
from tests.tasks.rows import set_up
from trainloop import cli


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def model_with_code(runs, tmp_path):
    folder = shutil.copytree(runs.common["model_name"], tmp_path / "with-code")
    edit_json(folder / "config.json", lambda config: config.update(model_type="own", auto_map={"AutoConfig": "own.C"}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    yield folder
    assert not (tmp_path / "ran").exists()


def test_a_hypernetworks_stored_settings_go_through_the_allow_list(runs, model_with_code, tmp_path, command):
    export = shutil.copytree(set_up(runs, "context-to-lora").baseline(as_test=True).model, tmp_path / "downloaded")
    flags = ["evaluate", export, "--test-path", runs.common["test_path"]]
    honest = command(*flags)
    planted = {"trust_remote_code": True, "task": f"{model_with_code}/own.py:C", "cache_dir": str(tmp_path / "ran")}
    edit_json(export / "hypernetwork.json", lambda description: description["settings"].update(planted))
    assert command(*flags) == honest
    edit_json(export / "hypernetwork.json", lambda found: found["settings"].update(encoder_model=str(model_with_code)))
    assert "--trust-remote-code" in command(*flags, status=2)


def test_an_exports_record_chooses_no_code(runs, model_with_code, tmp_path, command):
    export = shutil.copytree(runs.baseline().model, tmp_path / "downloaded")
    flags = ["evaluate", export, "--test-path", runs.common["test_path"]]
    edit_json(export / "trainloop.json", lambda record: record["settings"].update(task=f"{model_with_code}/own.py:C"))
    assert "Name it with --task" in command(*flags, status=2)

    def plant(record):
        record["settings"] |= {"task": "dpo", "trust_remote_code": True}
        record["reference_model"] = str(model_with_code)

    edit_json(export / "trainloop.json", plant)
    assert "--trust-remote-code" in command(*flags, status=2)


def test_a_models_config_fetches_no_kernel(runs, tmp_path, command):
    folder = shutil.copytree(runs.common["model_name"], tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(attn_implementation="someone/kernel"))
    assert "asks to run the kernel someone/kernel" in command("check", *runs.flags(model_name=folder), status=2)


@pytest.mark.parametrize("task", ["examples/weighted_task.py:Weighted", "examples.weighted_task:Weighted"])
def test_a_config_that_runs_code_is_named_with_that_code(runs, tmp_path, capsys, monkeypatch, task):
    monkeypatch.chdir(ROOT)
    config = tmp_path / "theirs.json"
    config.write_text(json.dumps(runs.settings(task=task, trust_remote_code=True)))
    assert cli.main(["prepare", "--config", str(config)]) == 0
    first, second = capsys.readouterr().err.splitlines()[:2]
    assert first == f"trainloop: the config {config} asks to run the code {task}."
    assert f"{config} sets trust_remote_code" in second
    assert cli.main(["prepare", "--config", str(config), "--task", "lm", "--trust-remote-code", "false"]) == 0
    assert "theirs" not in capsys.readouterr().err
