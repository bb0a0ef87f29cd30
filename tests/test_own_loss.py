"""`loss=`, `--loss`, and subclasses of the built-in lm task."""

import math

import pytest
import torch
import yaml

import trainloop
from tests import reference, tiny
from tests.runs import LORA, assert_same_run, first_are_quick
from tests.tasks.rows import said
from trainloop import UsageError
from trainloop.tasks.own_loss import check_loss

FOCAL = f"{__name__}:focal"


def focal(scores):
    return -((1 - scores.logprobs.exp()) ** 2 * scores.logprobs).sum()


def doubled(scores):
    return -2 * scores.total


class Focal(trainloop.LanguageModelling):
    def loss(self, scores):
        return focal(scores)


class Unchanged(trainloop.LanguageModelling):
    pass


class OwnForward(trainloop.LanguageModelling):
    def forward(self, batch):
        return {"loss": doubled(self.score(batch))}


class WithPenalty(trainloop.LanguageModelling):
    def forward(self, batch):
        sums = super().forward(batch)
        sums["loss"] *= 2
        return sums


@pytest.mark.parametrize("lora", first_are_quick(1, [None, LORA]), ids=["full", "lora"])
def test_a_focal_loss_trains_as_in_plain_pytorch_and_is_evaluated_by_perplexity(runs, command, lora):
    run, common = runs.train(loss=focal, max_steps=4, lora_config=lora), runs.common
    losses, norms, _ = reference.train(common["model_name"], common["train_path"], 4, lora=lora, gamma=2)
    assert run.column("train_loss_batch") == pytest.approx(losses, rel=1e-5)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert run.column("cross_entropy")[0] > losses[0]
    perplexity = math.exp(reference.eval_loss(run.model, common["test_path"]))
    assert run.summary["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    assert "perplexity" in command("evaluate", run.path)


def test_a_flag_and_a_subclass_give_that_run_too_on_any_row_format(runs, command):
    rows = [{"messages": said("user", "a cat") + said("assistant", "yes")}, {"text": "the dog ran"}]
    runs.common["train_path"] = runs.file("mixed.jsonl", rows)
    run = runs.train(loss=focal)
    assert "--loss" not in command("finetune", *runs.flags("flag", loss=FOCAL)).partition("Next:")[2]
    assert_same_run(runs["flag"], run, tolerance=0)
    assert_same_run(runs.train("subclass", task=Focal), run, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"fsdp": True}, {"ds_config": "zero3"}, {"sequence_parallel": 2}], ids=str)
def test_it_is_the_same_run_on_two_ranks(runs, two_ranks, backend):
    assert_same_run(two_ranks.train(runs, "run", loss=FOCAL, **backend), runs.baseline(loss=FOCAL))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda scores: -scores.logprobs.mean(), "no sum.*not .mean"),
        (lambda scores: -scores.logprobs.min(), "no sum"),
        (lambda scores: -scores.logprobs, r"tensor of shape \(\d+,\)"),
        (lambda scores: 1.0, "returns a float"),
        (lambda scores: -scores.total.detach(), "no gradient"),
        (lambda scores: scores.logprobs.log().sum(), "is nan"),
        ("focal", "file.py:function"),
        ([focal, doubled], "one function"),
    ],
)
def test_a_wrong_loss_is_refused(runs, loss, message):
    with pytest.raises(UsageError, match=message):
        runs.train(loss=loss)


def test_a_loss_may_be_random_or_weigh_whole_sequences(runs):
    def by_sequence(scores):
        means = scores.per_sequence(scores.logprobs) / torch.tensor(scores.label_counts)
        return -means.sum()

    for name, loss in {
        "rows": by_sequence,
        "random": lambda scores: -torch.dropout(scores.logprobs, 0.5, True).sum(),
    }.items():
        assert runs.train(name, loss=loss, as_test=True).summary["status"] == "completed"


def test_a_resume_knows_a_loss_by_its_values(runs):
    runs.train(loss=lambda scores: focal(scores), max_steps=1)
    for other in (lambda scores: doubled(scores), None):
        with pytest.raises(UsageError, match="the loss changed"):
            runs.train(loss=other, max_steps=2, resume=True)
    assert runs.train(loss=FOCAL, max_steps=2, resume=True).summary["steps"] == 2


def test_the_made_up_scores_are_as_many_and_as_varied_as_a_batch():
    def below(probability):
        return lambda scores: -(scores.logprobs * (scores.logprobs.exp() < probability)).sum()

    assert len({check_loss(below(probability), "cpu") for probability in (0.5, 0.8, 0.9)}) == 3
    with pytest.raises(UsageError, match="no sum"):
        check_loss(lambda scores: (-scores.logprobs).sort().values[-256:].sum(), "cpu")


def test_a_checkpoint_that_names_no_loss_was_trained_on_cross_entropy(runs):
    runs.train(max_steps=1).remove_from_manifests("identity", "loss")
    with pytest.raises(UsageError, match="the loss changed"):
        runs.train(loss=focal, max_steps=2, resume=True)
    assert runs.train(max_steps=2, resume=True).summary["steps"] == 2


def test_a_subclass_has_the_defaults_of_lm(runs):
    defaults = {"lr": None, "global_batch_size": None, "lora": True}
    run, built_in = runs.train(task=Unchanged, **defaults), runs.baseline(**defaults)
    assert_same_run(run, built_in, tolerance=0)
    assert run.summary["perplexity"] == built_in.summary["perplexity"]
    assert yaml.safe_load((run.path / "config.yaml").read_text())["task"].endswith("Unchanged")


def test_another_loss_is_never_reported_as_a_perplexity(runs):
    run = runs.train(task=OwnForward, as_test=True)
    assert "perplexity" not in run.summary
    run = runs.train("added", task=WithPenalty, as_test=True)
    assert math.log(run.summary["perplexity"]) == pytest.approx(run.summary["eval_loss"] / 2)


class AlwaysYes(trainloop.LanguageModelling):
    def encode(self, row):
        row["completion"] += " yes"
        return super().encode(row)


def test_metrics_expect_what_a_subclass_trains_on(runs):
    rows = [{"prompt": row["prompt"], "completion": " a"} for row in tiny.rows(12)]
    rewritten = [row | {"completion": " a yes"} for row in rows]
    settings = {"metrics": ["exact_match"], "max_steps": 20, "lr": 1e-2, "train_path": None, "test_path": None}
    run = runs.train(task=AlwaysYes, train_data=rows[:8], test_data=rows[8:], **settings)
    expected = runs.train("plain", train_data=rewritten[:8], test_data=rewritten[8:], **settings)
    assert run.summary["exact_match"] == expected.summary["exact_match"] > 0
