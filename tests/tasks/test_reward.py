"""--task reward, against TRL's RewardTrainer, and as a reward of --task grpo."""

import json

import datasets
import pytest
import torch
import transformers

from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, assert_same_run, planned
from tests.tasks.rows import pairs, said, set_up
from trainloop import UsageError
from trainloop.config.flags import config_from_dict
from trainloop.models.device_setup import DeviceSetup
from trainloop.tasks.grpo.rewards import Group
from trainloop.tasks.reward import RewardModel
from trainloop.tasks.snapshots import open_model


def with_head(folder, pad_token, **sizes):
    config = tiny.model(**sizes).config
    config.num_labels = 1
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = pad_token
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("chat", "pad_token"), [(True, "<|im_end|>"), (False, None), pytest.param(False, "<s>", marks=pytest.mark.slow)]
)
def test_loss_and_gradient_are_trls(runs, tmp_path, chat, pad_token):
    trl = pytest.importorskip("trl")
    folder = with_head(tmp_path / "start", pad_token)
    rows = [row | {"margin": index / 4} for index, row in enumerate(pairs(4, chat=chat))]
    set_up(runs, "reward", model_name=folder, train_path=runs.file("four.jsonl", rows), max_grad_norm=0)
    run = runs.train()

    arguments = trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = trl.RewardTrainer(folder, arguments, train_dataset=datasets.Dataset.from_list(rows))
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], rel=1e-5)
    expected = {f"model.{name}": parameter.grad / 10 for name, parameter in trainer.model.named_parameters()}
    torch.testing.assert_close(run.tensors(1, "exp_avg"), expected, atol=1e-6, rtol=1e-3)


def test_the_prompt_is_computed_once(runs):
    row = {"prompt": " the cat sat" * 20, "chosen": " yes yes", "rejected": " no"}
    task, data = planned(config_from_dict(set_up(runs, "reward").settings(train_path=runs.file("a.jsonl", [row]))))
    task.load(DeviceSetup(), data)
    embedded = []
    task.classifier.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: embedded.append(ids[0].numel())
    )
    task(task.collate(data.train.fetch([0])))
    assert embedded == [len(task.classifier.tokenizer.encode(row["prompt"] + row["chosen"] + row["rejected"]))]


def test_a_judge_gives_the_scores_of_plain_transformers(runs):
    run = set_up(runs, "reward").baseline()
    judge = RewardModel(open_model(str(run.path), None, False), None)
    judge.load(torch.device("cpu"), "no")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    prompt, texts = "the cat sat " * 9, ["yes", "", "no no a dog"]
    chats = [said("user", prompt) + said("assistant", text) for text in texts]
    expected = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0].tolist()
    assert judge(said("user", prompt), {}, texts) == judge(prompt, {}, texts) == pytest.approx(expected, abs=1e-5)


def test_a_judge_reads_a_whole_prompt_or_gives_no_reward(tmp_path):
    folder = with_head(tmp_path / "judge", None, max_position_embeddings=700)
    judge = RewardModel(open_model(folder, None, False), None)
    judge.load(torch.device("cpu"), "no")
    cat, dog = ("red" + start * 50 + " sat" * 550 for start in (" cat", " dog"))
    assert judge(cat, {}, ["yes"]) != judge(dog, {}, ["yes"])
    assert judge(cat * 2, {}, ["yes", "no"]) == [None, None]


def test_a_judge_sees_the_system_prompt_and_the_history_of_its_row(runs):
    run = set_up(runs, "reward").baseline()
    row = {"prompt": "the cat", "system": "a dog", "history": [["sat", "yes"]]}
    settings = set_up(runs, "grpo", reward=[str(run.path)]).settings(train_path=runs.file("a.jsonl", [row]))
    task, data = planned(config_from_dict(settings))
    task.load(DeviceSetup(), data)
    (example,) = data.train.fetch([0])

    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    chat = said("system", "a dog") + said("user", "sat") + said("assistant", "yes") + said("user", "the cat")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    expected = model(**tokenizer.apply_chat_template(chat + said("assistant", "no"), return_tensors="pt")).logits.item()
    scores = task.rewards([Group("a.jsonl", example.extra, ["no"], [[]])], 0)
    assert scores == [{"model": [pytest.approx(expected, abs=1e-5)]}]


@pytest.mark.slow
def test_grpo_raises_a_reward_models_score(runs, command, tmp_path):
    rewarder = set_up(runs, "reward").baseline()
    set_up(runs, "grpo", reward=[str(rewarder.path)], max_steps=12, lr=1e-2, global_batch_size=11, num_generations=8)
    assert "no weights are loaded" in command("check", *runs.flags())
    with injected("stop", [2]):
        runs.train()
    with pytest.raises(UsageError, match="rewards"):
        runs.train(resume=True, reward=[with_head(tmp_path / "other", None)])
    run = runs.train(resume=True)
    rewards = run.column("reward")
    assert min(rewards[-3:]) > max(rewards[:2])
    assert json.loads((run.model / "trainloop.json").read_text())["settings"]["reward"] == [
        f"model:{rewarder.path.name}"
    ]
    with pytest.raises(UsageError, match="has no head with one score"):
        runs.train("wrong", reward=[runs.common["model_name"]])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "zero3", "fsdp"])
def test_two_ranks_get_the_same_rewards(runs, two_ranks, backend):
    set_up(runs, "grpo", reward=[str(set_up(runs, "reward").baseline().path)], lr=1e-4)
    assert_same_run(two_ranks.train(runs, "run", **BACKENDS[backend]), runs.baseline())
