"""Direct preference optimisation, with the sigmoid loss (Rafailov et al., 2023)."""

from dataclasses import replace

from torch.nn.functional import logsigmoid

from trainloop.data.example import Example, Tokens
from trainloop.data.io.files import Row
from trainloop.data.text.messages import Conversation
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.preference import pairs
from trainloop.tasks.preference.base import PreferenceTask


class DirectPreference(PreferenceTask):
    answer_columns = pairs.COLUMNS
    trains_on_stored_rows = True

    def encode(self, row: Row) -> Example:
        return pairs.noting_if_alike(self.encode_answers(row, pairs.answers_in(row)))

    def _encode_reply(self, conversation: Conversation) -> Tokens:
        """What the template writes after the last end token, mostly a newline, is scored too, as TRL scores it."""
        tokens = super()._encode_reply(conversation)
        _, found, tail = self.chat.render(conversation).rpartition(self.chat.end_of_turn)
        ids = self.tokenizer.encode(tail, add_special_tokens=False) if found and not tail.strip() else []
        return replace(tokens, ids=tokens.ids + ids, scored=tokens.scored + [True] * len(ids))

    def forward(self, batch: list[TokenBatch]) -> Sums:
        reference = self.reference_logprobs(batch)
        scores = self.score(batch)
        rewards = self.settings.kl_beta * scores.per_sequence(scores.logprobs - reference)
        chosen, rejected = rewards.view(-1, 2).T
        sums = pairs.sums(-logsigmoid(chosen - rejected), chosen, rejected, self.training)
        if scores.balancing is not None:
            sums["aux_loss"] = scores.balancing.sum() / 2
        return sums

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return pairs.with_evaluation_names({name: total / units for name, total in sums.items()})

    def sample(self, example: Example) -> dict[str, str] | None:
        return super().sample(replace(example, sequences=example.sequences[:1]))
