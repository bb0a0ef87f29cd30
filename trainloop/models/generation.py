"""Generates continuations, in batches, until a token at which the model was taught to stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor

from trainloop.errors import UsageError
from trainloop.models.loading import quiet_transformers


def stop_tokens(generation_config: Any, *further: int | None) -> list[int]:
    configured = generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return [token for token in dict.fromkeys([*further, *configured]) if token is not None]


def room_after(model: Any, prompt_length: int) -> int:
    room = (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31) - prompt_length
    if room < 1:
        raise UsageError(f"A prompt of {prompt_length} tokens leaves this model no room to answer. Shorten it.")
    return room


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """A model's generation config may hold penalties and banned words, and then the likeliest token is not taken."""
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model
    own = owner.generation_config
    owner.generation_config = transformers.GenerationConfig(cache_implementation=own.cache_implementation)
    try:
        yield
    finally:
        owner.generation_config = own


@torch.no_grad()
def generate(
    model: Any,
    prompts: list[list[int]],
    stop: list[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    beams: int = 1,
    in_step: bool = False,
    further_inputs: Callable[[Tensor], dict[str, Tensor]] = lambda ids: {},
) -> list[tuple[list[int], bool]]:
    """For each prompt the new tokens, without the stop token, and whether the model stopped by itself.

    `in_step` keeps a rank running until all have finished, as a sharded model with different prompts needs."""
    width = max(map(len, prompts))
    room = room_after(model, width)
    ids = torch.tensor([[stop[0]] * (width - len(prompt)) + prompt for prompt in prompts])
    inputs = {name: value.to(model.device) for name, value in ({"input_ids": ids} | further_inputs(ids)).items()}
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with quiet_transformers(), nullcontext() if temperature else _without_own_settings(model):
        output = model.generate(
            **inputs,
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=min(max_new_tokens, room),
            eos_token_id=stop,
            pad_token_id=stop[0],
            num_beams=beams,
            synced_gpus=in_step,
            **sampling,
        )
    answers = []
    for new in output[:, width:].tolist():
        end = next((index for index, token in enumerate(new) if token in stop), None)
        answers.append((new[:end], end is not None))
    return answers
