"""Direct preference optimisation, with the sigmoid loss (Rafailov et al., 2023)."""

from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from trainloop.data.example import Example, Tokens
from trainloop.data.io.files import Row
from trainloop.data.text.messages import Conversation
from trainloop.errors import BadRow, abridge
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.preference.base import PreferenceTask, with_evaluation_names


class DirectPreference(PreferenceTask):
    answer_columns = ("chosen", "rejected")

    def encode(self, row: Row) -> Example:
        if not {"chosen", "rejected"} <= row.keys():
            raise BadRow(f"a row needs the columns prompt, chosen and rejected; found {abridge(row) or 'none'}.")
        example = self.encode_answers(row, {name: row[name] for name in self.answer_columns})
        if example.sequences[0] == example.sequences[1]:
            example.notes.append("have the same chosen and rejected answer, and teach nothing")
        return example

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
        losses = -logsigmoid(chosen - rejected)
        sums = {"loss": losses.sum(), "chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}
        sums["pair_accuracy"] = (0.5 + 0.5 * (chosen - rejected).detach().sign()).sum()
        if scores.balancing is not None:
            sums["aux_loss"] = scores.balancing.sum() / 2
        if not self.training:
            sums["sequence_losses"] = torch.repeat_interleave(losses / 2, 2)
        return sums

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return with_evaluation_names({name: total / units for name, total in sums.items()})

    def sample(self, example: Example) -> dict[str, str] | None:
        return super().sample(replace(example, sequences=example.sequences[:1]))
