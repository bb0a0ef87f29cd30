"""Language modelling: cross-entropy on text, completions or an assistant's turns."""

import math
from typing import Any

from torch import Tensor

from trainloop.data.example import Example
from trainloop.data.formats import Conversation, recognise
from trainloop.data.readers import Row
from trainloop.data.spans import truncate
from trainloop.errors import DropRow
from trainloop.model.batch import TokenBatch
from trainloop.tasks.causal import CausalTask


class LanguageModelling(CausalTask):
    headline = "perplexity"

    def encode(self, row: Row) -> Example:
        parsed = recognise(row, self.config.prompt_field, self.config.completion_field)
        if isinstance(parsed, Conversation):
            whole = self.chat.encode(parsed.messages, parsed.turns)
        else:
            whole = [self.text.encode(parsed.prompt, parsed.completion)]
        sequences = [kept for sequence in whole if (kept := truncate(sequence, self.ctx_len)).labels]
        if not sequences:
            raise DropRow(f"no scored token lies within --ctx-len {self.ctx_len}; raise it to keep such rows")
        cut = any(len(sequence) > self.ctx_len for sequence in whole)
        return Example(sequences, sum(sequence.labels for sequence in sequences), {"format": parsed.format}, cut)

    def encoding_key(self) -> dict[str, Any]:
        return super().encoding_key() | {"fields": [self.config.prompt_field, self.config.completion_field]}

    def forward(self, batch: list[TokenBatch]) -> dict[str, Tensor]:
        scores = self.score(batch, summed=True)
        sums = {"loss": -scores.total}
        if scores.balancing is not None:
            sums["aux_loss"] = scores.balancing[scores.owners].sum()  # each row's, once per label
        return sums

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        try:
            perplexity = math.exp(sums["loss"] / units)
        except OverflowError:
            perplexity = math.inf
        return super().metrics(sums, units) | {"perplexity": perplexity, "eval_tokens": units}
