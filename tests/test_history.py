"""A model knows its earlier stages, and what they have trained on."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.runs import LORA, assert_same_run, mostly_slow
from tests.tasks.rows import set_up
from trainloop.config.files import TRAINING_INPUTS
from trainloop.errors import UsageError

ROWS = [{"prompt": f"cat {number}", "completion": f" {tiny.WORDS[number % 9]}"} for number in range(40)]
SPLIT = {"test_path": None, "test_size": 0.25}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def first(runs):
    """It has trained on the first 24 rows."""
    rows = runs.file("january.jsonl", ROWS[:24])
    return runs.train("first", train_path=rows, test_path=None, lora_config=LORA, max_steps=2, lr=0.02)


def starting_from(first, way, command):
    if way == "merge":
        command("merge", first.path, "--output-dir", "merged")
        shutil.rmtree(first.path)
    checkpoint = str(first.path / "checkpoints" / "step-000002")
    return {
        "adapter": {"init_adapter": str(first.path)},
        "checkpoint": {"init_adapter": checkpoint},
        "branch": {"start_from": checkpoint},
        "merge": {"model_name": "merged"},
    }[way]


def held_out(run):
    return list(map(json.loads, (run.path / "held_out.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("way", mostly_slow(["adapter", "checkpoint", "branch", "merge"], "branch", "merge"))
def test_only_rows_that_no_stage_has_trained_on_are_held_out_or_scored(runs, first, command, way):
    settings = starting_from(first, way, command) | SPLIT | {"train_path": runs.file("all.jsonl", ROWS), "max_steps": 3}
    with pytest.raises(UsageError, match="all has 16 of those, and 20 are needed"):
        runs.train(**settings | {"test_size": 0.5})
    second = runs.train(**settings)
    assert len(held_out(second)) == 10 and all(row in ROWS[24:] for row in held_out(second))

    start = {"model_name": str(second.model)} if way == "merge" else {"init_adapter": str(second.path)}
    pairs = [{"prompt": row["prompt"], "chosen": " yes", "rejected": " no"} for row in ROWS]
    files = {"train_path": runs.file("one.jsonl", pairs[:1]), "test_path": runs.file("pairs.jsonl", pairs)}
    third = runs.train("third", task="dpo", **start, **files)
    assert third.summary["training_rows_left_out"] == 30
    stages = json.loads((third.model / "trainloop.json").read_text())["stages"]
    names = [(stage["task"], stage["training_data"][0]["name"]) for stage in stages]
    assert names == [("lm", "january"), ("lm", "all"), ("dpo", "one")]
    assert stages[1]["started_from"] in ("first", "first/step-000002", "merged") and stages[2]["started_from"] == "run"
    card = (third.model / "README.md").read_text()
    assert "january" in card and str(runs.folder) not in card + json.dumps(stages)


def test_a_second_stage_resumes_with_its_split_or_not_at_all(runs, first):
    settings = SPLIT | {"train_path": runs.file("all.jsonl", ROWS), "init_adapter": str(first.path), "save_steps": 2}
    whole = runs.train("whole", max_steps=4, **settings)
    for name in ("resumed", "forgetful"):
        shutil.copytree(whole.path, name, ignore=shutil.ignore_patterns("model", "step-000004", "summary.json"))
    (first.path / TRAINING_INPUTS).unlink()
    assert_same_run(runs.train("resumed", max_steps=4, resume=True, **settings), whole, tolerance=0)
    Path("forgetful", TRAINING_INPUTS).unlink()
    with pytest.raises(UsageError, match="held out rows changed"):
        runs.train("forgetful", max_steps=4, resume=True, **settings)


def test_a_set_that_is_only_repeated_gives_up_no_rows(runs, first):
    paths = [runs.file("old.jsonl", ROWS[:24]), runs.file("new.jsonl", ROWS[24:])]
    run = runs.train(train_path=paths, init_adapter=str(first.path), max_steps=1, **SPLIT)
    assert len(held_out(run)) == 4 and all(row in ROWS[24:] for row in held_out(run))


def test_no_upload_of_a_merged_model_takes_its_hashes_or_a_local_path(runs, first, command):
    command("merge", first.path, "--output-dir", "merged")
    files = [path.relative_to("merged").as_posix() for path in Path("merged").rglob("*") if path.is_file()]
    uploaded = list(filter_repo_objects(files, ignore_patterns=DEFAULT_IGNORE_PATTERNS))
    assert any(TRAINING_INPUTS in name for name in files) and not any(TRAINING_INPUTS in name for name in uploaded)
    assert not any(str(runs.folder.parent).encode() in Path("merged", name).read_bytes() for name in uploaded)


def test_the_table_and_the_page_name_a_stage_whose_rows_are_unknown(runs, command):
    stream = runs.train("stream", streaming=True, max_steps=1, lora_config=LORA)
    run = runs.train(init_adapter=str(stream.path), max_steps=1)
    sentence = f"The training rows of stage 1 of {run.path} are unknown"
    assert sentence in command("compare", run.path, "--max-new-tokens", 1)
    assert sentence in Path("compare.html").read_text().replace("<wbr>", "")


def test_a_run_of_an_earlier_version_gets_its_history_from_its_config(runs, first, command):
    run = runs.train(init_adapter=str(first.path), max_steps=1)
    record = json.loads((run.model / "trainloop.json").read_text())
    del record["stages"]
    (run.model / "trainloop.json").write_text(json.dumps(record))
    (run.path / TRAINING_INPUTS).write_bytes(bytes(8))
    found = command("evaluate", run.path, "--test-path", runs.file("all.jsonl", ROWS))
    assert json.loads(found)["training_rows_left_out"] == 24


def test_a_start_that_has_been_replaced_is_no_baseline(runs, first, command):
    run = runs.train(init_adapter=str(first.path), max_steps=1)
    runs.train("first", lora_config=LORA, max_steps=1, overwrite=True)
    assert "has changed since" in command("compare", run.path, status=2)
    shutil.rmtree(first.path)
    assert "which is gone" in command("compare", run.path, status=2)


def test_an_adapter_is_refused_on_other_weights(runs, first, command):
    command("merge", first.path, "--output-dir", "merged")
    settings = {"init_adapter": str(first.path), "model_name": "merged", "max_steps": 1, "resume": True}
    with pytest.raises(UsageError, match="other weights"):
        runs.train(**settings)
    runs.train(allow_other_base=True, **settings)
    assert runs.train(**settings | {"max_steps": 2}).summary["steps"] == 2


@pytest.mark.slow
def test_an_encoder_without_a_pooler_is_the_same_base_under_any_seed(runs):
    base = Path(tiny.save(runs.folder / "bert", "bert"))
    weights = load_file(base / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "pooler" not in name}, base / "model.safetensors")
    set_up(runs, "embedding", model_name=str(base), max_steps=1)
    first = runs.train("first", lora_config=LORA)
    assert runs.train(init_adapter=str(first.path), seed=7).summary["status"] == "completed"


@pytest.mark.slow
def test_four_bits_come_from_the_adapter_and_the_baseline_has_them_too(runs, command):
    def is_in_4bit(run):
        return yaml.safe_load((run.path / "config.yaml").read_text())["load_in_4bit"]

    first = runs.train("first", load_in_4bit=True, lr=1e-12, max_steps=1)
    found = json.loads(command("compare", first.path, "--json", "--max-new-tokens", 1))
    assert found["base"]["eval_loss"] == pytest.approx(found[str(first.path)]["eval_loss"], abs=1e-6)
    assert is_in_4bit(runs.train("second", init_adapter=str(first.path), max_steps=1))
    assert not is_in_4bit(runs.train(init_adapter=str(first.path), max_steps=1, load_in_4bit=False))
    assert not is_in_4bit(runs.train(init_adapter=str(first.path), max_steps=2, resume=True))
