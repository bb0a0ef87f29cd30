"""--optimizer, an optimiser of the user's own, and the schedule wsd."""

import json

import pytest
import torch

import trainloop
from tests import large, tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA
from trainloop import UsageError
from trainloop.compat import import_bitsandbytes_offline
from trainloop.optim.optimizers import learning_rate

IDS = [[(7 * row + 3 * place) % 300 + 4 for place in range(5 + 9 * row)] for row in range(4)]
LR, DECAY, STEPS = 0.003, 0.1, 4
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes keeps smaller tensors' state in fp32


def muon(model):
    matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
    embeddings = [model.model.embed_tokens.weight, model.lm_head.weight]
    others = [{"params": embeddings, "weight_decay": DECAY}, {"params": vectors(model), "weight_decay": 0}]
    return [torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(others, LR)]


def vectors(model):
    return [weight for weight in model.parameters() if weight.dim() == 1]


def groups(model):
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    return [{"params": matrices, "weight_decay": DECAY}, {"params": vectors(model), "weight_decay": 0}]


def adamw_8bit(model):
    import_bitsandbytes_offline()
    import bitsandbytes

    return [bitsandbytes.optim.AdamW8bit(groups(model), LR)]


def nadam(groups):
    """Its state has tensors of the parameter's shape, and numbers."""
    return torch.optim.NAdam(groups, lr=LR)


OPTIMIZERS = {
    "muon": ("muon", muon),
    "adamw_8bit": ("adamw_8bit", adamw_8bit),
    "own": (nadam, lambda model: [nadam(groups(model))]),
}


@pytest.fixture
def plain_rows(runs, model_folder):
    runs.common |= {"model_name": model_folder(**WIDE), "test_path": None, "max_steps": STEPS, "max_grad_norm": 0}
    runs.common |= {"lr": LR, "weight_decay": DECAY, "lr_scheduler": "constant", "warmup_steps": 0}
    runs.common["train_path"] = runs.file("ids.jsonl", [{"input_ids": ids} for ids in IDS])
    return runs


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_equals_a_plain_loop_and_resumes_bit_for_bit(plain_rows, name):
    ours, theirs = OPTIMIZERS[name]
    model, losses = tiny.model(**WIDE), []
    optimizers = theirs(model)
    for _ in range(STEPS):
        rows = [torch.tensor([ids]) for ids in IDS]
        loss = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows) / sum(len(ids) - 1 for ids in IDS)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

    trainloop.train(**plain_rows.settings("unbroken", optimizer=ours))
    assert plain_rows["unbroken"].column("train_loss_batch") == pytest.approx(
        losses, abs=3e-3 if name == "muon" else 2e-4
    )
    assert losses[-1] < losses[0] - 0.5
    with injected("stop", [2]):
        trainloop.train(**plain_rows.settings(optimizer=ours))
    trainloop.train(**plain_rows.settings(optimizer=ours, resume=True))
    torch.testing.assert_close(plain_rows["run"].weights, plain_rows["unbroken"].weights, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [("muon", "fsdp"), ("muon", "ddp"), ("adamw_8bit", "ddp")],
)
def test_a_run_goes_on_alike_on_two_ranks(plain_rows, two_ranks, optimizer, backend):
    plain = plain_rows.baseline(optimizer=optimizer, max_steps=8)
    with injected("stop", [2]):
        plain_rows.train(optimizer=optimizer, max_steps=8)
    with injected("stop", [6]):
        two_ranks.train(plain_rows, "run", optimizer=optimizer, max_steps=8, resume=True, **BACKENDS[backend])
    run = plain_rows.train(optimizer=optimizer, max_steps=8, resume=True)
    gaps = [abs(a - b) for a, b in zip(run.column("train_loss_batch"), plain.column("train_loss_batch"), strict=True)]
    assert max(gaps) < (2e-3 if optimizer == "muon" else 1e-4)


def test_what_cannot_work_is_refused(runs):
    for settings, message in [
        ({"optimizer": "muon", "ds_config": "zero2"}, "DeepSpeed"),
        ({"optimizer": "adamw_8bit", "fsdp": True}, "cannot shard"),
        ({"optimizer": "moun"}, "Did you mean muon"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups, lr=0.5)}, "Give it to train"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups[0]["params"]), "lr": 0.5}, "Keep the groups"),
        ({"optimizer": lambda groups: torch.optim.AdamW(groups, lr=1e-3), "lr": None}, "an lr= too"),
        ({"optimizer": torch.optim.AdamW, "adam_eps": 0.1}, "does not reach"),
    ]:
        with pytest.raises(UsageError, match=message):
            trainloop.train(**runs.settings(lora_config=LORA, **settings))
    trainloop.train(**runs.settings(optimizer=torch.optim.SGD, max_steps=1))
    with pytest.raises(UsageError, match="another optimiser"):
        trainloop.train(**runs.settings(optimizer=torch.optim.Adagrad, max_steps=2, resume=True))


def test_wsd_is_flat_until_a_late_decay():
    rates = [learning_rate(step, 20, 1.0, warmup_steps=2, lr_scheduler="wsd") for step in range(1, 21)]
    assert rates == pytest.approx([0.5, *[1] * 15, 0.8, 0.6, 0.4, 0.2])


@pytest.mark.slow
def test_full_tuning_of_7b_plans_on_80_gib_only_with_8_bit_state(command, tmp_path):
    flags = ["--model-name", large.save_config(tmp_path, "llama-7b"), "--plan-for", "gpu", "--memory-limit", 85]
    plans = [
        json.loads(command("check", *flags, "--num-devices", 1, "--optimizer", name, "--json"))["plan"]["single"]
        for name in ("adamw", "adamw_8bit")
    ]
    assert [plan["fits"] for plan in plans] == [False, True]
    assert plans[0]["peak_gb"] - plans[1]["peak_gb"] == pytest.approx(6.74 * (8 - 2), abs=2)  # one has tiles
