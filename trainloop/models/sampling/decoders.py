"""Two ways to get each running answer's next logits: with the shared cache, or with the model's own.

An answer is known by its `seq_id`, which is its index in the batch. `written` holds, by `seq_id`, all tokens after the
prompt. The last of those has not been run yet.
"""

import inspect
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.models.fast.batch import KEY_SIZES_PER_DOUBLING, packed_batch, round_up, to_device
from trainloop.models.fast.compiling import Compiler
from trainloop.models.fast.scoring import Scorer
from trainloop.models.sampling.key_values import Insertion, KeyValues, LayerStep, Step

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the family and the version of transformers
FIRST_CAPACITY, GROWTH = 32, 2
# With fixed shapes, each new one costs a capture. So they are few, and far apart.
FIRST_FIXED_CAPACITY, FIXED_GROWTH = 256, 4

Written = dict[int, list[int]]


class SharedCacheDecoder:
    """For a model that takes packed rows. Each prompt runs once, and a finished answer costs nothing more."""

    def __init__(self, scorer: Scorer, prompts: list[list[int]], answers_per_prompt: int, has_turns: bool) -> None:
        """With `has_turns`, an answer that has ended keeps its keys and values."""
        self.scorer, self.device, self.has_turns = scorer, scorer.model.device, has_turns
        self.has_fixed_shapes = scorer.compiles_decoding
        self.graphs = scorer.usable_graphs() if self.has_fixed_shapes else None
        sequences = [Tokens(ids, [False] * len(ids)) for ids in prompts]
        self.batch = packed_batch(sequences, "shared_prefixes" in scorer.fast_path.extras).to(self.device)
        width = max(map(len, prompts))
        if self.has_fixed_shapes:
            width = round_up(width, KEY_SIZES_PER_DOUBLING)
        keep = self.graphs.keep if self.graphs else _as_it_is
        self.cache = KeyValues(self.batch.places, width, answers_per_prompt, self.device, scorer.model.config, keep)
        lengths = np.repeat(self.cache.prompt_lengths, answers_per_prompt)
        self.prompt_lengths = keep("prompt lengths", to_device(lengths, self.device))
        self.written: Written = {seq_id: [] for seq_id in self.cache.seq_ids}
        self.span = 0
        self.longest_answer = 2**31  # as far as is known; the cache does not grow ahead of it

    @property
    def may_run_past_an_end(self) -> bool:
        """Keys are overwritten in the next turn, but a recurrent state cannot be turned back."""
        return not (self.has_turns and self.cache.states.tensors)

    def tensors(self) -> list[Tensor]:
        """All that a step reads, besides its arguments and the weights."""
        by_layer = [*self.cache.of_prompts.values(), *self.cache.of_answers.values()]
        return [self.prompt_lengths, *(tensor for tensors in by_layer for tensor in tensors)]

    def start(self) -> Tensor:
        inputs = self.batch.inputs | {"keep_keys": self.cache.store_prompts, "keep_states": self.cache.store_states}
        logits = self.scorer.logits_at(inputs, self.cache.places[:, -1])
        return logits.repeat_interleave(self.cache.answers_per_prompt, dim=0)

    def arrange(self, seq_ids: list[int], longest: int) -> list[int]:
        """Make room for answers of up to `longest` tokens. Returns who is in the next steps; some may be idle."""
        self.cache.bring_forward(set(seq_ids))
        rows = _fixed_size(len(seq_ids), len(self.prompt_lengths)) if self.has_fixed_shapes else len(seq_ids)
        self._make_room(longest, rows)
        self.span = self.cache.capacity if self.has_fixed_shapes else longest
        return self.cache.seq_ids[:rows]

    def step(self, seq_ids: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        """`slots` says how many tokens of its own each answer has before this one. It reads nothing of the device."""
        positions = self.prompt_lengths[seq_ids] + slots
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        inputs["key_values"] = Step(self.cache, seq_ids, slots, positions, self.span)
        if self.has_fixed_shapes:
            inputs["compiler"] = _StepCompiler(self.scorer.compiler)
        return self.scorer.logits_at(inputs)

    def insert(self, written: Written, new: Written) -> Tensor:
        """The logits after the `new` tokens, which follow those that are written."""
        slots = {seq_id: range(len(ids) - 1, len(ids) + len(new[seq_id])) for seq_id, ids in written.items()}
        self._make_room(max(each.stop for each in slots.values()), len(self.cache.seq_ids))
        ids = np.concatenate([ids[-1:] + new[seq_id] for seq_id, ids in written.items()])
        starts = np.repeat(self.cache.prompt_lengths, self.cache.answers_per_prompt)
        positions = np.concatenate([starts[seq_id] + np.array(each) for seq_id, each in slots.items()])
        ends = np.cumsum(list(map(len, slots.values()))) - 1
        inputs = {
            "input_ids": to_device(ids[None], self.device),
            "position_ids": to_device(positions[None], self.device),
        }
        return self.scorer.logits_at(
            inputs | {"key_values": Insertion(self.cache, slots)}, to_device(ends, self.device)
        )

    def _make_room(self, tokens: int, rows: int) -> None:
        capacity, growth = (FIRST_FIXED_CAPACITY, FIXED_GROWTH) if self.has_fixed_shapes else (FIRST_CAPACITY, GROWTH)
        while capacity < tokens:
            capacity *= growth
        if tokens <= self.longest_answer + 1:
            capacity = min(capacity, self.longest_answer + 1)
        if capacity > self.cache.capacity:
            self.cache.grow(capacity, len(self.cache.seq_ids) if self.has_turns else rows)


def _as_it_is(name: Hashable, tensor: Tensor) -> Tensor:
    return tensor


def _fixed_size(rows: int, most: int) -> int:
    """The compiler would treat a size of 1 apart."""
    while (smaller := math.ceil(most / FIXED_GROWTH)) >= max(rows, 2):
        most = smaller
    return most


class _StepCompiler:
    """Gives each block its own part of the cache, so that one compiled block serves for all layers and sizes."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler

    def run(self, block: Any, hidden: Tensor, *args: Any, key_values: Step, **kwargs: Any) -> Any:
        layer = next(module for module in block.modules() if module in key_values.cache.of_prompts)
        step: LayerStep = key_values.of_layer(layer)
        variable = [(tensor, axis) for tensor in step[:4] for axis in (0, 2)]
        variable += [(step.seq_ids, 0), (step.slots, 0), (step.distances, 0), (step.distances, 1), (step.answers, 0)]
        return self.compiler.run_compiled(block, hidden, args, kwargs | {"key_values": step}, variable)


class OwnCacheDecoder:
    """For any other, such as one without attention. All answers run until the last has ended."""

    has_fixed_shapes = False
    may_run_past_an_end = True
    longest_answer = 0
    mask: Tensor

    def __init__(self, scorer: Scorer, prompts: list[list[int]], answers_per_prompt: int, has_turns: bool) -> None:
        self.scorer, self.model = scorer, scorer.model
        self.prompts = [ids for ids in prompts for _ in range(answers_per_prompt)]
        self.written: Written = {seq_id: [] for seq_id in range(len(self.prompts))}

    def start(self) -> Tensor:
        return self._start(dict(enumerate(self.prompts)))

    def arrange(self, seq_ids: list[int], longest: int) -> list[int]:
        return self.seq_ids

    def step(self, seq_ids: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, torch.ones_like(tokens[:, None])], dim=1)
        return self._run(tokens[:, None])

    def insert(self, written: Written, new: Written) -> Tensor:
        """Such a cache cannot be turned back to where an answer ended, so it is built again."""
        return self._start({seq_id: self.prompts[seq_id] + ids + new[seq_id] for seq_id, ids in written.items()})

    def _start(self, rows: Written) -> Tensor:
        width = max(map(len, rows.values()))
        padded = [ids[:1] * (width - len(ids)) + ids for ids in rows.values()]
        mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in rows.values()]
        self.seq_ids = list(rows)
        self.mask = torch.tensor(mask, device=self.model.device)
        self.state: dict[str, Any] = {}
        return self._run(torch.tensor(padded, device=self.model.device))

    def _run(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": self.mask, "use_cache": True, **self.state}
        if self.scorer.takes_positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        if self.state and not hasattr(self.model.config.get_text_config(), "num_attention_heads"):  # as in Mamba
            del inputs["attention_mask"]
        with self.scorer.own_forward():
            outputs = self.model(**inputs)
        name = next(name for name in _CACHE_NAMES if name in outputs)
        self.state = {name: outputs[name]}
        return outputs.logits[:, -1]


Decoder = SharedCacheDecoder | OwnCacheDecoder
