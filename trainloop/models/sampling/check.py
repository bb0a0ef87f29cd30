"""The start-up check of a decoder: its logits against those of the model's own forward on the whole row."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainloop.models.check.compare import Expected, compare
from trainloop.models.fast.path import COMPILED, FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.miniature import probe_rows
from trainloop.models.sampling.decoders import Decoder

STEPS = 3
TOLERANCE = 1e-3  # for any one log-probability


@torch.no_grad()
def check_decoder(
    decoder_class: type[Decoder], miniature: Callable[[], Any], fast_path: FastPath, longest: int
) -> None:
    """`miniature` builds the same model at each call. The reference needs its own, since a scorer rewires a model."""
    model = miniature().eval()
    prompts = [row.ids[: max(1, longest - STEPS - 4)] for row in probe_rows(model, longest)]
    decoder = decoder_class(Scorer(miniature().eval(), fast_path.without(*COMPILED)), prompts, 2, has_turns=True)
    for ids, logits in _decoded_logits(decoder, prompts, model.device):
        own = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1]
        found, expected = (each.log_softmax(0).clamp(min=-1e4) for each in (logits, own))  # a model may ban tokens
        compare({"a probability": found}, {"a probability": Expected(expected, TOLERANCE)})


def _decoded_logits(
    decoder: Decoder, prompts: list[list[int]], device: torch.device
) -> Iterator[tuple[list[int], Tensor]]:
    """Each with all tokens before it. A prompt has two answers, one ends at each step, and two take another turn."""
    rows = [list(prompt) for prompt in prompts for _ in range(2)]
    yield from zip(rows, decoder.start(), strict=True)
    written = {index: [index] for index in range(len(rows))}

    def step(running: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        indices = decoder.arrange(running, longest=max(map(len, written.values())))
        state = torch.tensor([[index, written[index][-1], len(written[index]) - 1] for index in indices], device=device)
        for index, logits in zip(indices, decoder.step(*state.T), strict=True):
            if index in running:
                yield rows[index] + written[index], logits
                written[index].append(index + len(written[index]))

    for ended in range(STEPS):
        yield from step(list(range(min(ended, len(rows) - 1), len(rows))))
    new = {0: [7, 8], len(rows) - 1: [9]}
    for index, logits in zip(new, decoder.insert({index: written[index] for index in new}, new), strict=True):
        yield rows[index] + written[index] + new[index], logits
        written[index] += [*new[index], 5]
    yield from step(list(new))
