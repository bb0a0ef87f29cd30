"""The keys and values of answers in the making. Those of a prompt are kept once, for all of its answers.

An answer's `seq_id` is its fixed index in the batch, prompt by prompt. Its row of the cache changes, since running
answers have the first rows.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from trainloop.models.fast.attention import attend_at
from trainloop.models.fast.batch import to_device

Forward = Callable[..., Tensor]


class KeyValues:
    def __init__(
        self,
        places: list[np.ndarray],
        width: int,
        answers_per_prompt: int,
        device: torch.device,
        config: Any,
        keep: Callable[[Hashable, Tensor], Tensor],
    ) -> None:
        """`places` says where each prompt's tokens are in the pack. `keep` may move a tensor to where it is to stay."""
        self.keep = keep
        self.device = device
        self.answers_per_prompt = answers_per_prompt
        self.prompt_lengths = np.array([len(place) for place in places])
        padded = [np.pad(place, (width - len(place), 0), mode="edge") for place in places]
        self.places = to_device(np.stack(padded), device)
        self.seq_ids = list(range(len(places) * answers_per_prompt))  # of each row
        self.states = RecurrentStates(config, answers_per_prompt)  # of a hybrid's other layers
        self.capacity = 0  # in tokens, for each answer
        self.of_prompts: dict[nn.Module, list[Tensor]] = {}  # keys and values, each (prompts, heads, tokens, width)
        self.of_answers: dict[nn.Module, list[Tensor]] = {}  # each (rows, heads, capacity, width)

    def store_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        stored = [each[0][:, self.places].transpose(0, 1).to(value.dtype).contiguous() for each in (key, value)]
        self.of_prompts[layer] = [self.keep((layer, "prompts", index), each) for index, each in enumerate(stored)]
        self.of_answers[layer] = [each.new_zeros(len(self.seq_ids), each.shape[1], 0, each.shape[3]) for each in stored]

    def store_states(self, layer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        places = [row[-length:] for row, length in zip(self.places, self.prompt_lengths, strict=True)]
        outputs = torch.cat(self.states.start(layer, forward, [hidden[:, place] for place in places]), dim=1)
        return outputs.new_empty(hidden.shape).index_copy_(1, torch.cat(places), outputs)

    def bring_forward(self, seq_ids: Collection[int]) -> None:
        """To the first rows, by as few swaps as that takes."""
        leaving = [row for row in range(len(seq_ids)) if self.seq_ids[row] not in seq_ids]
        coming = [row for row in range(len(seq_ids), len(self.seq_ids)) if self.seq_ids[row] in seq_ids]
        if not leaving:
            return
        for first, second in zip(leaving, coming, strict=True):
            self.seq_ids[first], self.seq_ids[second] = self.seq_ids[second], self.seq_ids[first]
        new, old = to_device(np.array([leaving + coming, coming + leaving]), self.device)
        for tensors in [*self.of_answers.values(), *self.states.tensors.values()]:
            for tensor in tensors:
                tensor[new] = tensor[old]

    def grow(self, capacity: int, rows: int) -> None:
        """Only the first `rows` are kept."""
        for layer, tensors in self.of_answers.items():
            for index, tensor in enumerate(tensors):
                grown = nn.functional.pad(tensor[:rows], (0, 0, 0, capacity - self.capacity))
                tensors[index] = self.keep((layer, "answers", index), grown)
        self.seq_ids, self.capacity = self.seq_ids[:rows], capacity


class RecurrentStates:
    """Those of a hybrid's recurrent layers, with a row for each answer, in the order of the cache's rows."""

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


class LayerStep(NamedTuple):
    """One layer's attention for one new token of each running answer. It is tensors alone, so that it compiles."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor  # (rows, heads, span, width)
    values: Tensor
    seq_ids: Tensor  # (rows,)
    slots: Tensor  # (rows,) where the new keys go
    distances: Tensor  # (rows, the prompts' width + span) how far back each key lies; negative if it is not there
    answers: Tensor  # (answers for each prompt, 0). As a shape, the number can vary under the compiler.

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Takes (1, heads, rows, width) and returns (1, rows, heads, width)."""
        rows = torch.arange(len(self.seq_ids), device=query.device)
        self.keys[rows, :, self.slots] = key[0].transpose(0, 1).to(value.dtype)
        self.values[rows, :, self.slots] = value[0].transpose(0, 1)
        query = query[0].transpose(0, 1) * (options.get("scaling") or query.shape[-1] ** -0.5)
        query = query.to(value.dtype).unflatten(1, (key.shape[1], -1))  # the heads that share a key go together

        on_prompt = self._by_answer(self._by_prompt(query) @ self.prompt_keys.mT)
        scores = torch.cat([on_prompt, query @ self.keys.mT], dim=-1).float()
        if cap := options.get("softcap"):
            scores = torch.tanh(scores / cap) * cap
        scores.masked_fill_(self.hidden(options.get("sliding_window"))[:, None, None], -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        to_prompt, to_answer = weights.split([on_prompt.shape[-1], self.keys.shape[2]], dim=-1)
        attended = self._by_answer(self._by_prompt(to_prompt) @ self.prompt_values) + to_answer @ self.values
        return attended.flatten(1, 2)[None]

    def hidden(self, window: int | None) -> Tensor:
        return (self.distances < 0) | (self.distances >= window) if window else self.distances < 0

    def _by_prompt(self, tensor: Tensor) -> Tensor:
        """From (rows, key heads, sharing heads, n) to (prompts, key heads, answers x sharing heads, n)."""
        by_seq_id = tensor.new_zeros(len(self.prompt_keys) * len(self.answers), *tensor.shape[1:])
        by_seq_id[self.seq_ids] = tensor
        return by_seq_id.unflatten(0, (len(self.prompt_keys), -1)).transpose(1, 2).flatten(2, 3)

    def _by_answer(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (len(self.answers), -1)).transpose(1, 2).flatten(0, 1)[self.seq_ids]


class Step:
    """What all layers share in one step."""

    def __init__(self, cache: KeyValues, seq_ids: Tensor, slots: Tensor, positions: Tensor, span: int) -> None:
        """Only the first `span` slots are looked at."""
        self.cache, self.seq_ids, self.slots, self.span = cache, seq_ids, slots, span
        distances = slots[:, None] - torch.arange(-cache.places.shape[1], span, device=slots.device)
        self.distances = distances.masked_fill(distances > positions[:, None], -1)  # the prompts' padding

    def of_layer(self, layer: nn.Module) -> LayerStep:
        own = [tensor[: len(self.seq_ids), :, : self.span] for tensor in self.cache.of_answers[layer]]
        shared = self.seq_ids, self.slots, self.distances, self.seq_ids.new_empty(self.cache.answers_per_prompt, 0)
        return LayerStep._make([*self.cache.of_prompts[layer], *own, *shared])

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        return self.of_layer(layer).attend(layer, query, key, value, options)

    def recur(self, layer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        return self.cache.states.advance(layer, forward, hidden.transpose(0, 1), slice(len(self.seq_ids))).transpose(
            0, 1
        )


@dataclass
class Insertion:
    """Attention for several new tokens of some answers, end to end, such as their tools' results."""

    cache: KeyValues
    slots: dict[int, range]  # by seq_id

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        lengths = list(map(len, self.slots.values()))
        pieces = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
        attended = []
        for (seq_id, slots), (queries, *new) in zip(self.slots.items(), pieces, strict=True):
            row, prompt = self.cache.seq_ids.index(seq_id), seq_id // self.cache.answers_per_prompt
            prompt_length = int(self.cache.prompt_lengths[prompt])
            whole = []
            for of_prompts, of_answers, added in zip(
                self.cache.of_prompts[layer], self.cache.of_answers[layer], new, strict=True
            ):
                of_answers[row, :, slots.start : slots.stop] = added[0]
                whole.append(torch.cat([of_prompts[prompt, :, -prompt_length:], of_answers[row, :, : slots.stop]], 1))
            positions = prompt_length + torch.arange(slots.start, slots.stop, device=query.device)
            attended.append(attend_at(layer, queries, whole[0][None], whole[1][None], positions[None], options))
        return torch.cat(attended, dim=1)

    def recur(self, layer: nn.Module, forward: Forward, hidden: Tensor) -> Tensor:
        outputs = []
        for seq_id, piece in zip(self.slots, hidden.split(list(map(len, self.slots.values())), dim=1), strict=True):
            row = self.cache.seq_ids.index(seq_id)
            outputs.append(self.cache.states.advance(layer, forward, piece, slice(row, row + 1)))
        return torch.cat(outputs, dim=1)
