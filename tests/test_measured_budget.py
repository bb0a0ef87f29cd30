"""A GPU's budget, measured here on the CPU by counting the bytes of live tensors."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.runs import LORA, assert_same_run
from trainloop.models.memory import model as memory_model
from trainloop.models.memory.budget import Budget
from trainloop.tasks.lm.task import LanguageModelling
from trainloop.training import measured_budget
from trainloop.training.loop import Trainer

DEVICE = memory_model.DeviceKind(2048, 512, runtime_bytes=0, fragmentation=1, tight_fragmentation=1)
ROWS = [{"text": f"{number} " + "the cat sat on a mat " * (10 + number % 6)} for number in range(64)]


class Bytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def held_and_peak_bytes(work):
    with Bytes() as counted:
        work()
    return 0, counted.peak


@pytest.fixture
def measured(runs, monkeypatch):
    """Trains from a planned budget that is wrong. Returns the budget that was used, and the run's peak by its limit."""
    runs.common |= {"train_path": runs.file("rows.jsonl", ROWS), "test_path": None, "lora_config": LORA}
    runs.common |= {"global_batch_size": 32, "batch_size_per_device": 32}
    plain, train, found = runs.baseline(), Trainer.train, {}

    def measuring_first(self):
        assert measured_budget.can_measure(self)
        measured_budget.measure_budget(self)
        found["peak"] = held_and_peak_bytes(lambda: found.update(status=train(self)))[1]
        found["budget"] = self.batcher.budget
        return found["status"]

    def run(planned, limit, **settings):
        monkeypatch.setattr(memory_model.MemoryModel, "budget", lambda *_: planned)
        assert_same_run(runs.train(memory_limit=limit, overwrite=True, **settings), plain)
        return found["budget"], found["peak"] / (1e9 * limit)

    monkeypatch.setitem(memory_model.DEVICE_KINDS, "cpu", DEVICE)
    monkeypatch.setattr(measured_budget, "held_and_peak_bytes", held_and_peak_bytes)
    monkeypatch.setattr(Trainer, "train", measuring_first)
    return run


@pytest.mark.parametrize("planned", [512, 2048])
def test_a_budget_that_is_too_small_or_too_large_ends_near_the_limit(measured, planned):
    budget, peak = measured(Budget(planned, planned), limit=0.012)
    assert 512 < budget.tokens < 2048 and budget.share_to_recompute(budget.tokens) == 0
    assert 0.5 < peak <= 0.92


@pytest.mark.slow
def test_what_a_tasks_own_loss_takes_counts(measured, monkeypatch):
    forward = LanguageModelling.forward

    def with_a_large_loss(self, batch):
        sums = forward(self, batch)
        ballast = sums["loss"].expand(len(batch[0].targets), 1000).sin().sin()
        return sums | {"loss": sums["loss"] + 0 * ballast.sum()}

    plain, _ = measured(Budget(2048, 2048), limit=0.012)
    monkeypatch.setattr(LanguageModelling, "forward", with_a_large_loss)
    budget, peak = measured(Budget(2048, 2048), limit=0.012)
    assert budget.tokens < 0.8 * plain.tokens and peak <= 0.92


def test_a_users_budget_stays_and_layers_are_recomputed_instead(measured):
    budget, peak = measured(Budget(2048, 2048), limit=0.011, token_budget=2048)
    assert budget.tokens == 2048 and budget.share_to_recompute(2048) > 0 and peak <= 0.92
