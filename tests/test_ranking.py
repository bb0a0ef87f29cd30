"""Which way a metric is better, and what a resume does with scores that were measured otherwise."""

import json

import pytest

from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, MAIN_BACKENDS, assert_same_run, mostly_slow
from tests.tasks.rows import set_up
from trainloop import UsageError
from trainloop.checkpoint.format import read_manifest, write_manifest
from trainloop.tasks.preference.dpo import DirectPreference
from trainloop.training.evaluation import Evaluator

EVERY_STEP = {"eval_steps": 1, "save_steps": 1, "export_best": True}
SCRIPT = []


def wer(answer, reference):
    return SCRIPT.pop(0)


@pytest.fixture
def scripted(runs):
    """Its evaluations give a `wer` of 5, 2, 9 and 3."""
    SCRIPT[:] = [5, 2, 9, 3]
    runs.common |= EVERY_STEP | {"metrics": [f"{__name__}:wer"], "max_test_rows": 1, "max_new_tokens": 1}
    runs.common["max_steps"] = 4
    return runs


def as_released(run, settings=(), evaluation=()):
    """Its checkpoints then do not say how their scores were measured."""
    for folder in (run.path / "checkpoints").iterdir():
        manifest = read_manifest(folder)
        del manifest["state"]["scoring"], manifest["state"]["rescored"]
        manifest["settings"].update(settings)
        for stored in manifest["state"]["evaluations"]:
            stored.update(evaluation)
        write_manifest(folder, manifest)


@pytest.fixture
def evaluations(monkeypatch):
    """It gets the metrics of each one."""
    found, run = [], Evaluator.run

    def noting(*arguments):
        result = run(*arguments)
        found.append(result.metrics)
        return result

    monkeypatch.setattr(Evaluator, "run", noting)
    return found


@pytest.mark.parametrize(("direction", "best_step"), [("min", 2), ("max", 3)])
def test_an_undeclared_direction_is_asked_for_and_lasts_over_a_resume(scripted, command, direction, best_step):
    with pytest.raises(UsageError, match="--best-metric min:wer or max:wer"):
        scripted.train(best_metric="wer")
    with injected("stop", [2]):
        run = scripted.train(best_metric=f"{direction}:wer")
    command("finetune", "--config", run.path / "config.yaml", "--resume")
    assert (run.summary["exported_step"], run.summary["headline"]) == (best_step, "wer")


def test_a_direction_may_precede_a_sets_name_and_overrules_the_declared_one(runs):
    sets = [f"a={runs.common['train_path']}", runs.common["test_path"]]
    run = runs.train(test_path=sets, best_metric="max:a/eval_loss", **EVERY_STEP)
    losses = run.column("a/eval_loss", "eval")
    assert run.summary["exported_step"] == 1 + losses.index(max(losses)) != 1 + losses.index(min(losses))


@pytest.mark.parametrize("given", ["wer", "max:wer"])
def test_a_stored_run_without_a_direction_is_ranked_as_it_was(scripted, given):
    with injected("stop", [2]):
        as_released(scripted.train(best_metric="max:wer"), settings={"best_metric": "wer"})
    with injected("stop", [3]):
        scripted.train(best_metric=given, resume=True)
    assert scripted.train(best_metric=given, resume=True).summary["exported_step"] == 3


def test_compare_judges_only_metrics_with_a_direction(runs, command, tmp_path, monkeypatch):
    def verdict(metric):
        SCRIPT[:] = [0] * 12 + [1] * 12  # for the base model, and then for the run
        table = command("compare", run.path, *flags, "--metrics", f"{__name__}:wer", "--output", tmp_path / "page")
        return table[table.index(f"\n{metric} ") + 1 :].splitlines()[1].split()[-1]

    rows = [{"prompt": f"the {word}", "chosen": " no", "rejected": " the cat sat"} for word in tiny.WORDS[:12]]
    path = runs.file("pairs.jsonl", rows)
    run = runs.train(task="dpo", train_path=path, test_path=None, lr=0.02, max_steps=12)
    flags = ["--test-path", path, "--keep-seen-test-rows", "--max-new-tokens", 1]
    with monkeypatch.context() as patch:
        patch.setattr(DirectPreference, "metrics_to_maximise", ())
        assert (verdict("wer"), verdict("pair_accuracy")) == ("differs", "differs")
    monkeypatch.setattr(wer, "higher_is_better", False, raising=False)
    assert (verdict("wer"), verdict("pair_accuracy")) == ("worse", "better")


def test_the_best_of_several_references_needs_a_direction(runs, command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def size(answer, reference): return len(reference)\n"
        "def least(answer, reference): return len(reference)\n"
        "least.higher_is_better = False\n"
    )
    path = runs.file("lists.jsonl", [{"prompt": "a", "completion": ["tree", "no"]}])
    flags = ["evaluate", runs.common["model_name"], "--test-path", path, "--max-new-tokens", 1, "--metrics"]
    assert "size.higher_is_better" in command(*flags, f"{tmp_path}/mine.py:size", status=2)
    assert json.loads(command(*flags, f"{tmp_path}/mine.py:least"))["least"] == 2


@pytest.fixture
def two_sets(runs):
    """Training improves on the first at every step, and gets worse on the second."""

    def rows(name, prompts, answer):
        return runs.file(name, [{"prompt": prompt, "completion": answer} for prompt in prompts])

    runs.common |= EVERY_STEP | {"train_path": rows("train.jsonl", ["a", "the"], " cat"), "max_steps": 5, "lr": 3e-3}
    return rows("same.jsonl", ["one"], " cat"), rows("other.jsonl", ["one"], " dog ran under blue tree")


@pytest.mark.parametrize("backend", mostly_slow([None, *MAIN_BACKENDS], None))
def test_other_test_rows_rank_the_kept_checkpoints_anew(runs, two_sets, request, backend):
    def train(name, **settings):
        if backend is None:
            return runs.train(name, **settings)
        return request.getfixturevalue("two_ranks").train(runs, name, **settings, **BACKENDS[backend])

    same, other = two_sets
    runs.common |= {"best_metric": "max:perplexity", "lr_scheduler": "constant"}
    unbroken = train("unbroken", test_path=same)
    scores = unbroken.column("perplexity", "eval")
    assert scores == sorted(scores, reverse=True)

    assert min(train("run", test_path=other, max_steps=3).column("perplexity", "eval")) > max(scores[1:])
    resumed = {"test_path": same, "resume": True, "allow_changes": True}
    train("run", **resumed, max_steps=4, num_checkpoints_to_keep=3)
    run = train("run", **resumed, num_checkpoints_to_keep=2)
    assert (run.checkpoints, run.summary["exported_step"]) == ([1, 2, 5], 1)
    assert run.summary["perplexity"] == scores[0]
    assert run.column("train_loss_batch") == unbroken.column("train_loss_batch")


def test_another_best_metric_gets_its_own_best_step_and_patience(runs, two_sets):
    runs.common |= {"test_path": two_sets[0], "max_steps": 9, "patience": 4}
    with injected("stop", [3]):
        runs.train()
    run = runs.train(best_metric="max:eval_loss", resume=True, allow_changes=True)
    assert [run.summary[name] for name in ("status", "steps", "exported_step")] == ["early_stopped", 5, 1]


def test_a_run_that_does_not_rank_scores_nothing_again_until_it_does(runs, two_sets, evaluations):
    same, other = two_sets
    runs.common |= {"export_best": False, "resume": True, "allow_changes": True, "best_metric": "max:perplexity"}
    runs.train(test_path=other, max_steps=2)
    runs.train(test_path=same, max_steps=3)
    assert len(evaluations) == 3
    run = runs.train(test_path=same, export_best=True)
    assert len(evaluations) == 3 + 3 + 2 and run.summary["perplexity"] == evaluations[3]["perplexity"]


def test_a_damaged_checkpoint_ranks_last(runs, two_sets):
    same, other = two_sets
    runs.common |= {"best_metric": "max:perplexity", "resume": True, "allow_changes": True}
    run = runs.train(test_path=other, max_steps=3)
    next((run.path / "checkpoints" / "step-000001").glob("tensors*")).write_bytes(b"")
    runs.train(test_path=same, num_checkpoints_to_keep=1)
    assert (run.checkpoints, run.summary["exported_step"]) == ([2, 5], 2)


@pytest.mark.parametrize(
    ("task", "stored"),
    [("embedding", {"ndcg_at_10": 2.0}), ("dpo", {"eval_loss": -1.0, "training_rows_left_out": 3})],
    ids=["another definition", "other rows left out"],
)
def test_a_released_runs_scores_are_replaced_if_they_would_differ_today(runs, task, stored):
    set_up(runs, task, max_steps=5, num_checkpoints_to_keep=2, **EVERY_STEP)
    with injected("stop", [3]):
        as_released(runs.train(), evaluation=stored)
    run, unbroken = runs.train(resume=True), runs.train("unbroken")
    assert_same_run(run, unbroken, tolerance=0)
    headline = run.summary["headline"]
    assert (run.checkpoints, run.summary[headline]) == (unbroken.checkpoints, unbroken.summary[headline])


@pytest.mark.parametrize("is_released", [False, True])
def test_nothing_is_scored_again_if_nothing_has_changed(runs, command, evaluations, is_released):
    with injected("stop", [3]):
        run = runs.train(max_steps=4, **EVERY_STEP)
    if is_released:
        as_released(run)
    command("finetune", "--config", run.path / "config.yaml", "--resume")
    assert len(evaluations) == 4
