"""Gradients that are not finite, and running out of memory."""

import pytest
import torch

from tests.faults import injected
from tests.runs import BACKENDS, Runs, assert_same_run, first_are_quick
from trainloop import TrainingError
from trainloop.finetune import main
from trainloop.tasks.lm import LanguageModelling


@pytest.fixture(scope="module")
def skipping_alone(tmp_path_factory, model_folder, data_files):
    with injected("nan", [2]):
        return Runs(tmp_path_factory.mktemp("skipping"), {"model_name": model_folder(), **data_files}).train(
            max_steps=4
        )


@pytest.mark.parametrize(
    ("backend", "mx"), first_are_quick(3, [*((name, "no") for name in BACKENDS), ("zero2", "bf16"), ("zero3", "bf16")])
)
def test_all_ranks_skip_a_nan_together(runs, two_ranks, skipping_alone, backend, mx):
    settings = {"save_steps": 1, "max_steps": 4, "mx": mx} | BACKENDS[backend]
    run = two_ranks.train(runs, "run", {"kind": "nan", "steps": [2], "rank": 1}, **settings)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(run.tensors(2, kind), run.tensors(1, kind), atol=0, rtol=0)
    assert run.column("skipped") == [False, True, False, False] and run.summary["skipped_updates"] == 1
    assert all(weight.isfinite().all() for weight in run.weights.values())
    assert [row.rpartition(":")[0] for row in run.events("step")[1]["rows"]] == [runs.common["train_path"]] * 4
    if mx == "no":
        assert_same_run(run, skipping_alone)


def test_a_resume_after_skipped_updates_is_exact(runs):
    with injected("nan", [1, 3]):
        unbroken = runs.train("unbroken", max_steps=6)
        for step in (1, 4):
            with injected("SIGTERM", [step]):
                runs.train(max_steps=6, resume=True)
        assert_same_run(runs.train(max_steps=6, resume=True), unbroken, tolerance=0)


def test_a_streak_of_skips_ends_the_run(runs, two_ranks, capsys):
    with injected("nan", list(range(99))):
        assert main(runs.flags(max_steps=50)) == 1
        assert main(runs.flags("short", as_test=True)) == 1
    assert "10 updates in a row" in capsys.readouterr().err
    assert runs["run"].summary["status"] == "failed" and not runs["run"].model.exists()
    settings = runs.settings("zero", ds_config="zero2", max_skipped_updates=2)
    assert all("2 updates in a row" in error for error in two_ranks.run(settings, kind="nan", steps=[1, 2]))


@pytest.mark.parametrize("during", ["training", "evaluation"])
def test_out_of_memory_changes_only_the_split(runs, two_ranks, during, capsys):
    settings = {"global_batch_size": 8, "max_steps": 4}
    normal = runs.baseline(**settings)
    with injected("oom", [1, 2, 3, 4], during=during):
        assert_same_run(runs.train(**settings), normal)
    assert "Out of memory" in capsys.readouterr().err
    fault = {"kind": "oom", "steps": [2, 3, 4], "rank": 1, "rows": 1, "during": during}
    assert_same_run(two_ranks.train(runs, "ddp", fault, **settings), normal)


def test_a_single_row_that_does_not_fit_turns_recomputation_on_and_then_gives_advice(runs, monkeypatch):
    normal, forward = runs.baseline(), LanguageModelling.forward

    def needs_recomputation(self, batch):
        if self.training and not self.model.model.layers[0].gradient_checkpointing:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(LanguageModelling, "forward", needs_recomputation)
    assert_same_run(runs.train(), normal)
    with pytest.raises(TrainingError, match=r"single row .*train.jsonl:\d+.*--no-grad-ckpt.*--ctx-len"):
        runs.train("forbidden", no_grad_ckpt=True)


def test_a_resume_keeps_the_smaller_micro_batches(runs):
    settings = {"lora": True, "global_batch_size": 8, "max_steps": 4}
    with injected("oom", [1]):
        unbroken = runs.train("unbroken", **settings)
        with injected("SIGTERM", [2]):
            runs.train(**settings)
    assert_same_run(runs.train(resume=True, **settings), unbroken, tolerance=0)
