"""Samples the episodes of an update: the same ones on any number of ranks, in batches of any size."""

import math
import time
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainloop.config.tasks.grpo import ToolSettings
from trainloop.config.tasks.shared import CompletionSettings, SamplingSettings
from trainloop.data.example import Example, Tokens
from trainloop.errors import CodeFailed, Interrupted, UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.language_model import LanguageModel
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.dry_run import Cost, fake_model
from trainloop.models.memory.fake import fake_autocast, fake_mode
from trainloop.models.miniature import layers_left_out, text_layers
from trainloop.models.sampling.choice import Chooser, as_seed
from trainloop.models.sampling.decode_loop import TOKENS_PER_READ, DecodeLoop, Request, Sample
from trainloop.models.sampling.decoders import OwnCacheDecoder, SharedCacheDecoder
from trainloop.tasks.base import Inference
from trainloop.tasks.episodes import Episode, collect_environment_rewards, play, reset_environments
from trainloop.tasks.tools import Toolbox

# A token's keys and values take less than this share of its activations, for which the budget was chosen.
CACHED_TOKENS_PER_BUDGET_TOKEN = 16
NO_TOOLS = ToolSettings()


class Sampler:
    """Make it in the task's constructor, so that the memory budget allows for the answers."""

    def __init__(
        self, model: LanguageModel, scores_at_temperature: bool = True, tools: ToolSettings = NO_TOOLS
    ) -> None:
        """With `scores_at_temperature`, the model's log-probabilities are those that the answers were drawn from."""
        settings = model.config.own(SamplingSettings)
        self.model = model
        self.toolbox = Toolbox(tools, model.config.objects)
        self.choose = Chooser(settings.temperature, settings.top_p)
        self.max_length = model.config.own(CompletionSettings).max_completion_length
        self.timings: dict[str, float] = {}  # of the last call, for the step's event
        # What an environment adds to a prompt is not known yet.
        tokens = model.ctx_len if tools.environment else self.max_length
        model.expect_samples(tokens, settings.temperature if scores_at_temperature else model.temperature)

    def __call__(
        self, prompts: Sequence[Example], count: int, step: int, inference: Inference, choose: Chooser | None = None
    ) -> list[list[Episode]]:
        """`count` answers to the first sequence of each of this rank's examples. All ranks call it together."""
        assert self.model.decode_loop is not None
        started, self.toolbox.seconds = time.perf_counter(), 0.0
        has_tools = self.toolbox.settings.has_tools
        sharing_failures = inference.world.sharing_failures if has_tools else nullcontext
        with sharing_failures():
            groups = self.start(prompts, count, step)
        tokens_per_group = max((self._cached_tokens(prompt, count) for prompt in prompts), default=1)
        batches = _batches(groups, CACHED_TOKENS_PER_BUDGET_TOKEN * inference.budget.tokens // tokens_per_group)
        may_fold = bool(batches) and not inference.budget.is_tight
        with self.model.sampling(may_fold), inference.whole_weights(self.model) as are_whole:
            loop = replace(self.model.decode_loop, in_step=not are_whole)
            failure = self._play_batches(batches, loop, choose or self.choose, inference)
        with sharing_failures():
            if failure:
                raise failure
            collect_environment_rewards([episode for group in groups for episode in group], self.toolbox)
        self.timings = {"sampling_time": time.perf_counter() - started - self.toolbox.seconds}
        if has_tools:
            self.timings["tool_time"] = self.toolbox.seconds
        return groups

    def _play_batches(
        self, batches: list[list[list[Episode]]], loop: DecodeLoop, choose: Chooser, inference: Inference
    ) -> Exception | None:
        """After a tool's failure it plays no more, but keeps in step with ranks that need its share of the weights."""
        failures: list[Exception] = []

        def play_batch(groups: list[list[Episode]]) -> list[list[Episode]]:
            try:
                self.play([] if failures else groups, loop, choose)
            except (CodeFailed, Interrupted) as failure:
                failures.append(failure)
                loop.finish()
            return groups

        inference.map_on_this_rank(play_batch, batches, dummy=[])
        return failures[0] if failures else None

    def start(self, prompts: Sequence[Example], count: int, step: int) -> list[list[Episode]]:
        """A group of new episodes for each prompt. They keep their environments until `toolbox.release`."""
        if count < 1:
            raise UsageError(f"The sampler is asked for {count} answers to each prompt. Ask for at least 1.")
        groups = [self._new_group(prompt, count, step) for prompt in prompts]
        if self.toolbox.settings.has_tools:
            rows = [prompt for prompt in prompts for _ in range(count)]
            reset_environments([episode for group in groups for episode in group], rows, self.model, self.toolbox)
        return groups

    def play(self, groups: list[list[Episode]], loop: DecodeLoop, choose: Chooser) -> None:
        """As one batch. If memory runs out, a later call goes on after each one's last turn, so no tool runs twice."""
        episodes = [episode for group in groups for episode in group if not episode.is_over]
        are_alike = all(not each.ids and each.prompt_ids == group[0].prompt_ids for group in groups for each in group)
        answers_per_prompt = len(groups[0]) if episodes and are_alike else 1
        if not episodes:  # the forwards of the other ranks may still need this one
            episodes = [Episode(prompt_ids=[0], max_length=1)]
        prompts = [episode.prompt_ids + episode.ids for episode in episodes]
        decoder = loop.start(prompts[::answers_per_prompt], answers_per_prompt, self.toolbox.settings.has_tools)

        def answer(waiting: dict[int, Episode]) -> list[Sample]:
            requests = {}
            for seq_id, episode in waiting.items():
                known = len(prompts[seq_id]) + len(decoder.written[seq_id])
                results = (episode.prompt_ids + episode.ids)[known:]
                requests[seq_id] = Request(results, episode.room, episode.key_of_next_answer)
            return list(loop.take_turn(decoder, requests, choose).values())

        play(episodes, answer, self.model, self.toolbox)
        loop.finish()

    def _new_group(self, prompt: Example, count: int, step: int) -> list[Episode]:
        """Rows of different data sets may have one number, so the prompt is in the key too."""
        ids, ctx_len = prompt.sequences[0].ids, self.model.ctx_len
        if not 0 < len(ids) < ctx_len:
            raise UsageError(f"{prompt.source}: a prompt to sample from needs from 1 to {ctx_len - 1} tokens.")
        key = self.model.config.optim.seed, step, prompt.row, zlib.crc32(np.array(ids, dtype="<i4").tobytes())
        new = partial(Episode, prompt_ids=ids, source=prompt.source, max_length=self.max_length, ctx_len=ctx_len)
        seed = as_seed(key) % 2**31  # one for all episodes of a row, so that their rewards compare
        return [new(key=(*key, number), seed=seed) for number in range(count)]

    def _cached_tokens(self, prompt: Example, count: int) -> int:
        """The most that its group needs. With tools, each episode may come to need the prompt for itself."""
        length = len(prompt.sequences[0])
        if self.toolbox.settings.has_tools:
            return count * (length + self.model.sampled_tokens)
        return length + count * min(self.max_length, self.model.ctx_len - length)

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

        scorer = model.fake_scorer(fake_model(model, setup).eval(), setup)
        caches_left_out = len(layers_left_out(model)) / len(text_layers(scorer.model))
        decoder: Any = OwnCacheDecoder(scorer, [ids + [0] * limit for ids in prompts], count, False)
        if model.fast_path.layout == "packed":
            decoder = SharedCacheDecoder(scorer, prompts, count, False)
        decoder.longest_answer = limit + TOKENS_PER_READ
        with fake_mode(setup) as meter, fake_autocast(setup):
            decoder.start()
            after_prompts = meter.peak_bytes + caches_left_out * meter.live_bytes
            meter.peak_bytes = 0
            seq_ids = torch.tensor(decoder.arrange(list(range(len(prompts) * count)), limit - 1))
            self.sampler.choose(decoder.step(seq_ids, seq_ids, seq_ids), seq_ids, seq_ids)
            peak = max(after_prompts, meter.peak_bytes + caches_left_out * meter.live_bytes)
            return Cost(int(peak), kept_bytes=int((1 + caches_left_out) * meter.live_bytes))


def _batches(items: list[Any], most: int) -> list[list[Any]]:
    """Of about equal size."""
    if not items:
        return []
    size = math.ceil(len(items) / math.ceil(len(items) / max(1, most)))
    return [items[start : start + size] for start in range(0, len(items), size)]
