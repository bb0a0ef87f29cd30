"""Tiles and offloading, for rows that do not fit although every layer is recomputed."""

import tempfile
import weakref
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop import compat
from trainloop.data.example import Tokens
from trainloop.errors import TrainingError
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.memory import long_rows
from trainloop.tasks.lm import LanguageModelling

TOO_LITTLE = {"memory_limit": 0.001}


@pytest.mark.parametrize("family", mostly_slow(["llama", "gpt2", "qwen3_moe", "bloom"], "llama"))
def test_a_memory_saving_run_is_the_same_run_and_says_what_it_would_need(runs, model_folder, family, capsys):
    run = runs.train(model_name=model_folder(family), **TOO_LITTLE)
    assert all(name in run.summary["route"] for name in long_rows.MEMORY_SAVERS)
    assert "and --memory-limit is 0.001 GB" in capsys.readouterr().err
    plain = runs.baseline(model_name=model_folder(family))
    assert not any(name in plain.summary["route"] for name in long_rows.MEMORY_SAVERS)
    assert_same_run(run, plain)


def test_a_row_that_does_not_fit_although_it_is_recomputed_turns_them_on_for_good(runs, monkeypatch, capsys):
    plain, forward = runs.baseline(), LanguageModelling.forward

    def needs_tiles_for_long_rows(self, batch):
        tokens = batch[0].inputs["input_ids"].numel()
        if 50 < tokens <= getattr(self.model.model.layers[0].mlp, "tiled_above", tokens):
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(LanguageModelling, "forward", needs_tiles_for_long_rows)
    with injected("stop", [2]):
        runs.train()
    assert "Going on with tiles" in capsys.readouterr().err
    run = runs.train(resume=True)
    assert "tiled_mlp" in run.summary["route"] and "Going on with tiles" not in capsys.readouterr().err
    assert_same_run(run, plain)


@pytest.mark.slow
@pytest.mark.parametrize("ranks_per_row", [1, 2])
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_every_backend_saves_memory_and_trains_as_one_plain_process(runs, two_ranks, backend, ranks_per_row):
    settings = {"lora_config": LORA, "max_steps": 1}
    run = two_ranks.train(runs, "run", sequence_parallel=ranks_per_row, **TOO_LITTLE, **settings, **BACKENDS[backend])
    assert "tiled_mlp" in run.summary["route"]
    assert_same_run(run, runs.baseline(**settings))


@pytest.mark.no_shortcuts
def test_a_technique_can_be_switched_off_and_a_wrong_one_is_dropped(runs, monkeypatch, capsys):
    monkeypatch.setattr("trainloop.models.fast.kernels.in_tiles", lambda mlp, hidden: mlp(hidden).flip(1))
    route = runs.train(as_test=True, without=["offloading"], **TOO_LITTLE).summary["route"]
    assert "offloading" not in route and "tiled_mlp" not in route
    assert "tiled_mlp is left out" in capsys.readouterr().err


@pytest.mark.parametrize(("length", "is_tiled"), [(40, False), (80, True)])
def test_only_long_micro_batches_are_tiled_and_keep_no_layers_input(length, is_tiled):
    model = tiny.model(num_hidden_layers=4).train()
    compat.enable_activation_checkpointing(model)
    scorer = Scorer(model, FastPath("packed", True))
    scorer.save_memory_with(long_rows.MEMORY_SAVERS, above=50)
    inputs, widths = [], set()
    for layer in model.model.layers[1:]:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, args: widths.add(args[0].shape[1]))
    scores = scorer(scorer.collate([Tokens([5] * (length + 1), [True] * (length + 1))]))
    assert [storage() is None for storage in inputs] == [is_tiled] * 3
    assert widths == {length // long_rows.TILES if is_tiled else length}
    scores.total.backward()
    assert model.model.embed_tokens.weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", [long_rows._OnDisk, long_rows._OnHost])
def test_an_offloaded_tensor_comes_back_bit_for_bit(place, dtype, monkeypatch):
    monkeypatch.setattr(long_rows, "PIECE_BYTES", 16)
    tensor = torch.randn(1, 7, 5, dtype=dtype).transpose(1, 2)
    assert torch.equal(place(tensor).load(), tensor)


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(TrainingError, match=r"No space left on device.*TMPDIR"):
        long_rows._OnDisk(torch.zeros(1, 2, 3))


@pytest.mark.slow
def test_a_limit_makes_a_cpu_hand_its_memory_back(runs, monkeypatch):
    calls = []
    monkeypatch.setattr("trainloop.parallel.engines.base.return_freed_memory", lambda: calls.append(1))
    route = runs.train(as_test=True, memory_limit=8).summary["route"]
    assert calls and "offloading" not in route
