"""Samples the answers of an update: the same ones on any number of ranks, in batches of any size."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from trainloop.config.tasks.shared import CompletionSettings, SamplingSettings
from trainloop.data.example import Example, Tokens
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.meter import dry_run, fake_autocast
from trainloop.models.memory.rehearsal import Cost, fake_model
from trainloop.models.miniature import text_layers
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decoders import OwnCacheDecoder, SharedCacheDecoder
from trainloop.models.sampling.sampler import TOKENS_PER_READ, DecodeLoop, Request, Sample
from trainloop.tasks.base import Inference

# A token's keys and values take less than this share of its activations, for which the budget was chosen.
CACHED_TOKENS_PER_BUDGET_TOKEN = 16

Decode = Callable[[DecodeLoop, list[Any]], Sequence[Any]]


class Sampler:
    """Make it in the task's constructor, so that the memory budget allows for the answers."""

    def __init__(self, model: LanguageModel, scores_at_temperature: bool = True) -> None:
        """With `scores_at_temperature`, the model's log-probabilities are those that the answers were drawn from."""
        self.model = model
        settings = model.config.own(SamplingSettings)
        self.choose = Chooser(settings.temperature, settings.top_p)
        self.max_length = model.sampled_tokens = model.config.own(CompletionSettings).max_completion_length
        if scores_at_temperature:
            model.temperature = settings.temperature

    def __call__(
        self, prompts: Sequence[Example], count: int, step: int, inference: Inference, choose: Chooser | None = None
    ) -> list[list[Sample]]:
        """`count` answers to the first sequence of each of this rank's examples. All ranks call it together."""
        if count < 1:
            raise UsageError(f"The sampler is asked for {count} answers to each prompt. Ask for at least 1.")
        requests = [self.request(prompt, step) for prompt in prompts]
        tokens = max((len(request.ids) + count * request.limit for request in requests), default=1)
        return self.in_batches(
            lambda loop, batch: loop(batch, count, choose or self.choose), requests, tokens, inference
        )

    def request(self, prompt: Example, step: int) -> Request:
        """Rows of different data sets may have one number, so the prompt is in the key too."""
        ids, model = prompt.sequences[0].ids, self.model
        if not 0 < len(ids) < model.ctx_len:
            raise UsageError(f"{prompt.source}: a prompt to sample from needs from 1 to {model.ctx_len - 1} tokens.")
        content = zlib.crc32(np.array(ids, dtype="<i4").tobytes())
        limit = min(self.max_length, model.ctx_len - len(ids))
        return Request(ids, limit, key=(model.config.optim.seed, step, prompt.row, content))

    def in_batches(self, decode: Decode, items: list[Any], tokens_per_item: int, inference: Inference) -> list[Any]:
        """`decode`'s result for each item. A batch holds as many as the cache does. All ranks call it together."""
        assert self.model.decode_loop is not None
        batches = _batches(items, CACHED_TOKENS_PER_BUDGET_TOKEN * inference.budget.tokens // tokens_per_item)
        may_fold = bool(batches) and not inference.budget.is_tight
        with self.model.sampling(may_fold), inference.whole_weights(self.model) as are_whole:
            loop = replace(self.model.decode_loop, in_step=not are_whole)

            def run(batch: list[Any]) -> Sequence[Any]:
                return loop([Request([0], 1)], 1, Chooser()) if batch[0] is None else decode(loop, batch)

            return inference.map_on_this_rank(run, batches, dummy=None)

    def longest_answers(self, prompts: Sequence[Example], count: int) -> list[Tokens]:
        """For the plan: `count` answers to each prompt, which all differ and none of which stops."""
        answers = []
        for prompt in prompts:
            ids = prompt.sequences[0].ids
            limit = min(self.model.sampled_tokens, self.model.ctx_len - len(ids))
            answers += [Sample([number] * limit).after(ids) for number in range(count)]
        return answers


@dataclass
class PlannedSampling:
    """The most that a rank samples for an update."""

    sampler: Sampler
    prompts: list[Example]
    count: int  # of answers to each
    examples: list[Example]  # what it then trains on

    @torch.no_grad()
    def cost(self, setup: DeviceSetup, budget: Budget) -> Cost:
        """By a dry run of the prompts and of the last step. What it keeps is the key/value cache, when full."""
        model, count = self.sampler.model, self.count
        prompts = sorted((prompt.sequences[0].ids for prompt in self.prompts), key=len, reverse=True)
        if not prompts:
            return Cost(0)
        limit = min(model.sampled_tokens, model.ctx_len - len(prompts[-1]))
        tokens = max(len(ids) + count * min(limit, model.ctx_len - len(ids)) for ids in prompts)
        prompts = _batches(prompts, CACHED_TOKENS_PER_BUDGET_TOKEN * budget.tokens // tokens)[0]

        scorer = model.fake_scorer(fake_model(model.blueprint, setup).eval(), setup)
        caches_left_out = len(model.blueprint.layers_left_out) / len(text_layers(scorer.model))
        decoder: Any = OwnCacheDecoder(scorer, [ids + [0] * limit for ids in prompts], count, False)
        if model.fast_path.layout == "packed":
            decoder = SharedCacheDecoder(scorer, prompts, count, False)
        decoder.longest_answer = limit + TOKENS_PER_READ
        with dry_run(setup) as meter, fake_autocast(setup):
            decoder.start()
            after_prompts = meter.peak_bytes + caches_left_out * meter.live_bytes
            meter.peak_bytes = 0
            seats = torch.tensor(decoder.arrange(list(range(len(prompts) * count)), limit - 1))
            self.sampler.choose(decoder.step(seats, seats, seats), seats, seats)
            peak = max(after_prompts, meter.peak_bytes + caches_left_out * meter.live_bytes)
            return Cost(int(peak), kept_bytes=int((1 + caches_left_out) * meter.live_bytes))


def _batches(items: list[Any], most: int) -> list[list[Any]]:
    """Of about equal size."""
    if not items:
        return []
    size = math.ceil(len(items) / math.ceil(len(items) / max(1, most)))
    return [items[start : start + size] for start in range(0, len(items), size)]
