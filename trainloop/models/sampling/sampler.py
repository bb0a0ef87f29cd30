"""Samples answers token by token. It reads nothing of the model's generation config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.models.fast.batch import to_device
from trainloop.models.fast.scoring import Scorer
from trainloop.models.sampling.choice import Choose, as_seed
from trainloop.models.sampling.decoders import Decoder, SharedCacheDecoder
from trainloop.models.sampling.steps import CapturedSteps, State, Steps

TOKENS_PER_READ = 8  # each read waits for the device; an answer that ends in between wastes the rest


@dataclass(frozen=True)
class Request:
    ids: list[int]  # the prompt or, in a later turn, what comes between the last answer and this one
    limit: int  # the longest answer
    key: Sequence[int] = ()  # with an answer's number, all that its randomness depends on


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if there is one
    logprobs: list[float] = field(default_factory=list)  # of each sampled token, as the sampler found it
    stopped: bool = False
    entropy: float = 0.0  # summed over its tokens

    def after(self, prompt: list[int]) -> Tokens:
        """To train on: the very ids that were sampled."""
        return Tokens(prompt + self.ids, [False] * len(prompt) + [True] * len(self.ids))


@dataclass
class DecodeLoop:
    scorer: Scorer
    decoder_class: type[Decoder]
    stop_ids: Collection[int]
    in_step: bool = False  # whether each forward gathers weights, so that all ranks must decode together

    def __call__(self, requests: Sequence[Request], count: int, choose: Choose) -> list[list[Sample]]:
        """`count` answers to each request."""
        decoding = Decoding(self, [request.ids for request in requests], count, choose, has_turns=False)
        turns = [Request([], each.limit, (*each.key, number)) for each in requests for number in range(count)]
        samples = list(decoding.take_turn(dict(enumerate(turns))).values())
        decoding.finish()
        return [samples[start : start + count] for start in range(0, len(samples), count)]


class Decoding:
    """A batch of answers, which may go on for several turns. Each is known by its seat: prompt by prompt, from 0."""

    def __init__(self, loop: DecodeLoop, prompts: list[list[int]], count: int, choose: Choose, has_turns: bool) -> None:
        self.loop, self.choose, self.device = loop, choose, loop.scorer.model.device
        self.decoder = loop.decoder_class(loop.scorer, prompts, count, has_turns)
        self.written: list[list[int]] = [[] for _ in range(len(prompts) * count)]  # all that follows the prompt

        reads_are_free = self.device.type == "cpu" and not self.decoder.has_fixed_shapes
        self.tokens_per_read = 1 if reads_are_free or loop.in_step else TOKENS_PER_READ
        self.steps = Steps(self.decoder, choose, self.device)
        if isinstance(self.decoder, SharedCacheDecoder) and self.decoder.graphs:
            self.steps = CapturedSteps(self.decoder, choose, self.device, self.decoder.graphs)

    @torch.no_grad()
    def take_turn(self, turns: dict[int, Request]) -> dict[int, Sample]:
        """By seat. The first turn is every seat's, and its requests add no ids."""
        samples = {seat: Sample() for seat in turns}
        seeds = {seat: as_seed(turn.key) for seat, turn in turns.items()}
        on_device = to_device(np.array(list(seeds.values()), dtype=np.int64), self.device)
        drawn = self.choose(self._first_logits(turns), on_device, torch.zeros_like(on_device))[None]
        seats = running = list(turns)
        while True:
            self._read(drawn, seats, {seat: samples[seat] for seat in running})
            room = {seat: turns[seat].limit - len(samples[seat].ids) for seat in running if not samples[seat].stopped}
            running = [seat for seat in room if room[seat] > 0]
            if not running:
                return samples
            count = min(self.tokens_per_read, *(room[seat] for seat in running))
            count = count if self.decoder.may_run_past_an_end else 1
            waiting = self.written if self.decoder.has_fixed_shapes else [self.written[seat] for seat in running]
            seats = self.decoder.arrange(running, longest=max(map(len, waiting)) + count - 1)
            self._any_rank(True)
            drawn = self.steps.run(self._state(seats, {seat: (seeds[seat], samples[seat]) for seat in running}), count)

    @torch.no_grad()
    def finish(self) -> None:
        """Each forward of the other ranks needs this one's part of the weights."""
        while self._any_rank(False):
            self.loop.decoder_class(self.loop.scorer, [[0]], 1, has_turns=False).start()

    def _first_logits(self, turns: dict[int, Request]) -> Tensor:
        if not self.written[0]:
            self.decoder.longest_answer = max(turn.limit for turn in turns.values()) + TOKENS_PER_READ
            return self.decoder.start()
        self._any_rank(True)
        new = {seat: turn.ids for seat, turn in turns.items()}
        logits = self.decoder.insert({seat: self.written[seat] for seat in turns}, new)
        for seat, ids in new.items():
            self.written[seat] += ids
        return logits

    def _read(self, drawn: Tensor, seats: list[int], running: dict[int, Sample]) -> None:
        """The one place that waits for the device."""
        for seat, steps in zip(seats, drawn.permute(2, 0, 1).tolist(), strict=True):
            sample = running.get(seat)
            for token, logprob, entropy in steps:
                if sample is None or sample.stopped:
                    break
                sample.ids.append(int(token))
                sample.logprobs.append(logprob)
                sample.entropy += entropy
                sample.stopped = int(token) in self.loop.stop_ids
                self.written[seat].append(int(token))

    def _state(self, seats: list[int], running: dict[int, tuple[int, Sample]]) -> State:
        state = []
        for seat in seats:
            seed, sample = running.get(seat) or (0, Sample())
            written = self.written[seat]
            state.append((seat, written[-1], len(written) - 1, seed, len(sample.ids), int(seat in running)))
        return state

    def _any_rank(self, has_a_forward: bool) -> bool:
        if not self.loop.in_step:
            return has_a_forward
        votes = torch.tensor(int(has_a_forward), device=self.device)
        dist.all_reduce(votes)
        return bool(votes)
