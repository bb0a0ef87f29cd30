"""Language modelling: cross-entropy on text, completions or an assistant's turns."""

import math

from torch import Tensor

from trainloop.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.files import Row, column_name
from trainloop.data.formats import CHAT_FORMATS, COLUMNS, Conversation, recognise
from trainloop.data.spans import truncate
from trainloop.errors import DropRow
from trainloop.model.batch import TokenBatch
from trainloop.tasks.causal import CausalTask


class LanguageModelling(CausalTask):
    headline = "perplexity"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*COLUMNS, *map(column_name, filter(None, [config.prompt_field, config.completion_field])))

    def encode(self, row: Row) -> Example:
        parsed, notes = recognise(row, self.config.prompt_field, self.config.completion_field), []
        if isinstance(parsed, Conversation):
            turns = parsed.turns[-1:] if self.config.train_on == "last_turn" else parsed.turns
            if not turns:
                raise DropRow("none of the assistant's turns is marked for training")
            whole = self.chat.encode(parsed.messages, turns, parsed.tools)
            if any(self.chat.loses_reasoning(parsed.messages, turn, parsed.tools) for turn in turns):
                notes.append(
                    "lose their reasoning, which the chat template leaves out; another --chat-template may keep it"
                )
            if len(whole) > 1:
                notes.append(
                    "are split by turn, because the chat template rewrites earlier turns, "
                    "as in dropping their reasoning"
                )
        else:
            whole = [self.text.encode(parsed.prompt, parsed.completion)]
            notes += ["have an empty prompt"] * (parsed.format != "text" and not parsed.prompt.strip())
        sequences = [kept for sequence in whole if (kept := truncate(sequence, self.ctx_len)).labels]
        if not sequences:
            raise DropRow(f"no scored token lies within --ctx-len {self.ctx_len}; raise it to keep such rows")
        if any(len(sequence) > self.ctx_len for sequence in whole):
            notes.append(f"are cut at --ctx-len {self.ctx_len}; raise it to keep them whole")
        return Example(sequences, sum(sequence.labels for sequence in sequences), format=parsed.format, notes=notes)

    def uses_chat(self, data: Data) -> bool:
        return any(name in CHAT_FORMATS for part in data.train.parts for name in part.statistics.formats)

    def forward(self, batch: list[TokenBatch]) -> dict[str, Tensor]:
        scores = self.score(batch, summed=True)
        sums = {"loss": -scores.total}
        if scores.balancing is not None:
            sums["aux_loss"] = scores.balancing[scores.owners].sum()  # each row's, once per label
        if not self.training:
            sums["sequence_losses"] = -scores.per_sequence(scores.logprobs)
        return sums

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        try:
            perplexity = math.exp(sums["loss"] / units)
        except OverflowError:
            perplexity = math.inf
        return super().metrics(sums, units) | {"perplexity": perplexity, "eval_tokens": units}
