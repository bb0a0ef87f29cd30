"""--start-from, `trainloop sweep` and --lr auto."""

import gc
import json
import re
import shutil
import time
import weakref
from dataclasses import asdict

import numpy as np
import pytest
import torch
import yaml

import trainloop
from tests import tiny
from tests.faults import injected
from tests.runs import LORA, Output, assert_same_run, first_are_quick
from tests.tasks.rows import set_up
from trainloop import UsageError
from trainloop.models.loading import Source
from trainloop.monitor.report import read_run, render_report, render_runs
from trainloop.sweep.learning_rate import nearest_to_default
from trainloop.sweep.scoring import Score
from trainloop.sweep.sweep import PRUNING_ROUNDS, Sweep
from trainloop.sweep.workers import Segment, run_segment
from trainloop.training.loop import Trainer

LONG = {"max_steps": 8, "save_steps": 2, "lora_config": LORA, "lr_scheduler": "wsd", "decay_ratio": 0.25}


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_branch_goes_on_bit_for_bit_or_with_other_settings_and_leaves_its_parent_alone(runs, command, tmp_path):
    parent = runs.train("parent", **LONG)
    before, start = files_in(parent.path), ["finetune", "--start-from", parent.path / "checkpoints" / "step-000004"]
    command(*start, "--output-dir", tmp_path / "same")
    assert_same_run(runs["same"], parent, tolerance=0)
    assert runs["same"].checkpoints == [6, 8]

    with injected("stop", [5]):
        command(*start, "--output-dir", tmp_path / "short", "--max-steps", 6, status=75)
    command("finetune", "--config", tmp_path / "short" / "config.yaml", "--resume")
    assert_same_run(runs["short"], runs.baseline(**LONG | {"max_steps": 6}), tolerance=0)  # wsd was flat until there

    other = ["--output-dir", tmp_path / "other"]
    for flags, message in [
        (["--lora-alpha", 3, *other], "keeps what trains"),
        (["--optimizer", "muon", *other], "keeps what trains"),
        (["--max-steps", 4, *other], "Raise --max-steps"),
        (["--output-dir", parent.path, "--overwrite"], "never writes"),
        ([], "Missing --output-dir"),
    ]:
        assert message in command(*start, *flags, status=2)
    assert "step-000008" in command("finetune", *runs.flags(start_from=parent.path), status=2)
    assert files_in(parent.path) == before


@pytest.fixture
def learnable(runs):
    """Each answer is the same, so a higher rate is better, up to one that diverges."""
    rows = [
        {"prompt": f"{row['prompt']} {index}", "completion": " the cat sat"} for index, row in enumerate(tiny.rows(60))
    ]
    runs.common |= {"train_path": runs.file("train.jsonl", rows[:40]), "test_path": runs.file("test.jsonl", rows[40:])}
    runs.common |= {"lora_config": LORA, "max_steps": 8, "lr": None}
    return runs


def sweep_flags(runs, *more):
    return ["sweep", *runs.flags("sweep"), "--vary", "lr=1e-5,0.02,0.02001,1e30", *more]


@pytest.mark.slow
def test_a_trial_whose_weights_are_no_longer_finite_does_not_end_the_sweep(learnable, command):
    command("sweep", *learnable.flags("sweep"), "--vary", "lr=1e-5,0.02,1e38")
    assert yaml.safe_load((learnable.folder / "sweep/best/config.yaml").read_text())["lr"] == 0.02


def assert_found_the_plain_run(runs, result, loser=("completed", 8)):
    statuses = [(trial["status"], trial["steps"]) for trial in result["trials"]]
    assert statuses[0] == loser and statuses[3][0] == "diverged" and ("completed", 8) in statuses
    best = Output(runs.folder / "sweep" / "best")
    rate = yaml.safe_load((best.path / "config.yaml").read_text())["lr"]
    assert_same_run(best, runs.baseline(lr=rate), tolerance=0)
    assert str(best.path.resolve()) == result["best"]
    assert min(trial["score"] or 1e9 for trial in result["trials"]) == pytest.approx(
        best.summary["perplexity"], rel=1e-6
    )


def test_a_sweep_that_prunes_stops_losers_repeats_no_update_and_loads_the_base_once(learnable, command, monkeypatch):
    steps, loads, train_step, weights = [], [], Trainer.train_step, Source.weights
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "train_step",
            lambda self, step: steps.append((self.config.optim.lr, step)) or train_step(self, step),
        )
        patch.setattr(Source, "weights", lambda *given, **options: loads.append(1) or weights(*given, **options))
        result = json.loads(command(*sweep_flags(learnable, "--json", "--prune")))
    assert len(set(steps)) == len(steps) == sum(trial["steps"] for trial in result["trials"]) and len(loads) == 1
    assert_found_the_plain_run(learnable, result, loser=("stopped", 2))

    table = command(*sweep_flags(learnable, "--resume"))  # it goes on pruning
    assert re.search(r"lr=1e-05 +stopped +2 +\S+ +\+\S+ \(\+\S+ to \+", table) and "optimistic" in table
    assert json.loads(
        command("evaluate", learnable.folder / "sweep" / "best", "--test-path", learnable.common["test_path"])
    )
    assert "Add --resume" in command(*sweep_flags(learnable), status=2)
    for name, value in {"max_steps": 9, "lora_r": 64, "max_test_rows": 3, "patience": 2, "ctx_len": 100}.items():
        assert f"{name} changed" in command(*sweep_flags(learnable, "--resume", f"--{name}", value), status=2)
    assert command(*sweep_flags(learnable, "--resume", "--token-budget", 500, "--max-time", "1h", "-bs", 2)) == table


def test_by_default_only_a_diverged_trial_stops_and_each_gets_one_line(learnable, capsys):
    learnable.common["lora_config"] = LORA | {"target_modules": ["lm_head"]}  # no norm follows, so the loss explodes
    flags = ["sweep", *learnable.flags("sweep", ctx_len=12), "--vary", "lr=1e-5,0.02,10", "--json"]
    assert trainloop.cli.main(flags) == 0
    printed = capsys.readouterr()
    statuses = [(trial["status"], trial["steps"]) for trial in json.loads(printed.out)["trials"]]
    assert statuses == [("completed", 8), ("completed", 8), ("diverged", 4)]
    lines = printed.err.splitlines()
    warnings = [line for line in lines if line.startswith("trainloop: warning:")]
    assert any("--ctx-len" in line for line in warnings) and len(set(warnings)) == len(warnings)
    assert not any("lr=" in line for line in warnings)  # none is a single trial's
    others = [line.split(": ")[1] for line in lines if line not in warnings]
    assert others == ["Sweep", "lr=1e-05", "lr=0.02", "lr=10.0"]

    assert trainloop.cli.main([*flags, "--resume", "--prune"]) == 2
    assert "prune changed" in capsys.readouterr().err


def test_a_warning_of_one_trial_is_shown_with_its_name(learnable, capsys):
    rows = [row | {"completion": " a dog ran"} for row in tiny.rows(9, seed=5)]
    flags = learnable.flags("sweep", test_path=learnable.file("other.jsonl", rows), eval_steps=1, lora_config=None)
    assert trainloop.cli.main(["sweep", *flags, "--vary", "lr=1e-12,0.02"]) == 0
    assert "warning: lr=0.02: The test loss was lowest" in capsys.readouterr().err


def test_a_sweep_of_branches_resumes_without_their_parent(learnable, command):
    parent = learnable.train("parent", **LONG)
    start = parent.path / "checkpoints" / "step-000004"
    flags = ["sweep", "--start-from", start, "--vary", "lr=0.01,0.02", "--prune", "--json", "--output-dir"]
    expected = json.loads(command(*flags, learnable.folder / "unbroken"))
    with injected("stop", [6]):
        command(*flags, learnable.folder / "sweep", status=75)
    shutil.rmtree(parent.path)
    assert "lora_r changed" in command(*flags, learnable.folder / "sweep", "--resume", "--lora-r", 64, status=2)
    assert json.loads(command(*flags, learnable.folder / "sweep", "--resume"))["trials"] == expected["trials"]


@pytest.mark.parametrize("fault", first_are_quick(1, ["stop", "crash"]))
def test_an_interrupted_sweep_goes_on(learnable, command, fault, monkeypatch):
    with monkeypatch.context() as patch, injected("stop", [3] if fault == "stop" else []):
        if fault == "crash":  # between a trial's last score and its export
            patch.setattr("trainloop.training.finish._export", lambda *_: 1 / 0)
        assert trainloop.cli.main(list(map(str, sweep_flags(learnable)))) != 0
    assert_found_the_plain_run(learnable, json.loads(command(*sweep_flags(learnable, "--json", "--resume"))))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--num-devices", 2], ["--ray-address", "local"]], ids=["processes", "ray"])
def test_trials_run_side_by_side(learnable, flags):
    from tests.runs import command

    output = command("trainloop", *sweep_flags(learnable, *flags))
    assert "The best is lr=0.02" in output
    assert output.count("trainloop: lr=") == 4 and "Saved step" not in output
    result = command("trainloop", *sweep_flags(learnable, "--json", "--resume"))
    assert_found_the_plain_run(learnable, json.JSONDecoder().raw_decode(result)[0])


def test_ties_and_edges_are_said_and_mistakes_are_refused(runs, command):
    set_up(runs, "classification", max_steps=2, lr=None)
    table = command("sweep", *runs.flags(), "--vary", "learning_rate=1e-9,2e-9")
    assert "cannot tell it apart" in table and "edge of the grid" in table
    for vary, message in [
        ("ctx_len=8,16", "cannot vary"),
        ("lr=a", "--lr"),
        ("lr", "needs a name"),
        ("lr=1,1", "twice"),
        ("save_steps=1,2", "no part of"),
        ("test_corpus_path=a,b", "no part of"),
        ("label_field=a,b", "cannot vary"),
    ]:
        assert message in command("sweep", *runs.flags("other"), "--vary", vary, status=2)
    private = {"task": "link-prediction", "private": True, "epsilon": 1, "corpus_path": "a", "batch_size_per_device": 4}
    checkpoint = runs.folder / "run" / "best" / "checkpoints" / "step-000002"
    for settings in ({"lr": "auto"}, {"start_from": checkpoint, "config": runs.file("empty.json", [{"seed": 1}])}):
        with pytest.raises(UsageError, match="--private"):
            runs.train("private", **private | settings)


def test_lr_auto_widens_its_grid_never_sees_the_test_rows_and_is_then_a_plain_run(learnable, monkeypatch, capsys):
    rows = [{"prompt": f"{row['prompt']} {n}", "completion": " the cat sat"} for n, row in enumerate(tiny.rows(80, 2))]
    learnable.common["train_path"] = learnable.file("train.jsonl", rows)  # a tenth of them can tell rates apart
    tested, evaluate = [], Trainer.evaluate

    def noting(trainer):
        tested.append({path.name for each in trainer.evaluator.tests.values() for path in each.parts[0].files})
        evaluate(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", noting)
        run = learnable.train(lr="auto")
    chosen = yaml.safe_load((run.path / "config.yaml").read_text())
    rate, betas = chosen["lr"], chosen["adam_betas"]
    assert rate > 3 * 2e-3 and betas == [0.5, 0.999] and tested == [{"train.jsonl"}] * 4 + [{"test.jsonl"}]
    assert "at the edge" in capsys.readouterr().err
    torch.testing.assert_close(run.weights, learnable.baseline(lr=rate, adam_betas=betas).weights, atol=0, rtol=0)
    assert learnable.train(lr="auto", resume=True, max_steps=9).summary["steps"] == 9


def test_lr_auto_keeps_the_default_where_its_rows_tell_no_rate_apart(learnable, capsys):
    run = learnable.train(lr="auto", max_steps=2)  # four rows are held out, which is too few
    assert yaml.safe_load((run.path / "config.yaml").read_text())["lr"] == 2e-3
    log = capsys.readouterr().err
    assert "nearest to the default" in log and log.count("trainloop: Training ") == 1


@pytest.mark.parametrize(("losses", "rate"), [([5, 4, 1.01, 1], 3), ([5, 4, 3, 1], 9), ([1.01, 2, 1, 1.01], 3)])
def test_lr_auto_takes_the_rate_nearest_to_the_default_among_those_that_tie(tmp_path, losses, rate):
    rates = [0.33, 1, 3, 9]

    def run_segments(segments):
        for index, (segment, loss) in enumerate(zip(segments, losses, strict=True)):
            draws = (loss + np.random.default_rng(index).normal(0, 0.1, 200)).tolist()
            score = Score(8, True, False, "loss", loss, False, 1, [index] * 9, draws)
            segment.score_file.write_text(json.dumps(asdict(score)))
        return True

    sweep = Sweep(tmp_path, {}, run_segments)
    sweep.run([{"lr": each} for each in rates])
    assert nearest_to_default(sweep, default=1).settings["lr"] == rate


@pytest.mark.slow
def test_lr_auto_takes_rows_as_objects(learnable):
    rows = [json.loads(line) for line in open(learnable.common["train_path"])]  # noqa: PTH123, SIM115
    settings = learnable.settings(train_path=None, test_path=None, lr="auto", max_steps=2, test_size=0.2)
    assert trainloop.train(train_data=rows, **settings)["status"] == "completed"


@pytest.mark.no_shortcuts
def test_the_report_is_there_from_the_start_and_refreshes_until_the_end(runs, monkeypatch, capsys):
    monkeypatch.setattr("trainloop.training.outputs.SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr("trainloop.training.outputs.REPORT_SHARE", 1e9)
    pages, page = [], runs.folder / "run" / "report.html"
    trainloop.train(
        **runs.settings(), callbacks=[lambda event: pages.append(page.read_text().partition("plotly.js")[0])]
    )
    assert "location.reload" in pages[0] and "1 of 3" in pages[0]
    assert re.findall(r"running, (\S+) left", pages[0]) == re.findall(
        r"step 1/3 .*, (\S+) left", capsys.readouterr().err
    )
    assert "location.reload" not in page.read_text().partition("plotly.js")[0]


def test_several_runs_show_what_differs_and_one_that_diverged_flattens_no_other(runs):
    good, bad = runs.baseline(max_steps=8), runs.baseline(max_steps=8, lr=30.0)
    page = render_report([good.path, bad.path])
    assert '<td class="differs" data-label="lr">30.0</td>' in page.partition("</table>")[0]
    loss = json.JSONDecoder().raw_decode(page.rpartition("const charts = ")[2])[0][0]
    assert loss["range"][1] < 8 < max(bad.column("train_loss_batch"))

    run = read_run(good.path)
    run.events.append({"event": "samples", "step": 8, "generations": [{"prompt": "<b>" + "a" * 400}]})
    assert "<details><summary>…</summary>&lt;b&gt;aaa" in render_runs([run])


@pytest.mark.slow
def test_overwriting_a_sweep_loses_neither_its_input_nor_a_users_files(learnable, command, monkeypatch):
    flags, folder = (
        ["sweep", *learnable.flags("sweep", max_steps=2), "--vary", "lr=0.01,0.02"],
        learnable.folder / "sweep",
    )
    command(*flags)
    (folder / "best" / "model" / "notes.txt").write_text("mine")
    assert "would replace --init-adapter" in command(
        "sweep",
        *learnable.flags("sweep", lora_config=None, init_adapter=folder / "best"),
        *flags[-2:],
        "--overwrite",
        status=2,
    )
    command(*flags, "--overwrite")
    assert [path.name for path in folder.glob("earlier-trials/**/*") if path.is_file()] == ["notes.txt"]
    assert "perplexty" in command(*flags, "--overwrite", "--best-metric", "perplexty", status=2)
    assert list(folder.glob("trials/*/model/*.safetensors"))
    monkeypatch.setattr(Trainer, "train_step", lambda *_: 1 / 0)
    command(*flags, "--overwrite", status=1)
    assert list(folder.glob("earlier-trials*/*/model/*.safetensors"))


def test_stopped_trials_go_on_if_their_leader_diverges(tmp_path):
    def run_segments(segments):
        for segment in segments:
            is_high = segment.settings["lr"] == 1
            value, steps = 1.0 if is_high else 2.0, int(8 * segment.share)
            score = Score(steps, steps == 8, is_high and steps > 2, "loss", value, False, 1, [is_high] * 9, [value] * 9)
            segment.score_file.write_text(json.dumps(asdict(score)))
        return True

    sweep = Sweep(tmp_path, {}, run_segments)
    sweep.run([{"lr": 0.1}, {"lr": 1}], PRUNING_ROUNDS)
    assert [trial.status for trial in sweep.trials] == ["completed", "diverged"]


@pytest.mark.slow
def test_a_search_that_overwrites_a_run_is_resumed_and_not_that_run(learnable):
    learnable.train(lr=1e-6, max_steps=2)
    with injected("stop", [1]), pytest.raises(KeyboardInterrupt):
        learnable.train(lr="auto", max_steps=2, overwrite=True)
    run = learnable.train(lr="auto", max_steps=2, resume=True)
    assert max(run.column("learning_rate")) > 1e-4


def test_a_branch_follows_a_new_batch_size_and_new_settings_of_its_optimiser(runs, command):
    settings = {"lora_config": LORA, "optimizer": "adamw_8bit", "max_steps": 3, "save_steps": 2, "test_path": None}
    start = ["finetune", "--start-from", runs.train("parent", **settings).path / "checkpoints" / "step-000002"]
    command(*start, "-bs", 2, "--output-dir", runs["smaller"].path)
    assert yaml.safe_load((runs["smaller"].path / "config.yaml").read_text())["global_batch_size"] == 2
    command(*start, "--weight-decay", 100, "--output-dir", runs["decayed"].path)
    sizes = [sum(weight.norm() for weight in runs[name].weights.values()) for name in ("decayed", "parent")]
    assert sizes[0] < 0.97 * sizes[1]


@pytest.mark.no_shortcuts
def test_a_trial_leaves_no_model_in_memory(runs, monkeypatch, request):
    weights, train = [], Trainer.train

    def watched(self, **options):
        weights.extend(map(weakref.ref, self.task.parameters()))
        return train(self, **options)

    monkeypatch.setattr(Trainer, "train", watched)
    gc.disable()
    request.addfinalizer(gc.enable)
    settings = json.loads(json.dumps(runs.common | {"output_dir": runs.folder / "trial"}, default=str))
    assert run_segment(
        Segment(settings, 0.5, runs.folder / "score.json", True, time.time(), runs.folder / "STOP", settings)
    ).score
    assert weights and not any(weight() is not None for weight in weights)
