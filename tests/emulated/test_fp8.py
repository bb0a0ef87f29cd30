"""--mx fp8 with torchao's own layers, whose products it emulates on a CPU."""

import accelerate
import pytest
import torch
from accelerate.utils import AORecipeKwargs

from tests.runs import LORA
from trainloop import TrainingError
from trainloop.parallel.engines.base import Engine


@pytest.fixture(autouse=True)
def emulating(monkeypatch):
    from torchao.float8 import Float8LinearConfig

    def emulated(**options):
        return Float8LinearConfig(**options, emulate=True)

    monkeypatch.setattr("torchao.float8.Float8LinearConfig", emulated)
    monkeypatch.setattr("trainloop.training.run.check_precision", lambda *_: None)
    monkeypatch.setattr(accelerate.state, "check_cuda_fp8_capability", lambda: True, raising=False)


@pytest.mark.parametrize("lora", [None, LORA | {"r": 16}], ids=["full", "lora"])
def test_every_weight_trains(runs, lora):
    run = runs.train(mx="fp8", lora_config=lora, save_steps=2, test_path=None)
    before, after = run.tensors(2, "weight"), run.tensors(3, "weight")
    assert before and [name for name in before if torch.equal(before[name], after[name])] == []
    plain = runs.train("plain", mx="bf16", lora_config=lora, test_path=None).column("train_loss_batch")
    assert run.column("train_loss_batch") == pytest.approx(plain, rel=0.02)
    assert run.column("train_loss_batch") != plain


def test_weights_that_a_library_has_replaced_are_noticed(runs, monkeypatch):
    monkeypatch.setattr(Engine, "_kwargs_handlers", lambda self: [AORecipeKwargs()])
    with pytest.raises(TrainingError, match=r"does not hold exactly .* lacks .*k_proj"):
        runs.train(mx="fp8")
