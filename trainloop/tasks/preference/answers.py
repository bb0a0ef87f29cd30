"""What the preference tasks and the reward model share: a row is a prompt with several answers."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.tasks.preference import PreferenceSettings
from trainloop.config.tasks.shared import CompletionSettings, ReferenceSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.inputs import turns_given
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.formats import Completion
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import named_columns
from trainloop.errors import BadRow, DropRow, abridge
from trainloop.grading.questions import Question, call_turns_in, question_in
from trainloop.tasks.base import Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.metrics import sequence_ratio
from trainloop.tasks.preference.rows import read_answers

PAIR_COLUMNS = ("chosen", "rejected")
SPLIT_SEED = 42  # so that runs with other seeds are tested on the same rows


class PreferenceTask(CausalTask):
    """A language model that learns from answers to a prompt. Each `answers` below holds them by their paths."""

    split_seed = SPLIT_SEED

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.beta = config.own(ReferenceSettings).kl_beta

    def encode_answers(
        self, row: Row, answers: dict[str, Any], good: Collection[str] = ("chosen",), with_tail: bool = False
    ) -> Example:
        """One sequence for each answer, in order.

        `with_tail` also scores what the template writes after the last end token, mostly a newline, as TRL does.
        """
        replies = read_answers(row, answers, self.config.data, good)
        sequences = [self._tokenise(reply, with_tail) for reply in replies]
        drop_if_unwanted(row, has_answer=False, other_uses=named_columns(self.config.data))
        return example_of(replies[0], sequences, self.config, self.ctx_len, self.text.opening_ids)

    def _tokenise(self, reply: Conversation | Completion, with_tail: bool) -> Tokens:
        if isinstance(reply, Completion):
            return self.text.encode(reply.prompt, reply.completion)
        (tokens,) = self.chat.encode_conversation(reply, single_sequence=True)
        if not with_tail:
            return tokens
        _, found, tail = self.chat.render(reply).rpartition(self.chat.end_of_turn)
        ids = self.tokenizer.encode(tail, add_special_tokens=False) if found and not tail.strip() else []
        return replace(tokens, ids=tokens.ids + ids, scored=tokens.scored + [True] * len(ids))

    def question_for(self, row: Row, answers: dict[str, Any], right: Sequence[int] = (0,)) -> Question | None:
        """For --metrics. The answers at the indices in `right` are its references."""
        sequences = self.encode_answers(row, answers).sequences
        questions = [question for index in right if (question := question_in(sequences[index], self.language_model))]
        if not questions:
            return None
        first, *others = questions
        first.other_references = [other.reference for other in others if other.ids == first.ids]
        reply = read_answers(row, answers, self.config.data)[right[0]]
        if isinstance(reply, Conversation):
            first.call_turns = call_turns_in(reply, self.language_model)
            first.chat = reply.excerpt(0, reply.scored[-1])
        return first

    def uses_chat(self, data: Data) -> bool:
        return has_chats(data)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return with_evaluation_names(self.update_metrics(sums, units))


def has_chats(data: Data) -> bool:
    return any("chat" in part.statistics.formats for part in data.train.parts)


def with_evaluation_names(metrics: dict[str, float]) -> dict[str, float]:
    """Only the losses get the prefix eval_."""
    return {f"eval_{name}" if "loss" in name else name: value for name, value in metrics.items()}


def example_of(
    first: Conversation | Completion, sequences: list[Tokens], config: Config, ctx_len: int, opening_ids: list[int]
) -> Example:
    """From the tokens of a row's answers. `first` is the first of those, as `read_answers` gives it."""
    sequences, notes = _cut_to_limits(sequences, config, ctx_len, opening_ids)
    if isinstance(first, Conversation):
        given = turns_given(first.excerpt(0, first.scored[0]), config.data.system_prompt)
        return Example(sequences, 1, format="chat", notes=notes, given=given)
    whole_text = first.prompt + first.completion  # without a prompt column, another row may split it elsewhere
    return Example(sequences, 1, format="text", notes=notes, given=[first.prompt], aliases=[whole_text])


def _cut_to_limits(
    sequences: list[Tokens], config: Config, ctx_len: int, opening_ids: list[int]
) -> tuple[list[Tokens], list[str]]:
    """Cut each answer at its end, with no end token. Returns notes too.

    The prompt stays whole, unless --max-prompt-length asks for it to be cut at its start, behind any BOS.
    """
    max_prompt_length = config.own(PreferenceSettings).max_prompt_length
    max_completion_length = config.own(CompletionSettings).max_completion_length
    prompt_length = min(sequence.scored.index(True) for sequence in sequences)
    longest = max(map(len, sequences))
    surplus = 0
    if max_prompt_length is None:
        _require_room(sequences, ctx_len)
    else:
        longest_answer = min(longest - prompt_length, max_completion_length)
        room_for_prompt = min(max_prompt_length, max(ctx_len - longest_answer, ctx_len // 2))
        surplus = max(0, prompt_length - room_for_prompt)
    end = min(prompt_length + max_completion_length, surplus + ctx_len)

    notes = []
    if surplus:
        notes.append("have their prompt cut at its start, as --max-prompt-length asks")
    if longest > end:
        notes.append("have an answer cut, by --max-completion-length or --ctx-len")

    has_opening = sequences[0].ids[: len(opening_ids)] == opening_ids
    opening = slice(len(opening_ids) if has_opening else 0)
    rest = slice(opening.stop + surplus, end)
    cut = [
        replace(whole, ids=whole.ids[opening] + whole.ids[rest], scored=whole.scored[opening] + whole.scored[rest])
        for whole in sequences
    ]
    if not all(sequence.labels for sequence in cut):
        raise BadRow("nothing of an answer is left. Raise --max-completion-length.")
    return cut, notes


def _require_room(sequences: list[Tokens], ctx_len: int) -> None:
    """For the start of each answer, and for something that tells them apart."""
    first = sequences[0].ids
    all_start = all(any(sequence.scored[:ctx_len]) for sequence in sequences)
    differ = any(sequence.ids != first for sequence in sequences)
    differ_within = any(sequence.ids[:ctx_len] != first[:ctx_len] for sequence in sequences)
    if not all_start or (differ and not differ_within):
        raise DropRow(
            f"its prompt leaves no room for the answers within --ctx-len {ctx_len}; raise it to keep such rows"
        )


# Pairs of a chosen and a rejected answer


def pair_in(row: Row) -> dict[str, Any]:
    if not set(PAIR_COLUMNS) <= row.keys():
        raise BadRow(f"a row needs the columns prompt, chosen and rejected; found {abridge(row) or 'none'}.")
    return {name: row[name] for name in PAIR_COLUMNS}


def noting_if_alike(pair: Example) -> Example:
    if pair.sequences[0] == pair.sequences[1]:
        pair.notes.append("have the same chosen and rejected answer, and teach nothing")
    return pair


def pair_sums(losses: Tensor, chosen: Tensor, rejected: Tensor, training: bool) -> Sums:
    """From each pair's loss and two rewards. A tie counts as half right."""
    totals = {"loss": losses.sum(), "chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}
    is_right = 0.5 + 0.5 * (chosen - rejected).detach().sign()
    totals["pair_accuracy"] = is_right.sum()
    if not training:
        totals["sequence_losses"] = torch.repeat_interleave(losses / 2, 2)
        halves = torch.repeat_interleave(is_right / 2, 2)
        totals |= sequence_ratio("pair_accuracy", halves, torch.full_like(halves, 0.5))
    return totals
