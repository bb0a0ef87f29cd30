"""Samples answers token by token. It reads nothing of the model's generation config."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from trainloop.data.example import Tokens
from trainloop.models.fast.scoring import Scorer
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decoders import Decoder


@dataclass(frozen=True)
class Request:
    ids: list[int]  # the prompt
    limit: int  # the longest answer
    key: Sequence[int] = ()  # with an answer's number, all that its randomness depends on


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if there is one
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

    @torch.no_grad()
    def __call__(self, requests: Sequence[Request], count: int, temperature: float) -> list[list[Sample]]:
        """`count` answers to each request. If the weights are sharded, all ranks must call it together."""
        samples = [Sample() for _ in range(len(requests) * count)]
        choose = Chooser([(*request.key, number) for request in requests for number in range(count)], temperature)
        decoder = self.decoder_class(self.scorer, [request.ids for request in requests], count)

        running = list(range(len(samples)))  # which sample each row of the logits belongs to
        logits = decoder.start()
        while True:
            tokens, entropies = choose(logits, running)
            goes_on = []
            for index, token, entropy in zip(running, tokens, entropies, strict=True):
                sample = samples[index]
                sample.ids.append(token)
                sample.entropy += entropy
                sample.stopped = token in self.stop_ids
                goes_on.append(not sample.stopped and len(sample.ids) < requests[index // count].limit)
            if not self._any_rank(any(goes_on)):
                break
            if not any(goes_on):
                self._keep_in_step(requests[0])
                break
            rows = _with_gaps_filled(goes_on)
            running = [running[row] for row in rows]
            logits = decoder.step(rows, [tokens[row] for row in rows])
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    def _keep_in_step(self, request: Request) -> None:
        """Each forward of the other ranks needs this one's part of the weights."""
        while True:
            self.decoder_class(self.scorer, [request.ids[:1]], 1).start()
            if not self._any_rank(False):
                return

    def _any_rank(self, goes_on: bool) -> bool:
        if not self.scorer.sharded:
            return goes_on
        votes = torch.tensor(int(goes_on), device=self.scorer.model.device)
        dist.all_reduce(votes)
        return bool(votes)


def _with_gaps_filled(goes_on: list[bool]) -> list[int]:
    """The rows that go on. The last ones take the places of those that have ended, so that few move."""
    count = sum(goes_on)
    from_the_end = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(from_the_end) for row in range(count)]
