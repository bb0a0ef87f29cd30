"""What each release stored still opens, and what was written against it still runs. freeze.py wrote the folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainloop
from tests.released import interface
from tests.runs import ROOT, Output, mostly_slow, write_rows
from trainloop import cli

RELEASE = Path(__file__).parent / "253f81a"
RUNS = json.loads((RELEASE / "runs.json").read_text())
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
# The release's docs say that these hooks take internal types and may change.
UNPROMISED = {"Task.accumulate_gradients", "CausalTask.accumulate_gradients"}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy as the working directory, with its stored paths pointing into it."""
    folder = Path(shutil.copytree(RELEASE, tmp_path / "release"))
    for name in ("config.yaml", "adapter_config.json", "hypernetwork.json"):
        for path in folder.rglob(name):
            path.write_text(path.read_text().replace("/RELEASE", str(folder)))
    monkeypatch.chdir(folder)
    return folder


def results_in(event):
    """Its numbers, but for the timings."""
    return {name: value for name, value in event.items() if type(value) in (int, float) and "_time" not in name}


def assert_goes_on_as_released(name):
    resumed, released = Output(f"{name}/interrupted"), Output(f"{name}/finished")
    assert resumed.summary["status"] == "completed"
    assert resumed.events("step")[:2] == released.events("step")[:2]  # timings too, so they were not run again
    assert resumed.summary.keys() >= released.summary.keys()
    assert resumed.summary.get("privacy") == pytest.approx(released.summary.get("privacy"))
    if name == "private":  # its noise is never the same twice
        return
    for kind in ("step", "eval", "epoch"):
        for found, expected in zip(resumed.events(kind), released.events(kind), strict=True):
            expected = results_in(expected)
            assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
    assert resumed.weights.keys() == released.weights.keys()
    # Adam turns the rounding noise of a gradient that is zero, such as that of a key's bias, into whole steps.
    differences = torch.cat(
        [(resumed.weights[key] - weight).abs().flatten() for key, weight in released.weights.items()]
    )
    assert differences.quantile(0.95) < 1e-4


@pytest.mark.parametrize("name", mostly_slow(RUNS, "lm-lora-dropout", "link-prediction", "context-to-lora"))
def test_an_interrupted_run_resumes_from_its_stored_config(release, command, name):
    command("finetune", "--config", f"{name}/interrupted/config.yaml", "--resume")
    assert_goes_on_as_released(name)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_resumes_from_the_settings_that_started_it(release, name):
    trainloop.train(output_dir=f"{name}/interrupted", resume=True, **RUNS[name]["settings"])
    assert_goes_on_as_released(name)


def test_a_named_preset_keeps_the_dropout_that_its_run_began_with_and_a_file_may_not_change_it(release):
    name = "lm-lora-dropout"
    settings = RUNS[name]["settings"] | {"output_dir": f"{name}/interrupted", "resume": True}
    preset = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    Path("lora_configs").mkdir()
    for edited in (preset | {"lora_dropout": 0.0}, preset | {"r": 4}):
        Path("lora_configs/lora.json").write_text(json.dumps(edited))
        with pytest.raises(trainloop.UsageError, match="--lora-config was"):
            trainloop.train(**settings)
    trainloop.train(lora_config="lora", **settings)
    assert_goes_on_as_released(name)


def test_a_run_whose_tokens_have_been_corrected_since_says_so_and_goes_on_if_allowed(release):
    settings = RUNS["lm"]["settings"] | {"output_dir": "lm/interrupted", "resume": True}
    path = Path(settings["train_path"])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    write_rows(path, [rows[0] | {"loss": False}, *rows[1:]])  # the release trained on such a row
    with pytest.raises(trainloop.UsageError, match=r"(?s)corrects how an earlier version tokenised.*--allow-changes"):
        trainloop.train(**settings)
    assert trainloop.train(**settings, allow_changes=True)["status"] == "completed"


def test_todays_example_task_resumes_the_released_ones_run(release):
    task = {"task": f"{ROOT}/examples/weighted_task.py:Weighted"}
    trainloop.train(output_dir="weighted/interrupted", resume=True, **RUNS["weighted"]["settings"] | task)
    assert_goes_on_as_released("weighted")


@pytest.mark.parametrize("name", RUNS)
def test_an_export_evaluates_as_it_did_and_its_run_gives_a_report(release, command, name):
    found, expected = json.loads(command(*RUNS[name]["evaluate"])), results_in(RUNS[name]["evaluation"])
    assert found.get("generations") == RUNS[name]["evaluation"].get("generations")
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
    command("report", f"{name}/finished")
    assert "<h3>Learning rate</h3>" in Path(name, "finished", "report.html").read_text()


def test_a_hypernetwork_writes_the_adapter_that_it_did(release, command):
    command("adapt", "context-to-lora/finished", "--document", "document.txt", "--output-dir", "again")
    torch.testing.assert_close(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("again", "adapted")))


@pytest.mark.parametrize("name", INTERFACE["flags"])
def test_every_released_flag_is_still_there_with_its_default(name):
    today = json.loads(json.dumps(interface.describe_flags()[name]))
    for flag, released in INTERFACE["flags"][name].items():
        assert flag in today
        assert (today[flag]["default"], today[flag]["nargs"]) == (released["default"], released["nargs"]), flag
        assert set(released["choices"] or []) <= set(today[flag]["choices"] or released["choices"] or []), flag


def test_every_released_name_still_takes_its_arguments():
    today = interface.describe_names()
    for name, released in INTERFACE["names"].items():
        if name in UNPROMISED:
            continue
        assert name in today
        if released is None:
            continue
        named = [parameter.rstrip("=") for parameter in released if not parameter.startswith("*")]
        assert [parameter.rstrip("=") for parameter in today[name][: len(named)]] == named, name
        assert {parameter for parameter in released if not parameter.isidentifier()} <= set(today[name]), name
        assert not any(parameter.isidentifier() for parameter in today[name][len(named) :]), name  # all optional


def test_a_released_adapter_on_another_base_gets_a_warning(release, capsys):
    run = Output("lm-lora-dropout/interrupted")
    shutil.copytree(Output("lm-lora-dropout/finished").model, run.model)  # beside its checkpoints
    weights = load_file(Path(shutil.copytree("llama", "other"), "model.safetensors"))
    save_file({name: -weight for name, weight in weights.items()}, "other/model.safetensors")
    for base in ("llama", "other"):
        assert cli.main(["merge", str(run.path), "--model-name", base, "--output-dir", f"on-{base}"]) == 0
        assert ("other weights" in capsys.readouterr().err) == (base == "other")
