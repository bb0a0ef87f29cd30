"""Holds a decoder's logits against those of the model's own forward."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainloop.errors import describe, is_out_of_memory
from trainloop.models.fast.path import COMPILED, FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.fast.self_check import probe_rows
from trainloop.models.sampling.decoders import Decoder

STEPS = 3
TOLERANCE = 1e-3


@torch.no_grad()
def problem_with_decoder(
    decoder_class: type[Decoder], miniature: Callable[[], Any], fast_path: FastPath, longest: int
) -> str | None:
    """`miniature` builds the same model at each call. The reference needs its own, since a scorer rewires a model."""
    model = miniature()
    prompts = [row.ids[: max(1, longest - STEPS - 4)] for row in probe_rows(model.eval(), longest)]
    try:
        scorer = Scorer(miniature().eval(), fast_path.without(*COMPILED))
        found = list(_logits_on_a_tour(decoder_class(scorer, prompts, 2, has_turns=True), prompts, model.device))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it fails with {describe(error).splitlines()[0]}"
    difference = 0.0
    for ids, logits in found:
        expected = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1]
        ours, theirs = (each.log_softmax(0).clamp(min=-1e4) for each in (logits, expected))
        difference = max(difference, float((ours - theirs).abs().nan_to_num(1e4).max()))
    return None if difference <= TOLERANCE else f"its log-probabilities differ by {difference:.2g}"


def _logits_on_a_tour(
    decoder: Decoder, prompts: list[list[int]], device: torch.device
) -> Iterator[tuple[list[int], Tensor]]:
    """Each with all tokens before it. A prompt has two answers, one ends at each step, and two take another turn."""
    rows = [list(prompt) for prompt in prompts for _ in range(2)]
    yield from zip(rows, decoder.start(), strict=True)
    written = {seat: [seat] for seat in range(len(rows))}

    def step(running: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        seats = decoder.arrange(running, longest=max(map(len, written.values())))
        state = torch.tensor([[seat, written[seat][-1], len(written[seat]) - 1] for seat in seats], device=device)
        for seat, logits in zip(seats, decoder.step(*state.T), strict=True):
            if seat in running:
                yield rows[seat] + written[seat], logits
                written[seat].append(seat + len(written[seat]))

    for ended in range(STEPS):
        yield from step(list(range(min(ended, len(rows) - 1), len(rows))))
    new = {0: [7, 8], len(rows) - 1: [9]}
    for seat, logits in zip(new, decoder.insert({seat: written[seat] for seat in new}, new), strict=True):
        yield rows[seat] + written[seat] + new[seat], logits
        written[seat] += [*new[seat], 5]
    yield from step(list(new))
