"""The kinds of attention that GPUs run, as far as a CPU can run them."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests import tiny
from tests.models.test_fast_path import gradients, own_logprobs, rows, score
from trainloop import compat
from trainloop.data.example import Tokens
from trainloop.models.check import self_check
from trainloop.models.check.compare import problem_in
from trainloop.models.check.kernels import check_varlen, head_widths
from trainloop.models.fast import kernels
from trainloop.models.fast.path import TECHNIQUES, FastPath


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])  # plain, with a window, and with capped scores
def test_attention_in_groups_is_the_models_own(family):
    model, (opening, *others) = tiny.model(family), rows(40, 3, 2, 33, 70, 9, 31)
    model.set_attn_implementation("eager")
    sequences = others + [Tokens(opening.ids + row.ids, [True] * (40 + len(row))) for row in others[:4]]
    expected = own_logprobs(model, sequences)
    weights = torch.randn(len(expected)) / 100
    expected_gradients = gradients(model, expected @ weights)
    found = score(model, FastPath("packed", True, frozenset({"grouped_attention", "shared_prefixes"})), sequences)
    torch.testing.assert_close(found.logprobs, expected)
    torch.testing.assert_close(gradients(model, found.logprobs @ weights), expected_gradients)


def flash_stand_in(window_error=0, aligns_with_the_end=True):
    """What torch documents of its CUDA kernel, with all of bf16's rounding."""

    def attend(query, key, value, query_bounds, key_bounds, *_, scale, window_size):
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        parts = []
        for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
            q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
            behind = torch.arange(len(q))[:, None] + aligns_with_the_end * (len(k) - len(q)) - torch.arange(len(k))
            hidden = (behind < 0) | (window_size[0] >= 0) & (behind > window_size[0] + window_error)
            scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
            parts.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
        return torch.cat(parts)

    return attend


def test_the_check_of_the_variable_length_kernel_tells_rounding_from_faults(monkeypatch):
    def problem(tolerance=None, **faults):
        monkeypatch.setattr(compat, "varlen_attention", flash_stand_in(**faults))
        monkeypatch.setattr("trainloop.models.check.kernels.KERNEL_TOLERANCE", tolerance)
        return problem_in(check_varlen, [64, 256], torch.device("cpu"), torch.bfloat16)

    assert problem(tolerance=0.01) is None
    assert "off by" in problem(tolerance=0.15, window_error=1)
    assert "off by" in problem(tolerance=0.15, aligns_with_the_end=False)


@pytest.mark.parametrize(
    ("family", "shape", "widths"),
    [
        ("qwen2", {"hidden_size": 384}, [96]),
        ("gpt_neox", {"hidden_size": 320}, [80]),
        ("falcon_h1", {"head_dim": 128}, [128]),  # not its Mamba heads'
        ("llama", {"head_dim": 512}, []),  # the kernel does not get these
    ],
)
def test_the_widths_to_check_are_those_of_the_models_attention(family, shape, widths):
    assert head_widths(tiny.model(family, **shape)) == widths


def test_the_check_notices_a_kernel_that_fails_at_one_width(monkeypatch):
    def attend(query, *args, **options):
        return flash_stand_in(window_error=query.shape[-1] == 256)(query, *args, **options)

    monkeypatch.setattr(compat, "varlen_attention", attend)
    assert "width 256" in problem_in(check_varlen, [64, 256], torch.device("cpu"), torch.float16)


def test_a_kernel_that_cannot_run_is_dropped_alone(runs, monkeypatch, capsys, tmp_path):
    """The CPU plays a GPU's part in the choice of kernels."""
    monkeypatch.setattr(compat, "varlen_attention", None)
    monkeypatch.setattr(self_check, "_is_on_gpu", lambda setup: True)
    for name in ("varlen", "grouped_attention"):
        monkeypatch.setitem(TECHNIQUES, name, replace(TECHNIQUES[name], applies=lambda run: True))
    route = runs.train(max_steps=1, cache_dir=tmp_path / "cache").summary["route"]
    assert "grouped_attention" in route and "varlen" not in route
    assert capsys.readouterr().err.count("variable-length attention kernel is left out") == 1


@pytest.mark.parametrize("gain", [torch.bfloat16, torch.float32])
def test_the_norm_for_gpus_gives_the_type_and_the_values_of_the_models_own(gain):
    norm, x = tiny.model().model.norm.to(gain), torch.randn(5, 32).bfloat16()
    torch.nn.init.normal_(norm.weight)
    with torch.autocast("cpu", torch.bfloat16):
        found = kernels.torchs_fused_norm(x, norm.weight, norm.variance_epsilon)
        torch.testing.assert_close(found, norm(x), atol=0, rtol=2**-6)
