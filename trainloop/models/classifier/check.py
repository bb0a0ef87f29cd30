"""The start-up check for a classifier: each fast path against the model's own forward on one row at a time."""

from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.models.causality import is_decoder
from trainloop.models.classifier.logits import logits_by
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.self_check import Outcome, Verdict, differentiate, fastest_exact, probe_rows
from trainloop.models.fast.techniques import TECHNIQUES
from trainloop.models.path_chooser import PathChooser

PADDING = 0  # in the miniature, whose weights mean nothing


class ClassifierPathChooser(PathChooser):
    def _techniques(self) -> frozenset[str]:
        techniques = super()._techniques() - {"chunked_head"}
        if is_decoder(self.blueprint.skeleton):
            return techniques
        return frozenset(name for name in techniques if TECHNIQUES[name].for_encoders)

    def _check(self, miniature: Any, techniques: frozenset[str]) -> Verdict:
        model, config = miniature.eval(), miniature.config.get_text_config()
        if config.pad_token_id is None:
            config.pad_token_id = PADDING
        rows = [_without_padding(row, config.pad_token_id) for row in probe_rows(model, self.longest)]
        own = torch.cat([model(input_ids=torch.tensor([row.ids], device=model.device)).logits for row in rows])
        # Weights that differ, so that the gradients show whether each row has its own logits.
        weights = torch.randn(own.shape, generator=torch.Generator().manual_seed(0))

        def outcome(logits: Tensor) -> Outcome:
            return differentiate(model, iter([(logits.flatten(), (logits * weights.to(logits)).sum())]))

        def run(fast_path: FastPath) -> Outcome:
            logits = logits_by(model, fast_path)
            return outcome(logits(send_to_device(logits.collate(rows), model.device)))

        return fastest_exact(model, techniques, outcome(own), run)


def _without_padding(row: Tokens, padding: int) -> Tokens:
    return Tokens([int(token == 0) if token == padding else token for token in row.ids], [False] * len(row))
