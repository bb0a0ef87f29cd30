"""Runs a model up to its head: as it is, with compiled blocks, or as a replay of a CUDA graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from trainloop.data.example import Tokens
from trainloop.models.fast.attention import PACKED_ATTENTION, use_attention
from trainloop.models.fast.batch import TokenBatch, packed_batch
from trainloop.models.fast.compiling import Compiler
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.path import COMPILED, FastPath
from trainloop.models.fast.sizes import is_padded_to_size, padded_to_size
from trainloop.models.fast.swapping import hooks_of
from trainloop.models.miniature import text_layers


class Backbone:
    """Making one installs the fast path in `model`, the transformers model with any adapter in place."""

    def __init__(self, model: Any, fast_path: FastPath, graphs: Graphs | None = None, **options: Any) -> None:
        """`options` go to each forward."""
        self.model = model
        self.fast_path = fast_path
        self.graphs = graphs
        self.compiler = Compiler()
        self.options = {"use_cache": False} | options
        if fast_path.layout == "packed":
            use_attention(model, PACKED_ATTENTION)
            self.options["extras"] = fast_path.extras
        fast_path.install(model)

        self._module = _without_head(model)
        self._blocks = text_layers(model) if "compile" in fast_path.extras else []
        self._hooks_in_blocks = hooks_of(inner for block in self._blocks for inner in list(block.modules())[1:])
        self._all_hooks = hooks_of(self._module.modules())

    @property
    def compiles_decoding(self) -> bool:
        """Compiled code would pass over a hook that was added later, and a graph over any."""
        return "compiled_decoding" in self.fast_path.extras and not any(self._hooks_in_blocks)

    def usable_graphs(self) -> Graphs | None:
        """Without those that hold a weight's old address."""
        graphs = self.graphs
        if graphs is None or graphs.is_off or "cuda_graph" not in self.fast_path.extras or any(self._all_hooks):
            return None
        graphs.follow_weights(self._module)
        return graphs

    def pack(self, sequences: Sequence[Tokens], trim: bool = False) -> TokenBatch:
        shares_prefixes = "shared_prefixes" in self.fast_path.extras
        batch = packed_batch(sequences, shares_prefixes, trim)
        if "compile" in self.fast_path.extras and self.model.training:
            return replace(batch, inputs=padded_to_size(batch.inputs, shares_prefixes))
        return batch

    def __call__(self, inputs: dict[str, Any]) -> Any:
        """transformers' outputs, with `last_hidden_state`."""
        if not (is_padded_to_size(inputs) and torch.is_grad_enabled()) or any(self._hooks_in_blocks):
            return self._module(**inputs, **self.options)
        if self._recomputes():
            if self.graphs and not self.graphs.passes:
                self.graphs.clear()  # the activations need the room of the sampler's cache
        elif graphs := self.usable_graphs():
            hidden: Any = graphs.replay(self._compiled_forward, inputs)
            if hidden is not None:
                return BaseModelOutput(last_hidden_state=hidden)
        outputs = self._module(**inputs, **self.options, compiler=self.compiler)
        if self.compiler.has_failed:
            self.fast_path = self.fast_path.without(*COMPILED)
        return outputs

    def _compiled_forward(self, parameters: dict[str, Tensor], inputs: dict[str, Any]) -> Tensor:
        keywords = inputs | self.options | {"compiler": self.compiler}
        return torch.func.functional_call(self._module, parameters, kwargs=keywords).last_hidden_state

    def _recomputes(self) -> bool:
        """Then memory is short, and the device has enough to do."""
        return any(getattr(block, "gradient_checkpointing", False) for block in self._blocks)


def _without_head(model: Any) -> nn.Module:
    if model.base_model is not model:
        return model.base_model
    # Some families name their backbone wrongly.
    return next((child for child in model.children() if isinstance(child, PreTrainedModel)), model)
