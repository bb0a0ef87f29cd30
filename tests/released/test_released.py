"""What each release stored still opens, and what was written against it still runs. freeze.py wrote the folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainloop
from tests.released import interface
from tests.runs import ROOT, Output, write_rows
from trainloop import cli
from trainloop.checkpoint.tensors import trained_parameters
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import Surroundings, resolve
from trainloop.training.loop import Trainer

HERE = Path(__file__).parent
FORMAT_1, FORMAT_2, WITH_SWEEPS = RELEASES = ["253f81a", "f0214ef", "8bd1146"]
RUNS = {release: json.loads((HERE / release / "runs.json").read_text()) for release in RELEASES}
INTERFACES = {release: json.loads((HERE / release / "interface.json").read_text()) for release in RELEASES}
# CHANGELOG.md has each of these changes, which only the EARLY releases precede.
EARLY = (FORMAT_1, FORMAT_2)
NEW_DEFAULTS = {"--compile": "auto", "--max-prompt-length": None, "--similarity": "auto"}
NEW_IN_ALL = {"--long-rows": "auto"}
NEW_MEANINGS = {("compare", "--baseline")}
DROPPED = {"split-by", "test-sample", "split-prompts", "cut-judged-prompts", "train-unlearned-tokens", "find-lr"}
DROPPED |= {"reference-has-adapter"}


def each_run(quick, releases=RELEASES):
    """The runs of these releases. `quick` names, for each release, those that `make test` takes."""
    cases = [
        pytest.param(release, name, marks=[] if name in quick.get(release, []) else [pytest.mark.slow])
        for release in releases
        for name in RUNS[release]
    ]
    return pytest.mark.parametrize(("release", "name"), cases, indirect=["release"])


def in_releases(*releases):
    return pytest.mark.parametrize("release", releases, indirect=True)


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """Makes a copy the working directory, with its stored paths pointing into it. Returns its runs, by name."""
    folder = Path(shutil.copytree(HERE / request.param, tmp_path / request.param, symlinks=True))
    for name in ("config.yaml", "adapter_config.json", "hypernetwork.json"):
        for path in folder.rglob(name):
            path.write_text(path.read_text().replace("/RELEASE", str(folder)))
    monkeypatch.chdir(folder)
    return RUNS[request.param]


def is_early():
    """Of the release that is the working directory."""
    return Path.cwd().name in EARLY


def results_in(event):
    """Its numbers, but for the timings."""
    return {name: value for name, value in event.items() if type(value) in (int, float) and "_time" not in name}


def assert_same_results(found, released):
    expected = results_in(released)
    assert expected
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)


def assert_same_events(run, released):
    for kind in ("step", "eval", "epoch"):
        for found, expected in zip(run.events(kind), released.events(kind), strict=True):
            assert_same_results(found, expected)


def assert_same_weights(run, released):
    found, expected = run.weights, released.weights
    assert found.keys() == expected.keys()
    # Adam turns the rounding noise of a gradient that is zero, such as that of a key's bias, into whole steps.
    differences = torch.cat([(found[key] - weight).abs().flatten() for key, weight in expected.items()])
    assert differences.quantile(0.95) < 1e-4


def assert_goes_on_as_released(name):
    resumed, released = Output(f"{name}/interrupted"), Output(f"{name}/finished")
    assert resumed.summary["status"] == "completed"
    assert resumed.events("step")[:2] == released.events("step")[:2]  # timings too, so they were not run again
    assert resumed.summary.keys() >= released.summary.keys()
    assert resumed.summary.get("privacy") == pytest.approx(released.summary.get("privacy"))
    if name == "private":  # its noise is never the same twice
        return
    if name == "grpo" and is_early():  # its later samples differ, so another test looks at what it restores
        for column in ("step", "epoch", "learning_rate"):
            assert resumed.column(column) == pytest.approx(released.column(column))
        return
    assert_same_events(resumed, released)
    assert_same_weights(resumed, released)


@each_run(
    dict.fromkeys(EARLY, ("lm-lora-dropout", "link-prediction"))
    | {WITH_SWEEPS: ("kto", "grpo-tools", "muon", "stream", "branch")}
)
def test_an_interrupted_run_resumes_from_its_stored_config(release, command, name):
    command("finetune", "--config", f"{name}/interrupted/config.yaml", "--resume")
    assert_goes_on_as_released(name)


@each_run(dict.fromkeys(EARLY, ("lm", "dpo", "private", "classification")) | {WITH_SWEEPS: ("embedding", "adamw-8bit")})
def test_an_interrupted_run_resumes_from_the_settings_that_started_it(release, name):
    trainloop.train(output_dir=f"{name}/interrupted", resume=True, **release[name]["settings"])
    assert_goes_on_as_released(name)


@in_releases(FORMAT_2)
def test_a_run_that_samples_gets_back_its_weights_its_optimiser_and_its_place(release, monkeypatch):
    run, train, restored = Output("grpo/interrupted"), Trainer.train, {}
    stored = {kind: run.tensors(2, kind) for kind in ("weight", "exp_avg", "exp_avg_sq")}

    def noting(trainer):
        parameters = trained_parameters(trainer.task).items()
        for kind in stored:
            restored[kind] = {key: trainer.engine.read(each, kind).clone() for key, each in parameters}
        assert trainer.state.step == 2
        assert {int(state["step"]) for state in trainer.engine.optimizer.state.values()} == {2}
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", noting)
    trainloop.train(output_dir=run.path, resume=True, **release["grpo"]["settings"])
    torch.testing.assert_close(restored, stored, atol=0, rtol=0)


@in_releases(FORMAT_2)
def test_a_run_keeps_the_defaults_of_its_release_over_a_second_resume(release):
    settings = release["link-prediction"]["settings"] | {"output_dir": "link-prediction/interrupted", "resume": True}
    settings.pop("ctx_len", None)
    trainloop.train(**settings, allow_changes=True)
    newest = max(Path("link-prediction/interrupted/checkpoints").glob("step-*"))
    saved = json.loads((newest / "manifest.json").read_text())["settings"]
    config = resolve(config_from_dict(settings), Surroundings(), saved)
    assert (config.ctx_len, config.disable_dropout, config.split_by) == (32, False, "row")


@in_releases(WITH_SWEEPS)
def test_a_stored_config_keeps_its_split_and_says_what_is_no_longer_done(release, capsys):
    file = Path("lm/interrupted/config.yaml")
    file.write_text(file.read_text().replace("by: input", "by: row").replace("prompts: false", "prompts: true"))
    assert config_from_dict({"config": file}).repeatable_settings()["split_by"] == "row"
    assert "There is no split_prompts any more" in capsys.readouterr().err


@in_releases(FORMAT_2)
def test_a_run_whose_reward_model_cut_its_prompts_goes_on_only_if_allowed(release):
    settings = release["grpo"]["settings"] | {"output_dir": "grpo/interrupted", "resume": True}
    with pytest.raises(trainloop.UsageError, match=r"(?s)now reads it whole.*--allow-changes"):
        trainloop.train(**settings | {"reward": ["reward/finished"], "reward_weights": None})


@in_releases(FORMAT_1)
def test_a_named_preset_keeps_the_dropout_that_its_run_began_with_and_a_file_may_not_change_it(release):
    name = "lm-lora-dropout"
    settings = release[name]["settings"] | {"output_dir": f"{name}/interrupted", "resume": True}
    preset = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    Path("lora_configs").mkdir()
    for edited in (preset | {"lora_dropout": 0.0}, preset | {"r": 4}):
        Path("lora_configs/lora.json").write_text(json.dumps(edited))
        with pytest.raises(trainloop.UsageError, match="--lora-config was"):
            trainloop.train(**settings)
    trainloop.train(lora_config="lora", **settings)
    assert_goes_on_as_released(name)


@in_releases(FORMAT_1)
def test_a_run_whose_tokens_have_been_corrected_since_says_so_and_goes_on_if_allowed(release):
    settings = release["lm"]["settings"] | {"output_dir": "lm/interrupted", "resume": True}
    path = Path(settings["train_path"])
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    write_rows(path, [rows[0] | {"label": False}, *rows[1:]])  # the release trained on such a row
    with pytest.raises(trainloop.UsageError, match=r"(?s)corrects how an earlier version tokenised.*--allow-changes"):
        trainloop.train(**settings)
    assert trainloop.train(**settings, allow_changes=True)["status"] == "completed"


@in_releases(*RELEASES)
def test_todays_example_task_resumes_the_released_ones_run(release):
    task = {"task": f"{ROOT}/examples/weighted_task.py:Weighted"}
    trainloop.train(output_dir="weighted/interrupted", resume=True, **release["weighted"]["settings"] | task)
    assert_goes_on_as_released("weighted")


@each_run(dict.fromkeys(EARLY, ("lm", "translation", "reward", "grpo", "context-to-lora")) | {WITH_SWEEPS: ("kto",)})
def test_an_export_evaluates_as_it_did_and_its_run_gives_a_report(release, command, name):
    Path("as_released.yaml").write_text("test_sample: first" if is_early() else "{}")
    found = json.loads(command(*release[name]["evaluate"], "--config", "as_released.yaml"))
    assert found.get("generations") == release[name]["evaluation"].get("generations")
    assert_same_results(found, release[name]["evaluation"])
    command("report", f"{name}/finished")
    assert "<h3>Learning rate</h3>" in Path(name, "finished", "report.html").read_text()


@in_releases(*RELEASES)
@pytest.mark.parametrize("model", ["lm/finished", "lm/interrupted/checkpoints/step-000002"])
def test_a_released_model_is_evaluated_on_a_long_text_as_its_run_cut_it(release, command, model):
    write_rows(Path("long.jsonl"), [{"text": " cat" * 600}])
    found = json.loads(command("evaluate", model, "--test-path", "long.jsonl", "--model-name", "llama"))
    assert found["eval_tokens"] == 255


@in_releases(WITH_SWEEPS)
def test_released_streams_keep_their_order_and_equal_weights_over_two_resumes(release):
    settings = release["stream"]["settings"] | {"train_weights": None, "output_dir": "stream/interrupted"}
    saved = json.loads(Path("stream/interrupted/checkpoints/step-000002/manifest.json").read_text())["settings"]
    saved["train_weights"] = None
    for _ in range(2):
        config = resolve(config_from_dict(settings), Surroundings(), saved)
        assert (config.train_weights, config.open_shards, config.long_rows) == ([1, 1], 1, "cut")
        saved = config.run_shaping_settings()


@each_run({WITH_SWEEPS: ("lm",)}, releases=[WITH_SWEEPS])
def test_a_checkpoint_evaluates_as_it_did(release, command, name):
    base = ["--model-name", release[name]["settings"]["model_name"]]  # the manifest has the path where it was frozen
    found = json.loads(command(*release[name]["evaluate_checkpoint"], *base))
    assert_same_results(found, release[name]["checkpoint_evaluation"])


@in_releases(WITH_SWEEPS)
def test_a_new_branch_of_a_released_checkpoint_equals_the_released_branch(release):
    trainloop.train(output_dir="again", **release["branch"]["settings"])
    assert_same_events(Output("again"), Output("branch/finished"))
    assert_same_weights(Output("again"), Output("branch/finished"))


@pytest.fixture
def sweep(release):
    """Its command, but for the folder, and what that and `generate` printed."""
    return json.loads(Path("sweep/printed.json").read_text())


@pytest.fixture
def updates(monkeypatch):
    """The number of each update that is run."""
    steps, train_step = [], Trainer.train_step

    def noting(trainer, step):
        steps.append(step)
        return train_step(trainer, step)

    monkeypatch.setattr(Trainer, "train_step", noting)
    return steps


def assert_same_ranking(found, released):
    assert Path(found["best"]).name == Path(released["best"]).name
    for trial, expected in zip(found["trials"], released["trials"], strict=True):
        assert (trial["settings"], trial["status"]) == (expected["settings"], expected["status"])
        assert_same_results(trial, expected)


@in_releases(WITH_SWEEPS)
def test_an_interrupted_sweep_ends_as_it_did_and_repeats_no_update(sweep, command, updates):
    found = json.loads(command(*sweep["command"], "sweep/interrupted"))
    assert updates == [4, 5, 6, 7, 8]
    assert_same_ranking(found, sweep["result"])
    best, released = Output("sweep/interrupted/best"), Output("sweep/finished/best")
    assert_same_events(best, released)
    assert_same_weights(best, released)


@in_releases(WITH_SWEEPS)
def test_a_released_score_is_made_again_before_it_is_ranked_against_a_new_one(sweep, command):
    scores = Path("sweep/interrupted/scores")
    (scores / "2-lr=0.02-25%.json").unlink()
    stored = json.loads((scores / "1-lr=1e-05-25%.json").read_text())
    (scores / "1-lr=1e-05-25%.json").write_text(json.dumps(stored | {"value": 1.0, "resampled": [1.0] * 2000}))
    assert_same_ranking(json.loads(command(*sweep["command"], "sweep/interrupted")), sweep["result"])


@in_releases(WITH_SWEEPS)
def test_a_finished_sweep_gives_its_ranking_and_its_report_without_training(sweep, command, updates):
    found = json.loads(command(*sweep["command"], "sweep/finished"))
    assert updates == []
    assert_same_ranking(found, sweep["result"])
    page = Path("sweep/finished/report.html").read_text()
    for trial in found["trials"]:
        assert f"lr={trial['settings']['lr']}" in page


@in_releases(WITH_SWEEPS)
def test_a_released_sweep_keeps_its_defaults_and_notices_a_setting_that_it_did_not_have(sweep, command):
    for _ in range(2):
        command(*sweep["command"], "sweep/finished")
        assert json.loads(Path("sweep/finished/sweep.json").read_text())["long_rows"] == "cut"
    for name in ("open_shards", "lora_r", "max_test_rows"):
        assert f"{name} changed" in command(*sweep["command"], "sweep/interrupted", f"--{name}", 3, status=2)


@pytest.mark.slow
@in_releases(WITH_SWEEPS)
def test_a_sweeps_winner_opens_wherever_a_run_does(sweep, command):
    best, rows = "sweep/finished/best", ["--test-path", "sweep/test.jsonl"]
    (winner,) = (trial for trial in sweep["result"]["trials"] if trial["status"] == "completed")
    score = pytest.approx(winner["score"], rel=1e-4)
    assert json.loads(command("evaluate", best, *rows))["perplexity"] == score
    assert json.loads(command("compare", best, "--json", "--max-new-tokens", 5))[best]["perplexity"] == score
    assert command("generate", best, "--prompt", "a dog", "--max-new-tokens", 5) == sweep["answer"]
    command("merge", best, "--output-dir", "merged")
    assert json.loads(command("evaluate", "merged", *rows))["perplexity"] == score
    command("report", best)
    assert "<h3>Learning rate</h3>" in Path(best, "report.html").read_text()


@in_releases(*RELEASES)
def test_a_hypernetwork_writes_the_adapter_that_it_did(release, command):
    command("adapt", "context-to-lora/finished", "--document", "document.txt", "--output-dir", "again")
    torch.testing.assert_close(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("again", "adapted")))


@pytest.mark.parametrize("commit", RELEASES)
def test_every_released_flag_is_still_there_with_its_default(commit):
    commands = json.loads(json.dumps(interface.describe_flags()))
    new_defaults = NEW_IN_ALL | (NEW_DEFAULTS if commit in EARLY else {})
    for name, flags in INTERFACES[commit]["flags"].items():
        for flag, released in flags.items():
            if flag.lstrip("-").replace("_", "-") in DROPPED or (commit in EARLY and (name, flag) in NEW_MEANINGS):
                continue
            if name in ("evaluate", "compare") and flag not in commands[name]:  # they had all of finetune's
                continue
            today = commands[name][flag]
            default = new_defaults.get(flag, released["default"])
            assert (today["default"], today["nargs"]) == (default, released["nargs"]), flag
            assert set(released["choices"] or []) <= set(today["choices"] or released["choices"] or []), flag


@pytest.mark.parametrize("commit", [WITH_SWEEPS])
def test_every_released_name_still_takes_its_arguments(commit):
    today = interface.describe_names()
    for name, released in INTERFACES[commit]["names"].items():
        assert name in today
        if released is None:
            continue
        named = [parameter.rstrip("=") for parameter in released if not parameter.startswith("*")]
        assert [parameter.rstrip("=") for parameter in today[name][: len(named)]] == named, name
        optional = {parameter for parameter in released if not parameter.isidentifier()}
        assert optional <= set(today[name]), name
        added = today[name][len(named) :]
        assert not any(parameter.isidentifier() for parameter in added), name  # they must be optional


@in_releases(FORMAT_1)
def test_a_released_adapter_on_another_base_is_refused(release, capsys):
    run = Output("lm-lora-dropout/interrupted")
    shutil.copytree(Output("lm-lora-dropout/finished").model, run.model)  # beside its checkpoints
    weights = load_file(Path(shutil.copytree("llama", "other"), "model.safetensors"))
    save_file({name: -weight for name, weight in weights.items()}, "other/model.safetensors")
    for base, status in {"llama": 0, "other": 2}.items():
        assert cli.main(["merge", str(run.path), "--model-name", base, "--output-dir", f"on-{base}"]) == status
        assert ("other weights" in capsys.readouterr().err) == (base == "other")
