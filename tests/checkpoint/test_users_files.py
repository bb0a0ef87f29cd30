"""One rule for every folder that trainloop writes to: a user's file survives, wherever it is and whatever its name."""

import json
import re
import shutil

import pytest

import trainloop
from tests.runs import LORA, ROOT, mostly_slow
from tests.tasks.rows import set_up
from trainloop.checkpoint.owned import RECORD, OwnedFolder

RELEASED = ROOT / "tests" / "released"
# Other commands and settings write these, or something like them.
NAMES = ["top-5%.csv", "parent.yaml", "profile.json", "ds_config.json", "privacy.json", "events.out.tfevents.1"]


def plant_lookalikes(folder):
    """Beside each file and folder, at any depth. Each holds its own path, so that it is known under any name."""
    paths = [folder / name for name in NAMES]
    for path in folder.rglob("*"):
        names = [f"my-{path.name}", f"{path.name}.bak", f"{path.stem}.csv", re.sub(r"\d", "7", path.name), *NAMES]
        paths += map(path.with_name, names)
    planted = {path: f"mine: {path}".encode() for path in paths if not path.exists()}
    for path, content in planted.items():
        path.write_bytes(content)
    return set(planted.values())


def finetune(**settings):
    return lambda runs, command: runs.train("out", overwrite=True, max_steps=1, test_path=None, **settings)


def sweep(runs, command):
    command("sweep", *runs.flags("out", max_steps=1, lora_config=LORA), "--vary", "lr=0.01", "--overwrite")


def merge(runs, command):
    command("merge", runs.baseline(lora_config=LORA).path, "--output-dir", runs["out"].path, "--overwrite")


def merge_with_a_subfolder(runs, command):
    run = set_up(runs, "classification").baseline(lora_config=LORA, max_steps=1)
    command("merge", run.path / "checkpoints" / "step-000001", "--output-dir", runs["out"].path, "--overwrite")


def export_model(runs, command):
    trainloop.export_model(trainloop.load_model(model_name=runs.common["model_name"]), runs["out"].path)


WRITERS = {
    "run and its export": finetune(),
    "sweep": sweep,
    "merge": merge,
    "merge with a subfolder": merge_with_a_subfolder,
    "export_model": export_model,
    "tensorboard": finetune(report_to="tensorboard"),
    "search for a rate": finetune(lr="auto"),
}


def assert_only_ours_are_replaced(folder, write_again):
    ours = {path for path in folder.rglob("*") if path.suffix == ".safetensors" or ".tfevents." in path.name}
    copies = [folder.with_name(f"link-{number}") for number in range(len(ours))]
    for path, copy in zip(ours, copies, strict=True):
        copy.hardlink_to(path)
    planted = plant_lookalikes(folder)
    write_again()
    assert planted <= {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert {copy.stat().st_nlink for copy in copies} == {1}  # the folder holds none of them any more


@pytest.mark.parametrize("writer", mostly_slow(WRITERS, "run and its export", "sweep", "merge"))
def test_writing_again_replaces_our_files_and_keeps_the_users(runs, command, writer):
    WRITERS[writer](runs, command)
    assert_only_ours_are_replaced(runs["out"].path, lambda: WRITERS[writer](runs, command))


@pytest.mark.parametrize("again", ["resume", "overwrite"])
def test_a_file_of_an_export_that_the_user_has_edited_is_kept(runs, again):
    run = runs.train(max_steps=1, test_path=None)
    edited = {name: (run.model / name).read_text() + "\n " for name in ("README.md", "generation_config.json")}
    for name, text in edited.items():
        (run.model / name).write_text(text)
    runs.train(max_steps=2, test_path=None, **{again: True})
    assert {name: (run.path / "earlier-model" / name).read_text() for name in edited} == edited
    assert (run.model / "README.md").read_text() != edited["README.md"]


RELEASED_FOLDERS = {
    "8bd1146/sweep/finished": sweep,
    "8bd1146/sweep/interrupted": sweep,
    "8bd1146/private/finished": finetune(),
    "f0214ef/lm/interrupted": finetune(),
}


@pytest.mark.slow
@pytest.mark.parametrize("released", RELEASED_FOLDERS)
def test_so_it_does_in_a_folder_that_a_release_wrote(runs, command, released):
    folder = shutil.copytree(RELEASED / released, runs["out"].path, symlinks=True)
    assert_only_ours_are_replaced(folder, lambda: RELEASED_FOLDERS[released](runs, command))
    assert not list(folder.glob("scores/[123]-*-25%.json"))


@pytest.mark.slow
def test_so_it_does_where_a_release_recorded_a_subfolder_as_a_whole(runs, command):
    merge_with_a_subfolder(runs, command)
    folder = runs["out"].path
    shutil.rmtree(folder / ".cache")
    assert any(path.is_dir() for path in folder.iterdir())
    (folder / RECORD).write_text(json.dumps({"merge": {path.name: None for path in folder.glob("[!.]*")}}))
    assert_only_ours_are_replaced(folder, lambda: merge_with_a_subfolder(runs, command))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "scores/1-lr=0.02-100%.json"])
def test_a_sweep_refuses_a_name_that_the_user_has_taken(runs, command, name):
    sweep(runs, command)
    mine = runs["out"].path / name
    mine.unlink(missing_ok=True)
    mine.write_text("mine")
    error = command("sweep", *runs.flags("out", max_steps=1), "--vary", "lr=0.02", "--overwrite", status=2)
    assert f"{name}, which trainloop did not write" in error and mine.read_text() == "mine"


@pytest.mark.slow
def test_export_model_keeps_a_file_whose_name_it_needs(runs, command):
    folder = runs["out"].path
    folder.mkdir()
    (folder / "config.json").write_text("mine")
    export_model(runs, command)
    assert (folder / "earlier-config.json").read_text() == "mine" and "llama" in (folder / "config.json").read_text()


def test_a_record_reaches_no_file_outside_its_folder(tmp_path):
    folder, outside = OwnedFolder(tmp_path / "out"), tmp_path / "precious"
    folder.path.mkdir()
    outside.write_text("mine")
    (folder.path / "link").symlink_to(tmp_path)
    folder.claim(dict.fromkeys(["../precious", str(outside), "link/precious", "link"]))
    folder.remove(folder.written())
    assert outside.exists() and (folder.path / "link").is_symlink()
