"""Packed rows for models with recurrent layers. tests/emulated/test_delta_rule.py runs the real kernels."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.models.test_fast_path import FAST, checked_path, gradients, own_logprobs, rows, score
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop import UsageError
from trainloop.data.example import Tokens
from trainloop.models.check.kernels import recurrent_problems
from trainloop.models.fast import recurrent
from trainloop.models.fast.recurrent import refuse_faulty_fla
from trainloop.models.miniature import randomise


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "falcon_h1"])
@pytest.mark.parametrize("shared", [False, True], ids=["apart", "shared prefixes"])
def test_a_pack_gives_each_row_what_it_gets_alone(family, shared):
    model, sequences = tiny.model(family), rows(150, 2, 9, 70)
    sequences += [Tokens(ids, [True] * len(ids)) for ids in ([*sequences[0].ids[:90], 7, 8], sequences[0].ids[:40])]
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected.mean())
    scores = score(model, FAST.adding("shared_prefixes") if shared else FAST, sequences)
    torch.testing.assert_close(scores.logprobs, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, scores.logprobs.mean()), expected_gradients, atol=1e-5, rtol=1e-3)


def test_the_check_notices_a_state_that_leaks(monkeypatch):
    monkeypatch.setattr(recurrent, "row_by_row", lambda forward, pack, whole: forward(pack))
    assert checked_path(tiny.model("qwen3_5_text")).layout == "padded"


@pytest.mark.parametrize(
    ("family", "fla", "triton", "capability", "message"),
    [
        ("qwen3_5_text", "0.6.0", "3.7.0", (9, 0), "wrong gradients"),
        ("qwen3_5_text", "0.5.1", "3.7.1", (8, 9), "0.6 or later"),
        ("qwen3_5_text", "0.10.0", "3.7.1", (9, 0), None),
        ("qwen3_5_text", "0.6.0", "3.6.0", (8, 9), None),
        ("falcon_h1", "0.5.1", "3.6.0", (9, 0), None),
    ],
)
def test_faulty_versions_are_refused_where_they_would_run(monkeypatch, family, fla, triton, capability, message):
    model = tiny.model(family)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__=fla))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with pytest.raises(UsageError, match=message) if message else nullcontext():
        refuse_faulty_fla(model, torch.device("cuda"))


def test_layers_that_cannot_run_on_a_cpu_get_no_unchecked_pack(monkeypatch):
    model = tiny.model("qwen3_5_text")
    monkeypatch.setattr(type(recurrent.recurrent_layers(model)[0]), "forward", None)
    assert list(recurrent_problems(model, torch.device("cpu"), torch.bfloat16, packed=True)) == ["recurrent_kernels"]


def test_rounding_to_bf16_passes_the_check_at_a_real_head_width():
    model = tiny.model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    randomise(model)
    assert recurrent_problems(model, torch.device("cpu"), torch.bfloat16, packed=False) == {}


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "fsdp"))
def test_two_ranks_train_a_hybrid_as_one_does(runs, two_ranks, model_folder, backend):
    settings = {"model_name": model_folder("qwen3_5_text"), "lora_config": LORA}
    run = two_ranks.train(runs, "run", **settings, **BACKENDS[backend])
    assert run.summary["route"].startswith("padded" if backend == "zero3" else "packed")
    assert_same_run(run, runs.baseline(**settings, no_fast_path=True))


@pytest.mark.slow
def test_a_plan_for_a_gpu_names_the_path_and_the_missing_kernels(runs, model_folder, command):
    flags = runs.flags(model_name=model_folder("qwen3_5_text"), mx="bf16")
    plan = command("check", *flags, "--plan-for", "gpu", "--memory-limit", 24)
    assert "packed rows" in plan and "pip install causal-conv1d flash-linear-attention" in plan


@pytest.mark.slow
def test_mambas_training_kernel_does_not_pass_over_a_packed_projection(runs, model_folder, monkeypatch):
    """It needs a GPU, and would multiply by the projection's weight itself."""
    given = []

    def kernel(*_, outproj_weight, **options):
        given.append(outproj_weight.dtype)

    monkeypatch.setattr("transformers.models.falcon_h1.modeling_falcon_h1.mamba2_split_conv1d_scan_combined", kernel)
    runs.train("full", model_name=model_folder("falcon_h1"), max_steps=1)
    runs.train("packed", model_name=model_folder("falcon_h1"), max_steps=1, load_in_4bit=True)
    assert set(given) == {torch.float32}
