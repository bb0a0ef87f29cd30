"""The Triton kernel, where Triton is installed. Without a GPU, set TRITON_INTERPRET=1 to run it on the CPU."""

import os

import pytest
import torch

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="needs a GPU"),
]


@pytest.mark.parametrize(("vocabulary", "scale", "cap"), [(11, 1.0, None), (9001, 0.5, 2.0)])
def test_it_gives_autograds_log_probabilities_and_slopes(vocabulary, scale, cap):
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
