"""Samples answers token by token. It reads nothing of the model's generation config."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainloop.data.example import Tokens
from trainloop.models.fast.batch import to_device
from trainloop.models.fast.graphs import Work
from trainloop.models.fast.kernels import own_class
from trainloop.models.fast.linear import FoldedLoraLinear, has_hooks_inside, laid_out_for_onednn
from trainloop.models.fast.scoring import Scorer
from trainloop.models.sampling.choice import Choose, as_seed
from trainloop.models.sampling.decoders import Decoder, SharedCacheDecoder

TOKENS_PER_READ = 8  # each read waits for the device; an answer that ends in between wastes the rest
MOST_DECODE_STEPS = 128  # that are kept as CUDA graphs


@dataclass(frozen=True)
class Request:
    ids: list[int]  # the prompt or, in a later turn, what comes between the last answer and this one
    limit: int  # the longest answer
    key: Sequence[int] = ()  # with an answer's number, all that its randomness depends on

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if there is one
    logprobs: list[float] = field(default_factory=list)  # of each sampled token, as the sampler found it
    stopped: bool = False
    entropy: float = 0.0  # summed over its tokens

    @property
    def ids_without_stop(self) -> list[int]:
        return self.ids[:-1] if self.stopped else self.ids

    def after(self, prompt: list[int]) -> Tokens:
        """To train on: the very ids that were sampled."""
        return Tokens(prompt + self.ids, [False] * len(prompt) + [True] * len(self.ids))


@dataclass
class DecodeLoop:
    """Call it for answers of one turn. For several: `start`, then `take_turn` for each, and `finish`."""

    scorer: Scorer
    decoder_class: type[Decoder]
    stop_ids: Collection[int]
    in_step: bool = False  # whether each forward gathers weights, so that all ranks must decode together

    def __call__(self, requests: Sequence[Request], count: int, choose: Choose) -> list[list[Sample]]:
        """`count` answers to each request."""
        decoder = self.start([request.ids for request in requests], count, has_turns=False)
        turns = [Request([], each.limit, (*each.key, number)) for each in requests for number in range(count)]
        samples = list(self.take_turn(decoder, dict(enumerate(turns)), choose).values())
        self.finish()
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    def start(self, prompts: list[list[int]], count: int, has_turns: bool) -> Decoder:
        """A batch with `count` answers to each prompt."""
        return self.decoder_class(self.scorer, prompts, count, has_turns)

    @torch.no_grad()
    def take_turn(self, decoder: Decoder, turns: dict[int, Request], choose: Choose) -> dict[int, Sample]:
        """By `seq_id`. All answers take the first turn, and its requests add no ids."""
        device = self.scorer.model.device
        reads_are_free = device.type == "cpu" and not decoder.has_fixed_shapes
        tokens_per_read = 1 if reads_are_free or self.in_step else TOKENS_PER_READ

        samples = {seq_id: Sample() for seq_id in turns}
        seeds = {seq_id: as_seed(turn.key) for seq_id, turn in turns.items()}
        on_device = to_device(np.array(list(seeds.values()), dtype=np.int64), device)
        drawn = choose(self._first_logits(decoder, turns), on_device, torch.zeros_like(on_device))[None]
        seq_ids, running = list(turns), samples
        while True:
            self._read(decoder, drawn, seq_ids, running)
            room = {seq_id: turns[seq_id].limit - len(sample.ids) for seq_id, sample in running.items()}
            running = {seq_id: sample for seq_id, sample in running.items() if room[seq_id] > 0 and not sample.stopped}
            if not running:
                return samples
            count = min(tokens_per_read, *(room[seq_id] for seq_id in running)) if decoder.may_run_past_an_end else 1
            in_cache = decoder.written if decoder.has_fixed_shapes else running
            longest = max(len(decoder.written[seq_id]) for seq_id in in_cache)
            seq_ids = decoder.arrange(list(running), longest=longest + count - 1)
            self._any_rank(True)
            state = to_device(_state(decoder, seq_ids, running, seeds), device)
            drawn = _run_steps(decoder, choose, state, count)

    @torch.no_grad()
    def finish(self) -> None:
        """Each forward of the other ranks needs this one's part of the weights."""
        while self._any_rank(False):
            self.start([[0]], 1, has_turns=False).start()

    def _first_logits(self, decoder: Decoder, turns: dict[int, Request]) -> Tensor:
        if not decoder.written[0]:
            decoder.longest_answer = max(turn.limit for turn in turns.values()) + TOKENS_PER_READ
            return decoder.start()
        self._any_rank(True)
        new = {seq_id: turn.ids for seq_id, turn in turns.items()}
        logits = decoder.insert({seq_id: decoder.written[seq_id] for seq_id in turns}, new)
        for seq_id, ids in new.items():
            decoder.written[seq_id] += ids
        return logits

    def _read(self, decoder: Decoder, drawn: Tensor, seq_ids: list[int], running: dict[int, Sample]) -> None:
        """The one place that waits for the device."""
        for seq_id, steps in zip(seq_ids, drawn.permute(2, 0, 1).tolist(), strict=True):
            sample = running.get(seq_id)
            for token, logprob, entropy in steps:
                if sample is None or sample.stopped:
                    break
                sample.ids.append(int(token))
                sample.logprobs.append(logprob)
                sample.entropy += entropy
                sample.stopped = int(token) in self.stop_ids
                decoder.written[seq_id].append(int(token))

    def _any_rank(self, has_a_forward: bool) -> bool:
        if not self.in_step:
            return has_a_forward
        votes = torch.tensor(int(has_a_forward), device=self.scorer.model.device)
        dist.all_reduce(votes)
        return bool(votes)


# Between two reads, the steps run on the device alone: as they are, or as replays of a CUDA graph.


def _state(decoder: Decoder, seq_ids: list[int], running: dict[int, Sample], seeds: dict[int, int]) -> np.ndarray:
    """All that the steps need, as (6, rows). `_move_on` names the six."""
    rows = []
    for seq_id in seq_ids:
        written, is_running = decoder.written[seq_id], seq_id in running
        seed, tokens_in_turn = (seeds[seq_id], len(running[seq_id].ids)) if is_running else (0, 0)
        rows.append((seq_id, written[-1], len(written) - 1, seed, tokens_in_turn, is_running))
    return np.array(rows, dtype=np.int64).T.copy()


def _move_on(state: Tensor, drawn: Tensor) -> Tensor:
    """Changes `state` in place, and returns `drawn`."""
    _seq_ids, last_tokens, slots_in_cache, _seeds, tokens_in_turn, is_running = state.unbind()
    last_tokens.copy_(drawn[0])
    slots_in_cache.add_(is_running)
    tokens_in_turn.add_(1)
    return drawn


def _draw(decoder: Decoder, choose: Choose, state: Tensor) -> Tensor:
    seq_ids, last_tokens, slots_in_cache, seeds, tokens_in_turn, _ = state.unbind()
    return choose(decoder.step(seq_ids, last_tokens, slots_in_cache), seeds, tokens_in_turn)


def _run_steps(decoder: Decoder, choose: Choose, state: Tensor, count: int) -> Tensor:
    """What `choose` gives in each of `count` steps, as (count, 3, rows)."""
    captured = _captured_step(decoder, choose, state)
    if captured is None:
        return torch.stack([_move_on(state, _draw(decoder, choose, state)) for _ in range(count)])
    captured.state.copy_(state)
    results = []
    for _ in range(count):
        captured.replay()
        results.append(_move_on(captured.state, captured.drawn.clone()))
    return torch.stack(results)


@dataclass
class _CapturedStep:
    state: Tensor
    drawn: Tensor
    replay: Work
    cache: list[Tensor]  # so that these addresses stay valid


def _captured_step(decoder: Decoder, choose: Choose, first_state: Tensor) -> _CapturedStep | None:
    """A graph for each shape of a step. It serves later batches too, as their cache takes this one's place."""
    if not (isinstance(decoder, SharedCacheDecoder) and decoder.graphs):
        return None
    graphs, known, cache = decoder.graphs, decoder.graphs.decode_steps, decoder.tensors()
    places = tuple((tensor.data_ptr(), tensor.shape) for tensor in cache)
    key = choose, first_state.shape, decoder.cache.answers_per_prompt, places
    if key in known or graphs.is_off:
        return known.get(key)
    if len(known) == MOST_DECODE_STEPS:  # answers grow during a run, so the old shapes may not come again
        graphs.clear()

    state = first_state.clone()
    drawn = state.new_empty(3, state.shape[1], dtype=torch.float32)

    def step() -> None:
        """It leaves `state` as it is, so a warm-up writes only what the first real step writes again."""
        drawn.copy_(_draw(decoder, choose, state))

    replays = graphs.capture([step])
    if replays is None:
        return None
    known[key] = _CapturedStep(state, drawn, replays[0], cache)
    return known[key]


@contextmanager
def folded(model: nn.Module, onednn: bool) -> Iterator[None]:
    """For fp32 only, as 16 bits would round a young adapter away. It works on copies, so no weight changes."""
    adapters = [module for module in model.modules() if isinstance(module, FoldedLoraLinear)]
    inside_adapters = {inner for module in adapters for child in module.children() for inner in child.modules()}
    layers: list[Any] = [module for module in adapters if not has_hooks_inside(module)]
    if onednn:
        layers += [each for each in model.modules() if own_class(each) is nn.Linear and each not in inside_adapters]
    try:
        with torch.no_grad():
            for layer in layers:
                weight, bias = _whole_weight(layer), layer.bias
                product = laid_out_for_onednn(weight) if onednn else partial(nn.functional.linear, weight=weight)
                layer.forward = partial(product, bias=bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _whole_weight(layer: Any) -> Tensor:
    if not isinstance(layer, FoldedLoraLinear):
        return layer.weight
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return torch.addmm(layer.weight, b, a, alpha=layer.scaling["default"])
