"""Runs whose verdict is known beforehand, for every task and every way to start."""

import json
import random
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests import tiny
from tests.runs import LORA, mostly_slow
from tests.tasks.rows import TASKS, set_up, text

CASES = [(task, start) for task in ["lm", *TASKS] for start in ("first stage", "second stage", "merged start")]
CASES.remove(("context-to-lora", "merged start"))  # a hypernetwork merges into nothing
QUICK = [("lm", "merged start"), ("dpo", "second stage"), ("classification", "first stage")]
BY_HEART = {"lr": 0.02, "max_steps": 25, "global_batch_size": 11}
ON_LABELS = re.compile(r"accuracy|exact_match|macro_f1|mrr|ndcg|recall")  # a loss also falls with the words' shares


def unrelated_pairs(columns, count, seed):
    """No text recurs, since what is learned of one is no leak, and none says which other it goes with."""
    generator = random.Random(seed)
    return [{name: text(generator, 9, 6) for name in columns} for _ in range(count)]


MAKERS = {task: make for task, (make, _) in TASKS.items()} | {
    "lm": tiny.rows,
    "embedding": partial(unrelated_pairs, ["query", "positive"]),
    "link-prediction": partial(unrelated_pairs, ["q_text", "k_text"]),
}


class Chain:
    """Any earlier stage has learned the 11 random training rows by heart."""

    def __init__(self, runs, command, task, start):
        self.runs, self.command, self.task, self.start = runs, command, task, start
        if task in TASKS:
            set_up(runs, task)
        self.learned, self.fresh = MAKERS[task](11, seed=0), MAKERS[task](24, seed=2)
        runs.common |= {"train_path": runs.file("train.jsonl", self.learned), "num_epochs": None, "min_lr": 0.0}
        runs.common["test_path"] = runs.file("test.jsonl", self.fresh)
        runs.common.setdefault("lora_config", LORA)
        if task in ("embedding", "link-prediction") and start != "second stage":  # `merge` takes no encoder
            runs.common["lora_config"] = None
        if start != "first stage":
            self.go_on_from(runs.baseline(**BY_HEART), merges=start == "merged start")

    def go_on_from(self, run, merges):
        settings = self.runs.common
        if (run.model / "hypernetwork.json").exists():
            settings |= {"init_hypernetwork": str(run.model), "lora_config": None}
        elif (run.model / "adapter").exists() and not merges:
            settings |= {"init_adapter": str(run.model / "adapter"), "lora_config": None}
        elif (run.model / "config.json").exists():  # this task merges as it exports
            settings["model_name"] = str(run.model)
        elif merges:
            self.command("merge", run.path, "--output-dir", "merged")
            settings["model_name"] = "merged"
        else:
            settings |= {"init_adapter": str(run.path), "lora_config": None}

    def compare(self, *flags):
        rewards = ["--reward", *self.runs.common["reward"]] if self.task == "grpo" else []
        return self.command("compare", self.runs["run"].path, "--max-new-tokens", 3, *rewards, *flags)


@pytest.fixture(params=mostly_slow(CASES, *QUICK), ids="-".join)
def chain(request, runs, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Chain(runs, command, *request.param)


def verdicts_in(table):
    found, metric = {}, None
    for cells in (re.split(r"  +", line) for line in table.splitlines()):
        metric = cells[0] or metric
        if len(cells) == 6 and not cells[0]:
            found[metric] = cells[-1]
    assert found, table
    return found


def test_a_run_that_changed_nothing_is_never_better_or_worse(chain, runs):
    runs.train(lr=1e-12, max_steps=1)
    runs.file("test.jsonl", [row | {"kind": row.get("label", index % 2)} for index, row in enumerate(chain.fresh)])
    table = chain.compare("--slice-by", "kind")
    assert verdicts_in(table) and not re.search(r"(  |; )(better|worse)", table), table


def test_random_labels_never_beat_their_baseline_whatever_was_learned_by_heart(chain, runs):
    """A later stage trains on other rows, so only its history knows those that were learned."""
    if chain.start == "first stage":
        runs.train(**BY_HEART)
    else:
        runs.train(train_path=runs.file("other.jsonl", chain.fresh[:4]), lr=1e-4, max_steps=1)
    mixed = runs.file("mixed.jsonl", chain.learned + chain.fresh)
    for baseline in ([], ["--baseline", "base"]):
        table = chain.compare("--test-path", mixed, *baseline)
        assert int(re.search(r"(\d+) also occur in training", table)[1]) >= (11 if chain.start == "first stage" else 15)
        on_labels = [verdict for name, verdict in verdicts_in(table).items() if ON_LABELS.search(name)]
        assert "better" not in on_labels, table
    if chain.task != "link-prediction":  # its pools follow the rows' numbers
        found, expected = (json.loads(chain.compare(*rows, "--json")) for rows in (["--test-path", mixed], []))
        for model, values in expected.items():
            values.pop("training_rows_left_out", None)
            assert {name: found[model][name] for name in values} == pytest.approx(values, abs=1e-4, rel=1e-4)


def test_a_run_that_was_wrecked_is_worse_or_has_too_few_rows(chain, runs):
    """Only a model that knows something can be wrecked, so it is asked for the rows that it had learned."""
    if chain.start == "first stage":
        if chain.task == "context-to-lora":
            pytest.skip("No hypernetwork comes from elsewhere, and a new one knows nothing.")
        chain.go_on_from(runs.baseline(**BY_HEART), merges=True)
        runs.common["model_name"] = str(shutil.copytree(runs.common["model_name"], "pretrained"))
        Path("pretrained/trainloop.json").unlink()
    runs.train(train_path=runs.file("other.jsonl", chain.fresh), test_path=None, lr=3.0, max_steps=3, warmup_steps=0)
    table = chain.compare("--test-path", "train.jsonl", "--keep-seen-test-rows")
    found = verdicts_in(table)
    headline = next(name for name in ("reward", "kl", "perplexity", "mrr", "eval_loss") if name in found)
    assert found[headline] in ("worse", "too few rows"), table
