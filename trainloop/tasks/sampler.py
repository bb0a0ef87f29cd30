"""Samples the answers of an update: the same ones on any number of ranks, in batches of any size."""

import math
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from trainloop.data.example import Example
from trainloop.errors import UsageError
from trainloop.models.language_model import LanguageModel
from trainloop.models.sampling.sampler import Request, Sample
from trainloop.tasks.base import Inference
from trainloop.tasks.shared_settings import CompletionSettings, SamplingSettings

# A token's keys and values take less than this share of its activations, for which the budget was chosen.
CACHED_TOKENS_PER_BUDGET_TOKEN = 16


class Sampler:
    """Make it in the task's constructor, so that the memory budget allows for the answers."""

    def __init__(self, model: LanguageModel, scores_at_temperature: bool = True) -> None:
        """With `scores_at_temperature`, the model's log-probabilities are those that the answers were drawn from."""
        self.model = model
        self.temperature = model.config.own(SamplingSettings).temperature
        model.sampled_tokens = model.config.own(CompletionSettings).max_completion_length
        if scores_at_temperature:
            model.temperature = self.temperature

    def __call__(self, prompts: Sequence[Example], count: int, step: int, inference: Inference) -> list[list[Sample]]:
        """`count` answers to the first sequence of each of this rank's examples. All ranks call it together."""
        assert self.model.decode_loop is not None
        requests = [self._request(prompt, step) for prompt in prompts]
        batches = _batches(requests, count, CACHED_TOKENS_PER_BUDGET_TOKEN * inference.budget.tokens)
        sample = partial(self.model.decode_loop, count=count, temperature=self.temperature)
        with self.model.sampling(may_fold=bool(batches) and not inference.budget.is_tight):
            return inference.map_on_this_rank(sample, batches, dummy=Request([0], 1, key=(0,)))

    def _request(self, prompt: Example, step: int) -> Request:
        """Rows of different data sets may have one number, so the prompt is in the key too."""
        ids, model = prompt.sequences[0].ids, self.model
        if not 0 < len(ids) < model.ctx_len:
            raise UsageError(f"{prompt.source}: a prompt to sample from needs from 1 to {model.ctx_len - 1} tokens.")
        content = zlib.crc32(np.array(ids, dtype="<i4").tobytes())
        limit = min(model.sampled_tokens, model.ctx_len - len(ids))
        return Request(ids, limit, key=(model.config.optim.seed, step, prompt.row, content))


def _batches(requests: list[Request], count: int, cached_tokens: int) -> list[list[Request]]:
    """Of about equal size."""
    if not requests:
        return []
    per_request = max(len(request.ids) + count * request.limit for request in requests)
    batches = math.ceil(len(requests) / max(1, cached_tokens // per_request))
    size = math.ceil(len(requests) / batches)
    return [requests[start : start + size] for start in range(0, len(requests), size)]
