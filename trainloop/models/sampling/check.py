"""Holds a decoder's logits against those of the model's own forward."""

from typing import Any

import torch

from trainloop.errors import describe, is_out_of_memory
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.fast.self_check import probe_rows
from trainloop.models.sampling.decoders import Decoder

STEPS = 3
TOLERANCE = 1e-3


@torch.no_grad()
def problem_with_decoder(decoder_class: type[Decoder], model: Any, fast_path: FastPath, longest: int) -> str | None:
    """`model` is a miniature. Prompts differ in length, each has two answers, and one answer ends at every step."""
    prompts = [row.ids[: max(1, longest - STEPS)] for row in probe_rows(model.eval(), longest)]
    rows = [prompt for prompt in prompts for _ in range(2)]
    steps, expected = [], []
    for step in range(STEPS + 1):
        logits = [model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits for ids in rows]
        expected.append(torch.stack([each[0, -1] for each in logits]).log_softmax(1))
        kept = [len(rows) - 1, *range(1, len(rows) - 1)]
        tokens = [step + row for row in kept]
        steps.append((kept, tokens))
        rows = [[*rows[row], token] for row, token in zip(kept, tokens, strict=True)]

    try:
        decoder = decoder_class(Scorer(model, fast_path), prompts, 2)
        found = [decoder.start(), *(decoder.step(*step) for step in steps[:-1])]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it fails with {describe(error).splitlines()[0]}"
    difference = (torch.cat(found).log_softmax(1).clamp(min=-1e4) - torch.cat(expected).clamp(min=-1e4)).abs().max()
    return None if difference <= TOLERANCE else f"its log-probabilities differ by {difference:.2g}"
