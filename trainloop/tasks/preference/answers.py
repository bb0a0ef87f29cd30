"""What the two preference objectives share: a row is a prompt with several answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from trainloop.config.tasks.preference import PreferenceSettings
from trainloop.config.tasks.shared import CompletionSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.rows import Row
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.prompts import named_columns
from trainloop.grading.questions import Question, call_turns_in, question_in
from trainloop.models.language_model import LanguageModel
from trainloop.tasks.preference.cuts import cut_to_limits
from trainloop.tasks.preference.rows import prompt_of, read_answers, text_of


def encode_reply(chat: Chat, conversation: Conversation) -> Tokens:
    (sequence,) = chat.encode_conversation(conversation, single_sequence=True)
    return sequence


def with_its_tail(chat: Chat, conversation: Conversation) -> Tokens:
    """What the template writes after the last end token, mostly a newline, is scored too, as TRL scores it."""
    tokens = encode_reply(chat, conversation)
    _, found, tail = chat.render(conversation).rpartition(chat.end_of_turn)
    ids = chat.tokenizer.encode(tail, add_special_tokens=False) if found and not tail.strip() else []
    return replace(tokens, ids=tokens.ids + ids, scored=tokens.scored + [True] * len(ids))


def encode_answers(
    model: LanguageModel,
    row: Row,
    answers: dict[str, Any],
    encode_chat: Callable[[Chat, Conversation], Tokens] = encode_reply,
    good: Collection[str] = ("chosen",),
) -> Example:
    """One sequence for each answer, in order."""
    config, sequences = model.config, []
    replies = read_answers(row, answers, config.data, good)
    for answer in replies:
        if isinstance(answer, Conversation):
            row_format = "chat"
            sequences.append(encode_chat(model.chat, answer))
        else:
            row_format = "text"
            sequences.append(model.text.encode(answer.prompt, answer.completion))
    drop_if_unwanted(row, has_answer=False, other_uses=named_columns(config.data))
    limits = config.own(PreferenceSettings).max_prompt_length, config.own(CompletionSettings).max_completion_length
    sequences, notes = cut_to_limits(sequences, *limits, model.ctx_len, model.text.opening_ids)
    given, aliases = prompt_of(replies[0], config.data), text_of(replies[0])
    return Example(sequences, 1, format=row_format, notes=notes, given=given, aliases=aliases)


def question_for(
    model: LanguageModel, row: Row, answers: dict[str, Any], right: Sequence[int] = (0,)
) -> Question | None:
    """For --metrics. The answers at the places in `right` are its references."""
    sequences = encode_answers(model, row, answers).sequences
    questions = [question for place in right if (question := question_in(sequences[place], model))]
    if not questions:
        return None
    first, *others = questions
    first.other_references = [other.reference for other in others if other.ids == first.ids]
    reply = read_answers(row, answers, model.config.data)[right[0]]
    if isinstance(reply, Conversation):
        first.call_turns = call_turns_in(reply, model)
    return first


def has_chats(data: Data) -> bool:
    return any("chat" in part.statistics.formats for part in data.train.parts)
