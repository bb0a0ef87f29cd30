"""Samples the answers of an update: the same ones on any number of ranks, in batches of any size."""

import math
import zlib
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from trainloop.errors import UsageError
from trainloop.models.language_model import LanguageModel
from trainloop.models.sampling.folding import folded
from trainloop.models.sampling.sampler import Request, Sample
from trainloop.tasks.sampling.settings import CompletionSettings, SamplingSettings

if TYPE_CHECKING:
    from trainloop.training.inference import Inference

# A token's keys and values take less than this share of its activations, for which the budget was chosen.
CACHED_TOKENS_PER_BUDGET_TOKEN = 16


def require_sampler(model: LanguageModel) -> None:
    if model.sampler is None:
        raise UsageError(
            f"{model.source.name} gives other probabilities token by token than for a whole row, so it would not "
            "train on what it samples. Choose another model, or lower --ctx-len."
        )


def request_for(model: LanguageModel, prompt: list[int], step: int, row: int) -> Request:
    """Rows of different data sets may have one number, so the prompt is in the key too."""
    limit = min(model.config.own(CompletionSettings).max_completion_length, model.ctx_len - len(prompt))
    content = zlib.crc32(np.array(prompt, dtype="<i4").tobytes())
    return Request(prompt, limit, key=(model.config.optim.seed, step, row, content))


def sample_answers(
    model: LanguageModel, requests: list[Request], count: int, inference: "Inference"
) -> list[list[Sample]]:
    """`count` for each of this rank's requests. All ranks call it together."""
    assert model.sampler is not None
    setup, budget = inference.engine.setup, inference.batcher.budget
    sample = partial(model.sampler, count=count, temperature=model.config.own(SamplingSettings).temperature)
    batches = _batches(requests, count, CACHED_TOKENS_PER_BUDGET_TOKEN * budget.tokens)
    if setup.sharded:  # a rank with fewer batches runs one token, to keep in step
        batches += [[Request([0], 1, key=(0,))]] * (inference.world.max(len(batches)) - len(batches))

    can_fold = setup.precision == "no" and not (setup.sharded or budget.is_tight)
    was_training = model.training
    model.eval()
    with folded(model.transformer, "onednn" in model.fast_path.extras) if can_fold and batches else nullcontext():
        answers = [group for batch in batches for group in inference.apply(sample, batch)]
    model.train(was_training)
    return answers[: len(requests)]


def _batches(requests: list[Request], count: int, cached_tokens: int) -> list[list[Request]]:
    """Of about equal size."""
    if not requests:
        return []
    per_request = max(len(request.ids) + count * request.limit for request in requests)
    batches = math.ceil(len(requests) / max(1, cached_tokens // per_request))
    size = math.ceil(len(requests) / batches)
    return [requests[start : start + size] for start in range(0, len(requests), size)]
