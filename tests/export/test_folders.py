"""No command loses or replaces a file that it did not write."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from tests.export.test_runtimes import base, needs, taught  # noqa: F401 (a fixture)
from tests.parallel.test_launch import finish, start
from tests.runs import LORA, first_are_quick
from trainloop.checkpoint.owned import locked
from trainloop.exports.merging import Standalone
from trainloop.parallel.world import wait_until


@pytest.fixture
def adapter(runs):
    return runs.baseline(lora_config=LORA).path


def while_merging(monkeypatch, action):
    save = Standalone.save
    monkeypatch.setattr(Standalone, "save", lambda self, folder: (action(), save(self, folder)))


def test_the_working_directory_is_filled_in_place(adapter, command, tmp_path, monkeypatch):
    (tmp_path / "out" / "lost+found").mkdir(parents=True)  # as on a mounted volume
    monkeypatch.chdir(tmp_path / "out")
    command("merge", adapter, "--output-dir", ".")
    assert Path("model.safetensors").is_file() and Path("lost+found").is_dir() and not Path(".lock").exists()


def test_a_file_that_is_saved_meanwhile_stays(adapter, command, tmp_path, monkeypatch):
    out = tmp_path / "out"
    while_merging(monkeypatch, lambda: (out / "notes.txt").write_text("mine"))
    command("merge", adapter, "--output-dir", out)
    assert "Add --overwrite" in command("merge", adapter, "--output-dir", out, status=2)
    command("merge", adapter, "--output-dir", out, "--overwrite", "--dtype", "bfloat16")
    assert (out / "notes.txt").read_text() == "mine" and "bfloat16" in (out / "config.json").read_text()


def test_so_does_one_that_was_edited(adapter, command, tmp_path):
    command("merge", adapter, "--output-dir", tmp_path / "out")
    (tmp_path / "out" / "README.md").write_text("mine")
    assert "README.md" in command("merge", adapter, "--output-dir", tmp_path / "out", "--overwrite", status=2)
    assert (tmp_path / "out" / "README.md").read_text() == "mine"


def test_so_does_one_with_the_name_of_ours(adapter, command, tmp_path, monkeypatch):
    out = tmp_path / "out"
    while_merging(monkeypatch, lambda: (out / "README.md").write_text("mine"))
    assert f"The whole result is in {out / 'result'}" in command("merge", adapter, "--output-dir", out, status=1)
    assert "did not write" in command("merge", adapter, "--output-dir", out, "--overwrite", status=2)
    assert (out / "README.md").read_text() == "mine" and (out / "result" / "model.safetensors").is_file()


@pytest.mark.parametrize("words", [["merge"], ["export", "--to", "gguf"]])
def test_two_commands_cannot_share_a_folder(adapter, command, tmp_path, words):
    with locked(tmp_path / "out"):
        assert "Another run is writing" in command(*words, adapter, "--output-dir", tmp_path / "out", status=2)
        assert (tmp_path / "out" / ".lock").exists()


@pytest.mark.slow
def test_a_page_replaces_only_a_page(runs, adapter, command, tmp_path):
    rows = runs.file("rows.jsonl", [{"prompt": "a", "completion": " cat"}])
    for words in (["compare", adapter, "--test-path", rows], ["report", adapter]):
        assert "is no page that trainloop wrote" in command(*words, "--output", rows, status=2)
        for _ in range(2):
            command(*words, "--output", tmp_path / "page.html")
    assert json.loads((tmp_path / "rows.jsonl").read_text())["prompt"] == "a"


@pytest.mark.parametrize("words", first_are_quick(2, [["merge"], ["export", "--to", "gguf", "--no-verify"]]))
@pytest.mark.parametrize("source", [".", "checkpoints/step-000001"])
def test_other_base_weights_are_refused(runs, base, command, tmp_path, words, source):  # noqa: F811
    run = taught(runs, base, "qwen 3", max_steps=1)
    other = runs.baseline(model_name=base("qwen 3"), max_steps=1).model
    flags = [*words, run.path / source, "--model-name", other, "--output-dir", tmp_path / "out"]
    assert "add --allow-other-base" in command(*flags, status=2) and not (tmp_path / "out").exists()
    command(*flags, "--allow-other-base")


@pytest.mark.slow
@needs("ollama")
def test_sigterm_leaves_no_server_and_no_copy(runs, base, tmp_path):  # noqa: F811
    (tmp_path / "parent").mkdir()
    flags = ["--to", "ollama", "--output-dir", tmp_path / "parent" / "out"]
    process = start("trainloop", "export", taught(runs, base, "qwen 3").path, *flags)
    assert wait_until(lambda: any((tmp_path / "parent").rglob("sha256-*")), seconds=120)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 75 and children
    assert psutil.wait_procs(children, timeout=5)[1] == [] and not list((tmp_path / "parent").iterdir())
