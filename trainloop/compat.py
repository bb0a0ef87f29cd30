"""Every patch of another library, and every use of a name that it keeps private or has changed, each with its reason.

Look here first when raising a bound in setup.cfg. tests/test_compat.py has a test for each function.
Libraries are imported inside the functions, because most runs need only a few of them.
"""

import inspect
from typing import Any

from torch import Tensor

# torch


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """torch's `varlen_attn`, for (tokens, heads, width) tensors whose keys may have fewer heads than the queries.

    torch 2.11 has no `enable_gqa`, so there the keys and values are repeated for each query head.
    """
    from torch.nn.attention.varlen import varlen_attn

    queries_per_key = query.shape[1] // key.shape[1]
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = queries_per_key > 1
    elif queries_per_key > 1:
        key = key.repeat_interleave(queries_per_key, dim=1)
        value = value.repeat_interleave(queries_per_key, dim=1)
    attended: Any = varlen_attn(query, key, value, *bounds, **options)
    return attended


# transformers


def enable_activation_checkpointing(model: Any) -> None:
    """transformers 5.17 calls this `gradient_checkpointing_enable`, a name that 5.27 warns of and 6 will drop."""
    # The re-entrant form would give adapters no gradient behind frozen embeddings.
    options = {"use_reentrant": False}
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable(options)
    else:
        model.gradient_checkpointing_enable(options)
    model.disable_input_require_grads()
