"""--task kto and DPO's ipo. test_every_task.py has the backends and the resume."""

import pytest
import torch
import transformers

from tests import tiny
from tests.tasks.rows import pairs, set_up, verdicts
from trainloop import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")
OPTIONS = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False, "beta": 0.05}


def assert_same_as_trl(run, trainer):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], rel=1e-4)
    found = {name.removeprefix("model."): 10 * moment for name, moment in run.tensors(1, "exp_avg").items()}
    expected = {name: weight.grad for name, weight in trainer.model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("swapped", [False, True], ids=["a baseline", "one below zero"])
def test_loss_and_gradient_are_trls_in_any_micro_batches(runs, model_folder, tmp_path, swapped, monkeypatch):
    import datasets
    import trl

    reference, policy = sorted(
        [model_folder(initializer_range=0.2), model_folder()], key=lambda f: (f == model_folder()) != swapped
    )
    rows = verdicts(6)
    settings = {"model_name": policy, "reference_model": reference, "train_path": runs.file("six.jsonl", rows)}
    settings |= {"global_batch_size": 6, "batch_size_per_device": 2, "max_grad_norm": 0, "max_steps": 1}
    run = runs.train(task="kto", test_path=None, kl_beta=0.05, **settings)
    assert (run.column("kl")[0] > 0) != swapped
    weights = {"desirable_weight": 6 / (2 * 4), "undesirable_weight": 6 / (2 * 2)}
    options = trl.KTOConfig(str(tmp_path / "trl"), per_device_train_batch_size=6, **OPTIONS, **weights)
    data = datasets.Dataset.from_list(rows)
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)  # the baseline pairs rows by their order
    assert_same_as_trl(
        run,
        trl.KTOTrainer(load(policy), load(reference), options, train_dataset=data, processing_class=tiny.tokenizer()),
    )


def test_ipo_is_trls(runs, model_folder, tmp_path):
    import datasets
    import trl

    reference, rows = model_folder(initializer_range=0.2), pairs(4)
    settings = {"reference_model": reference, "train_path": runs.file("four.jsonl", rows), "max_grad_norm": 0}
    run = runs.train(task="dpo", loss_type="ipo", kl_beta=0.05, test_path=None, max_steps=1, **settings)
    options, data = trl.DPOConfig(str(tmp_path / "trl"), loss_type="ipo", **OPTIONS), datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        load(model_folder()), load(reference), options, None, data, processing_class=tiny.tokenizer()
    )
    assert_same_as_trl(run, trainer)


def test_labels_may_be_numbers_which_lm_refuses(runs):
    rows = [row | {"label": int(row["label"])} for row in verdicts(11)]
    numbers = runs.file("numbers.jsonl", rows)
    with pytest.raises(UsageError, match=r"--task kto.*'train'.*--ignore-labels"):
        runs.train(train_path=numbers)
    assert runs.train("kept", train_path=numbers, ignore_labels=True).summary["steps"] == 3
    ratings = runs.file("ratings.jsonl", [row | {"label": index % 5} for index, row in enumerate(rows)])
    assert runs.train("ratings", train_path=ratings, as_test=True).summary["steps"] == 1

    set_up(runs, "kto")
    assert runs.train(train_path=numbers).column("train_loss_batch") == runs.baseline().column("train_loss_batch")
    with pytest.raises(UsageError, match=r"ratings.jsonl:3: its label is 2"):
        runs.train("bad", train_path=ratings)
