import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference, tiny
from tests.runs import LORA
from trainloop.training.evaluation import Evaluator


def test_eval_loss_is_total_loss_over_total_labels_at_any_batch_size(runs):
    path = runs.file("seven.jsonl", tiny.rows(7, seed=3))
    for cap, padded in [(1, False), (3, False), (7, False), (3, True)]:
        settings = {"eval_batch_size_per_device": cap, "no_fast_path": padded, "test_path": path, "max_steps": 2}
        run = runs.train(f"run{cap}{padded}", lora_config=LORA | {"lora_dropout": 0.5}, lr=0.05, **settings)
        (event,) = run.events("eval")
        assert event["eval_loss"] == pytest.approx(reference.eval_loss(run.model, path), abs=1e-5)
        assert event["perplexity"] == pytest.approx(math.exp(event["eval_loss"]))


def test_evaluation_runs_at_the_end_and_survives_a_row_without_labels(runs, capsys):
    path = runs.file("test.jsonl", [*tiny.rows(2), {"prompt": "cat " * 60, "completion": "yes"}])
    run = runs.train(max_steps=2, eval_steps=100, ctx_len=32, test_path=path)
    (loss,) = run.column("eval_loss", "eval")
    assert math.isfinite(loss)
    assert f"{path}: 1 dropped" in capsys.readouterr().err


def test_test_size_holds_rows_out_and_no_test_rows_gives_a_notice(runs, capsys):
    whole = runs.train("whole", test_path=None)
    assert "Nothing is evaluated" in capsys.readouterr().err and not whole.events("eval")
    split = runs.train("split", test_path=None, test_size=0.3)
    assert split.summary["steps"] == 2 and split.summary["eval_tokens"] > 0
    assert sum(split.column("tokens")) < sum(whole.column("tokens"))


class LargestTensor(TorchDispatchMode):
    elements, needs_gradient = 0, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        self.needs_gradient |= any(getattr(argument, "grad_fn", None) is not None for argument in args)
        return result


def test_evaluation_never_holds_whole_logits_or_a_graph(runs, model_folder, monkeypatch):
    vocabulary = 20000
    monkeypatch.setattr("trainloop.models.fast.scoring.LOGITS_PER_CHUNK", {"cpu": 64 * vocabulary})
    watcher, evaluate = LargestTensor(), Evaluator.run

    def watched(*arguments):
        with watcher:
            return evaluate(*arguments)

    monkeypatch.setattr(Evaluator, "run", watched)
    runs.train(
        model_name=model_folder(vocab_size=vocabulary), test_path=runs.file("t.jsonl", tiny.rows(200)), max_steps=1
    )
    assert 32 * vocabulary < watcher.elements <= 64 * vocabulary
    assert not watcher.needs_gradient


def test_a_headline_that_is_not_measured_fails_instead_of_using_up_the_patience(runs, monkeypatch):
    monkeypatch.setattr("trainloop.tasks.lm.LanguageModelling.headline", "perplexty")
    with pytest.raises(ValueError, match=r"'perplexty' is the task's headline.*--patience.*Did you mean perplexity"):
        runs.train(patience=1, eval_steps=1)
