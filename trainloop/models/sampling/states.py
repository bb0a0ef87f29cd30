"""The states of a hybrid's recurrent layers, with a row for each answer, in the order of the cache's rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

Forward = Callable[..., Tensor]


class RecurrentStates:
    def __init__(self, config: Any, answers_per_prompt: int) -> None:
        self.config, self.answers_per_prompt = config, answers_per_prompt
        self.tensors: dict[Any, list[Tensor]] = {}  # by layer
        self._caches: dict[Any, DynamicCache] = {}  # a layer reads its state from such an object, and changes it there

    def start(self, layer: Any, forward: Forward, prompts: list[Tensor]) -> list[Tensor]:
        """The layer's output for each prompt."""
        outputs, states = [], []
        for prompt in prompts:
            self._caches[layer] = DynamicCache(config=self.config)
            outputs.append(forward(prompt, cache=self._caches[layer]))
            states.append([table[index] for table, index in self._places(layer)])
        stacked = map(torch.cat, zip(*states, strict=True))
        self.tensors[layer] = [tensor.repeat_interleave(self.answers_per_prompt, dim=0) for tensor in stacked]
        return outputs

    def advance(self, layer: Any, forward: Forward, hidden: Tensor, rows: slice) -> Tensor:
        """`hidden` is (rows, tokens, width)."""
        for (table, index), tensor in zip(self._places(layer), self.tensors[layer], strict=True):
            table[index] = tensor[rows]
        return forward(hidden, cache=self._caches[layer])

    def _places(self, layer: Any) -> list[tuple[dict[int, Tensor], int]]:
        state: Any = self._caches[layer].layers[layer.layer_idx]
        tables = state.conv_states, state.recurrent_states
        return [(table, index) for table in tables for index in table if table[index] is not None]
