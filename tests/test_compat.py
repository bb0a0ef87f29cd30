"""Each patch of another library, against the installed version of that library."""

import torch

from tests import tiny
from trainloop import compat


def test_varlen_attention():
    """The kernel itself needs CUDA; on the meta device torch still checks the arguments and gives the shape."""
    query, key = torch.empty(10, 4, 8, device="meta"), torch.empty(10, 2, 8, device="meta")
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    attended = compat.varlen_attention(query, key, key, bounds, bounds, 6, 6, scale=0.5, window_size=(-1, 0))
    assert attended.shape == (10, 4, 8)


def test_enable_activation_checkpointing(recwarn):
    model = tiny.model().train().requires_grad_(False)
    trained = model.model.layers[0].mlp.up_proj.weight.requires_grad_()
    compat.enable_activation_checkpointing(model)
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model(torch.tensor([[5, 6, 7]]), use_cache=False).logits.sum().backward()
    assert len(calls) == 2 and trained.grad.any()
    assert not [warning for warning in recwarn if warning.category is FutureWarning]
