"""Runs a few decode steps on the device alone: as they are, or as replays of a CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainloop.errors import describe, is_out_of_memory
from trainloop.models.fast import graphs
from trainloop.models.fast.batch import to_device
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decoders import Decoder

# For each row: its seat, its last token, that token's slot in the cache, its seed, how many tokens its turn has so far,
# and 1 if it runs or 0 if it is idle.
State = list[tuple[int, int, int, int, int, int]]


class Steps:
    def __init__(self, decoder: Decoder, choose: Chooser, device: torch.device) -> None:
        self.decoder, self.choose, self.device = decoder, choose, device

    def run(self, state: State, count: int) -> Tensor:
        """What the chooser gives in each of `count` steps, as (count, 3, rows)."""
        on_device = to_device(np.array(state, dtype=np.int64).T.copy(), self.device)
        return torch.stack([self._step(on_device) for _ in range(count)])

    def _step(self, state: Tensor) -> Tensor:
        """It moves `state` on, in place."""
        seats, tokens, slots, seeds, counts, is_running = state.unbind()
        drawn = self.choose(self.decoder.step(seats, tokens, slots), seeds, counts)
        tokens.copy_(drawn[0].long())
        slots.add_(is_running)
        counts.add_(1)
        return drawn


class CapturedSteps(Steps):
    """A graph for each number of rows and size of the cache. It lasts for one batch, as the cache's addresses do."""

    def __init__(self, decoder: Decoder, choose: Chooser, device: torch.device, owner: graphs.Graphs) -> None:
        super().__init__(decoder, choose, device)
        self.owner = owner
        self.pool = graphs.Pool()
        self.captured: dict[tuple[int, int], tuple[Tensor, Tensor, Callable[[], None]]] = {}

    def run(self, state: State, count: int) -> Tensor:
        if self.owner.is_off:
            return super().run(state, count)
        shape, results = (len(state), self.decoder.span), []
        on_device = to_device(np.array(state, dtype=np.int64).T.copy(), self.device)
        if shape in self.captured:
            self.captured[shape][0].copy_(on_device)
        else:
            results.append(self._step_and_capture(shape, on_device))
        _, drawn, replay = self.captured[shape]
        while len(results) < count:
            replay()
            results.append(drawn.clone())
        return torch.stack(results)

    def _step_and_capture(self, shape: tuple[int, int], state: Tensor) -> Tensor:
        """The first step of a shape is its warm-up, in which anything may compile."""
        drawn = torch.empty(3, shape[0], device=self.device)

        def step() -> None:
            drawn.copy_(self._step(state))

        self.pool.warm_up(step)
        try:
            replay = self.pool.capture(step)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.owner.give_up(f"capturing a decode step fails with {describe(error).splitlines()[0]}")
            replay = step
        self.captured[shape] = state, drawn, replay
        return drawn.clone()
