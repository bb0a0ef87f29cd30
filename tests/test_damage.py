"""A damaged file, a full disk or a closed pipe gets a sentence and the right exit status, never a traceback."""

import shutil
import subprocess
from pathlib import Path

import pytest
import transformers

from tests.runs import LORA, PYTHON, environment, mostly_slow
from tests.tasks.rows import set_up
from trainloop import cli

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGES = {
    "cut short": lambda content: content[: len(content) // 2],
    "LFS pointer": lambda content: POINTER,
    "empty": lambda content: b"",
    "missing": lambda content: None,
    "a list": lambda content: b"[]",
    "no entries": lambda content: b"{}",
    "numbers for texts": lambda content: content.replace(b'": "', b'": 7, "x": "'),
    "texts for numbers": lambda content: content.replace(b'": 3', b'": "a", "x": 3').replace(b'": 4', b'": "", "y": 4'),
}


def uses_of(kind, runs, folder):
    """What to damage, and the commands that read it."""
    test = ["--test-path", runs.common["test_path"]]
    generate = ["generate", folder, "--prompt", "a", "--max-new-tokens", 1]
    new_folder = ["--output-dir", folder.with_name("new")]
    if kind == "base":
        return runs.common["model_name"], [["finetune", *runs.flags("new", model_name=folder, as_test=True)], generate]
    if kind == "run":
        return runs.baseline().path, [["report", folder], ["finetune", *runs.flags(folder.name, resume=True)]]
    if kind == "hypernetwork":
        export = set_up(runs, "context-to-lora").baseline(as_test=True).model
        test = ["--test-path", runs.common["test_path"]]
        folder.with_name("document.txt").write_text("a cat")
        adapt = ["adapt", folder, "--document", folder.with_name("document.txt"), *new_folder]
        return export, [["evaluate", folder, *test], adapt]
    start = ["finetune", *runs.flags("new", init_adapter=folder, as_test=True)]
    commands = [generate, ["evaluate", folder, *test], ["merge", folder, *new_folder], start]
    export = runs.baseline(lora_config=LORA).model
    if kind == "stranger's adapter":
        export = shutil.copytree(export, folder.with_name("plain"), ignore=lambda *_: ["trainloop.json"])
    return export, commands


@pytest.mark.parametrize("damage", mostly_slow(DAMAGES, "cut short"))
@pytest.mark.parametrize(
    "kind", mostly_slow(["base", "adapter", "stranger's adapter", "hypernetwork", "run"], "base", "adapter")
)
def test_each_file_of_a_model_or_a_run(runs, tmp_path, capsys, kind, damage):
    folder = tmp_path / "damaged"
    source, commands = uses_of(kind, runs, folder)
    for name in [path.name for path in Path(source).iterdir() if path.is_file() and path.name != "README.md"]:
        whole = Path(source, name).read_bytes()
        content = DAMAGES[damage](whole)
        if content == whole or (name.endswith("safetensors") and " for " in damage):
            continue
        for words in commands:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(tmp_path / "new", ignore_errors=True)
            shutil.copytree(source, folder)
            (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
            capsys.readouterr()
            status = cli.main(list(map(str, words)))
            error = capsys.readouterr().err
            assert status in (0, 2) and "Traceback" not in error, f"{words[0]}, {name}: {error}"
            if name.endswith(".safetensors"):
                assert status == 2 and str(folder) in error
                assert damage != "LFS pointer" or "git lfs pull" in error


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.txt"])
def test_data_that_is_only_a_pointer(runs, tmp_path, command, name):
    (tmp_path / name).write_bytes(POINTER)
    assert "git lfs pull" in command("check", *runs.flags(train_path=tmp_path / name), status=2)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_while_the_tokenizer_is_saved(runs, command, monkeypatch, tmp_path):
    adapter = runs.baseline(lora_config=LORA)
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerFast,
        "save_pretrained",
        lambda self, _: self.backend_tokenizer.save("/dev/full"),
    )
    error = command("finetune", *runs.flags(as_test=True), status=1)
    assert "the disk is full" in error and "--resume" in error and "Traceback" not in error
    error = command("merge", adapter.path, "--output-dir", tmp_path / "merged", status=1)
    assert "the disk is full" in error and "--resume" not in error and not (tmp_path / "merged").exists()


def with_closed_pipe(*words, stderr=subprocess.PIPE):
    words = [PYTHON, "-m", "trainloop", *map(str, words)]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        process.stdout.close()
        return process.wait(), process.stderr.read() if process.stderr else ""


def test_a_closed_pipe_ends_a_command_quietly():
    for words in (["--help"], ["finetune", "--help"]):
        status, error = with_closed_pipe(*words)
        assert status in (0, 141) and not error


@pytest.mark.slow
def test_a_closed_pipe_ends_check_but_not_a_training(runs):
    status, error = with_closed_pipe("check", *runs.flags())
    assert status == 141 and "Error" not in error
    assert with_closed_pipe("finetune", *runs.flags(), stderr=subprocess.STDOUT)[0] == 0
    assert runs["run"].summary["status"] == "completed"
