"""Packed rows for models with recurrent layers."""

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests import tiny
from tests.models.test_fast_path import FAST, gradients, own_logprobs, rows, score
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop.data.example import Tokens
from trainloop.models.fast import recurrent
from trainloop.models.fast.self_check import choose_fast_path

PACKING = frozenset({"packing", "chunked_head"})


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
    monkeypatch.setattr(recurrent, "row_by_row", lambda forward, pack, lengths: forward(pack))
    assert choose_fast_path(tiny.model("qwen3_5_text"), 64, PACKING).fast_path.layout == "padded"


@pytest.mark.parametrize("convolution_leaks", [False, True])
def test_kernels_get_the_rows_boundaries_and_are_left_out_if_they_ignore_them(monkeypatch, convolution_leaks):
    """The real ones need a GPU. These take the same arguments."""
    convolve, scan, packs = modeling_qwen3_5.causal_conv1d_fn, modeling_qwen3_5.torch_chunk_gated_delta_rule, []

    def convolution(x, *arguments, seq_idx=None, activation=None, **_):
        lengths = x.shape[2] if seq_idx is None or convolution_leaks else seq_idx[0].bincount().tolist()
        return torch.cat([convolve(row, *arguments, activation=activation) for row in x.split(lengths, 2)], 2)

    def delta_rule(query, key, value, g, beta, cu_seqlens=None, **_):
        lengths = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        packs.append(len(lengths))
        by_row = zip(*(tensor.split(lengths, 1) for tensor in (query, key, value, g, beta)), strict=True)
        return torch.cat([scan(*row, use_qk_l2norm_in_kernel=True)[0] for row in by_row], 1), None

    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", convolution)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", delta_rule)
    model = tiny.model("qwen3_5_text")
    fast_path = choose_fast_path(model, 64, PACKING | {"recurrent_kernels"}).fast_path
    assert fast_path == (FAST if convolution_leaks else FAST.adding("recurrent_kernels"))
    packs.clear()
    with torch.autocast("cpu", torch.bfloat16):
        score(model, fast_path, rows(30, 2, 9))
    assert packs == ([1, 1, 1] if convolution_leaks else [3])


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
