"""Language modelling: cross-entropy on text, completions or an assistant's turns."""

from trainloop.config.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.io.files import Row, column_name
from trainloop.data.text.formats import CHAT_FORMATS, COLUMNS, Completion, Conversation, recognise
from trainloop.data.text.spans import truncate
from trainloop.errors import DropRow
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.metrics import cross_entropy_metrics, cross_entropy_sums


class LanguageModelling(CausalTask):
    headline = "perplexity"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        named = [column_name(name) for name in (config.data.prompt_field, config.data.completion_field) if name]
        self.columns = (*COLUMNS, *named)

    def encode(self, row: Row) -> Example:
        parsed = recognise(row, self.config.data.prompt_field, self.config.data.completion_field)
        if isinstance(parsed, Conversation):
            whole, notes = self._encode_conversation(parsed)
        else:
            whole, notes = self._encode_completion(parsed)

        truncated = [truncate(sequence, self.ctx_len) for sequence in whole]
        sequences = [sequence for sequence in truncated if sequence.labels]
        if not sequences:
            raise DropRow(f"no scored token lies within --ctx-len {self.ctx_len}; raise it to keep such rows")
        if any(len(sequence) > self.ctx_len for sequence in whole):
            notes.append(f"are cut at --ctx-len {self.ctx_len}; raise it to keep them whole")
        return Example(sequences, sum(sequence.labels for sequence in sequences), format=parsed.format, notes=notes)

    def _encode_completion(self, row: Completion) -> tuple[list[Tokens], list[str]]:
        notes = []
        if row.format != "text" and not row.prompt.strip():
            notes.append("have an empty prompt")
        return [self.text.encode(row.prompt, row.completion)], notes

    def _encode_conversation(self, row: Conversation) -> tuple[list[Tokens], list[str]]:
        turns = row.turns[-1:] if self.config.data.train_on == "last_turn" else row.turns
        if not turns:
            raise DropRow("none of the assistant's turns is marked for training")
        sequences = self.chat.encode(row.messages, turns, row.tools)
        notes = []
        if any(self.chat.loses_reasoning(row.messages, turn, row.tools) for turn in turns):
            notes.append(
                "lose their reasoning, which the chat template leaves out; another --chat-template may keep it"
            )
        if len(sequences) > 1:
            notes.append(
                "are split by turn, because the chat template rewrites earlier turns, as in dropping their reasoning"
            )
        return sequences, notes

    def uses_chat(self, data: Data) -> bool:
        return any(name in CHAT_FORMATS for part in data.train.parts for name in part.statistics.formats)

    def forward(self, batch: list[TokenBatch]) -> Sums:
        return cross_entropy_sums(self.score(batch, summed=True), self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return cross_entropy_metrics(sums, units)
