"""Runs a few decode steps on the device alone: as they are, or as replays of a CUDA graph."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainloop.models.fast.batch import to_device
from trainloop.models.fast.graphs import Graphs, Work
from trainloop.models.sampling.choice import Choose
from trainloop.models.sampling.decoders import Decoder, SharedCacheDecoder

MOST_DECODE_STEPS = 128

# For each row: its seat, its last token, that token's slot in the cache, its seed, how many tokens its turn has so far,
# and 1 if it runs or 0 if it is idle.
State = list[tuple[int, int, int, int, int, int]]


class Steps:
    def __init__(self, decoder: Decoder, choose: Choose, device: torch.device) -> None:
        self.decoder, self.choose, self.device = decoder, choose, device

    def run(self, state: State, count: int) -> Tensor:
        """What the chooser gives in each of `count` steps, as (count, 3, rows)."""
        on_device = self._to_device(state)
        return torch.stack([_move_on(on_device, self._draw(on_device)) for _ in range(count)])

    def _to_device(self, state: State) -> Tensor:
        return to_device(np.array(state, dtype=np.int64).T.copy(), self.device)

    def _draw(self, state: Tensor) -> Tensor:
        seats, tokens, slots, seeds, counts, _ = state.unbind()
        return self.choose(self.decoder.step(seats, tokens, slots), seeds, counts)


def _move_on(state: Tensor, drawn: Tensor) -> Tensor:
    """Changes `state` in place, and returns `drawn`."""
    _, tokens, slots, _, counts, is_running = state.unbind()
    tokens.copy_(drawn[0])
    slots.add_(is_running)
    counts.add_(1)
    return drawn


@dataclass
class _CapturedStep:
    state: Tensor
    drawn: Tensor
    replay: Work
    cache: list[Tensor]  # so that these addresses stay valid


class CapturedSteps(Steps):
    """A graph for each shape of a step. It serves later batches too, as their cache takes this one's place."""

    decoder: SharedCacheDecoder

    def __init__(self, decoder: SharedCacheDecoder, choose: Choose, device: torch.device, graphs: Graphs) -> None:
        super().__init__(decoder, choose, device)
        self.graphs = graphs

    def run(self, state: State, count: int) -> Tensor:
        on_device = self._to_device(state)
        captured = self._captured_for(on_device)
        if captured is None:
            return super().run(state, count)
        captured.state.copy_(on_device)
        results = []
        for _ in range(count):
            captured.replay()
            results.append(_move_on(captured.state, captured.drawn.clone()))
        return torch.stack(results)

    def _captured_for(self, first_state: Tensor) -> _CapturedStep | None:
        cache, known = self.decoder.tensors(), self.graphs.decode_steps
        places = tuple((tensor.data_ptr(), tensor.shape) for tensor in cache)
        key = self.choose, first_state.shape, self.decoder.cache.answers_per_prompt, places
        if key in known or self.graphs.is_off:
            return known.get(key)
        if len(known) == MOST_DECODE_STEPS:  # answers grow during a run, so the old shapes may not come again
            self.graphs.clear()

        state = first_state.clone()
        drawn = state.new_empty(3, state.shape[1], dtype=torch.float32)

        def step() -> None:
            """It leaves `state` as it is, so a warm-up writes only what the first real step writes again."""
            drawn.copy_(self._draw(state))

        replays = self.graphs.capture([step])
        if replays is None:
            return None
        known[key] = _CapturedStep(state, drawn, replays[0], cache)
        return known[key]
