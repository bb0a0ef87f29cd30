"""The Triton kernel: on a GPU, or else in Triton's interpreter."""

import sys

import pytest
import torch

from tests import tiny
from tests.models.test_fast_path import gradients, own_logprobs, rows, score
from trainloop.models.fast.path import FastPath

if sys.platform != "linux":
    pytest.skip("Triton is built for Linux only", allow_module_level=True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(("vocabulary", "scale", "cap"), [(11, 1.0, None), (9001, 0.5, 2.0)])
def test_it_gives_autograds_log_probabilities_and_gradients(vocabulary, scale, cap):
    from trainloop.models.fast.softmax_kernel import score_in_place

    torch.manual_seed(0)
    raw = (3 * torch.randn(3, vocabulary, device=DEVICE)).requires_grad_()
    targets, weights = (
        torch.tensor([0, 7, vocabulary - 1], device=DEVICE),
        torch.tensor([1.0, -2.0, 0.5], device=DEVICE),
    )
    logits = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    (weights * losses).sum().backward()

    overwritten = raw.detach().clone()
    torch.testing.assert_close(score_in_place(overwritten, targets, scale, cap, False, None), -losses)
    assert torch.equal(overwritten, raw)
    torch.testing.assert_close(score_in_place(overwritten, targets, scale, cap, True, weights), -losses)
    torch.testing.assert_close(overwritten * scale, raw.grad)


@pytest.mark.skipif(DEVICE == "cuda", reason="test_cuda.py has whole runs")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_head_gives_the_models_own_gradients_through_it(family):
    model, sequences = tiny.model(family), rows(7, 4)
    model.set_attn_implementation("eager")
    weights = torch.randn(9)
    expected = gradients(model, own_logprobs(model, sequences) @ weights)
    found = score(model, FastPath("packed", True, frozenset({"fused_softmax"})), sequences)
    torch.testing.assert_close(gradients(model, found.logprobs @ weights), expected, atol=1e-4, rtol=1e-4)
