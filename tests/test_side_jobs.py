"""An evaluation, a user's metric or the report may fail. The updates that are done survive it."""

import pytest

from tests.faults import injected
from tests.runs import BACKENDS, assert_same_run, mostly_slow
from trainloop.training import outputs

EVALUATING = {"max_steps": 3, "eval_steps": 1}
METRIC = """
import os, pathlib

def fickle(*_, **__):
    if pathlib.Path(__file__).with_name("broken").exists():
        raise ConnectionError("the judge is away")
    return 1.0
"""


def test_a_failed_evaluation_saves_first(runs):
    with injected("error", [2], during="evaluation"), pytest.raises(RuntimeError, match="on purpose"):
        runs.train(**EVALUATING)
    assert runs["run"].checkpoints == [2] and runs["run"].summary["status"] == "failed"
    assert_same_run(runs.train(resume=True, **EVALUATING), runs.baseline(**EVALUATING), tolerance=0)


def test_so_does_a_callback_that_fails_on_one(runs):
    def callback(event):
        assert event["event"] != "eval" or event["step"] != 2

    with pytest.raises(AssertionError):
        runs.train(callbacks=[callback], **EVALUATING)
    assert runs["run"].checkpoints == [2]
    assert_same_run(runs.train(resume=True, **EVALUATING), runs.baseline(**EVALUATING), tolerance=0)


def test_a_users_metric_that_fails_loses_no_update(runs, tmp_path):
    (tmp_path / "judge.py").write_text(METRIC)
    settings = {"metrics": f"{tmp_path}/judge.py:fickle", "max_new_tokens": 2}
    with pytest.raises(Exception, match="the judge is away"):
        runs.train(callbacks=[lambda event: (tmp_path / "broken").touch()], **settings)
    assert runs["run"].checkpoints == [3]
    (tmp_path / "broken").unlink()
    assert runs.train(resume=True, **settings).summary["fickle"] == 1


@pytest.mark.parametrize("backend", mostly_slow(["ddp", "fsdp", "zero3"]))
def test_one_ranks_failure_in_an_evaluation_loses_no_update(runs, two_ranks, backend):
    settings = EVALUATING | BACKENDS[backend]
    with pytest.raises(AssertionError, match="on purpose"):
        two_ranks.train(runs, "run", {"kind": "error", "steps": [2], "rank": 1, "during": "evaluation"}, **settings)
    assert runs["run"].checkpoints[-1] == 2
    assert_same_run(two_ranks.train(runs, "run", resume=True, **settings), runs.baseline(**EVALUATING))


@pytest.mark.no_shortcuts
def test_a_report_that_cannot_be_made_costs_a_warning(runs, monkeypatch, capsys):
    monkeypatch.setattr(outputs, "render_run", lambda *_: 1 / 0)
    assert runs.train().summary["status"] == "completed"
    assert "report.html is not up to date" in capsys.readouterr().err
