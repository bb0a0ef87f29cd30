"""Reads a prompt with each of its answers. An answer is all that the assistant does after the user's last message."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import Row, has_value, text_field
from trainloop.data.text import prompts
from trainloop.data.text.conversation import Conversation, Message, Turn, strings_in
from trainloop.data.text.formats import GOES_ON, Completion, check_filled
from trainloop.data.text.messages import read_item, read_turns
from trainloop.data.text.tools import check_answers, check_results
from trainloop.errors import BadRow, DropRow, abridge

_IDENTIFIER = re.compile(r"[\w.:/-]*", re.ASCII)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_answers(
    row: Row, answers: dict[str, Any], settings: DataSettings, good: Collection[str] = ("chosen",)
) -> list[Conversation] | list[Completion]:
    """One for each of `answers`, which are by their paths. Text stays plain, unless something makes the row a chat.

    Only the `good` ones must use their tools correctly. A wrong call may be the very thing that another one shows.
    """
    has_messages = any(map(_holds_messages, answers.values()))
    if len(answers) > 1 and not has_messages and _lacks_a_prompt_column(row, settings):
        return _read_transcripts(row, answers, settings, good)
    notes: list[str] = []
    replies = [_as_reply(answer, name, notes) for name, answer in answers.items()]
    if replies[0][0].role == "assistant":
        prompt = _require_prompt(row, settings)
    else:
        prompt = _prompt_before(replies[0], row, settings, notes)
    if isinstance(prompt, str) and not (has_messages or settings.chat):
        if not prompts.has_chat_context(row):
            return [Completion(prompt, answer) for answer in answers.values()]
        notes.append(prompts.BECOMES_CHAT)

    conversations = [prompts.make_conversation(row, prompts.as_context(prompt) + each, settings) for each in replies]
    start = _end_of_prompt(conversations)
    if not start:
        raise BadRow(f"{abridge(answers)} must begin with the assistant's turn, after a prompt that they share.")
    for name, conversation in zip(answers, conversations, strict=True):
        conversation.scored = [index for index in conversation.scored if index >= start]
        conversation.notes += notes
        if not conversation.scored:
            raise DropRow("one of its answers is marked as not to be learned")
        check_filled(conversation)
        if name in good:
            check_answers(conversation)
        else:
            check_results(conversation, conversation.scored[0])
    return conversations


def _end_of_prompt(conversations: list[Conversation]) -> int:
    """Behind the last of the user's messages that all share. 0 if they part at such a message."""
    end = 0
    for index, turns in enumerate(zip(*(each.turns for each in conversations), strict=False)):
        is_given = any(turn.role not in ("assistant", "tool") for turn in turns)
        if any(turn != turns[0] for turn in turns):
            return 0 if is_given else end
        if is_given:
            end = index + 1
    return end


def _require_prompt(row: Row, settings: DataSettings) -> prompts.Prompt:
    prompt = prompts.find_prompt(row, settings)
    if prompt is None and "prompt" in row:
        prompt = prompts.text_or_messages(row, "prompt")
    if prompt is None:
        raise BadRow(f"there is no column 'prompt'; found {abridge(row)}. Name another with --prompt-field.")
    if not any(turn.text.strip() or turn.calls for turn in prompts.as_turns(prompt)):
        raise BadRow("'prompt' is empty. Fill it in or remove the row.")
    return prompt


def _prompt_before(reply: list[Turn], row: Row, settings: DataSettings, notes: list[str]) -> list[Turn]:
    """For answers that begin with a prompt. Beside those, a column of messages is only a copy of one of them."""
    has_own_column = has_value(row, "prompt") or settings.prompt_field or settings.prompt_template
    prompt = prompts.find_prompt(row, settings) if has_own_column else None
    if isinstance(prompt, str) and not any(prompt.strip() in turn.text for turn in reply):
        notes.append("have answers that begin with their own prompt, and another prompt that is not used")
    return prompt if isinstance(prompt, list) and reply[: len(prompt)] != prompt else []


def _holds_messages(answer: Any) -> bool:
    return isinstance(answer, dict | list) or prompts.holds_messages(answer)


def _as_reply(answer: Any, name: str, notes: list[str]) -> list[Turn]:
    """Up to the assistant's last turn."""
    if not _holds_messages(answer):
        return prompts.as_turns(text_field({name: answer}, name), "assistant", name)
    turns = read_item(answer, name) if isinstance(answer, dict) else read_turns(json_list(answer, name), name)
    if all(turn.role != "assistant" for turn in turns):
        raise BadRow(f"{name!r} lacks the assistant's turn. Add the answer.")
    while turns[-1].role != "assistant":
        turns.pop()
        notes.append(GOES_ON)
    return turns


# Rows whose answers are whole transcripts, as HH-RLHF's are


def _read_transcripts(
    row: Row, answers: dict[str, Any], settings: DataSettings, good: Collection[str]
) -> list[Conversation] | list[Completion]:
    texts = {name: text_field(answers, name) for name in answers}
    if settings.chat or prompts.has_chat_context(row):
        messages = {name: _as_messages(text, name) for name, text in texts.items()}
        return read_answers(row, messages, settings, good)
    return _split_at_common_start(row, list(texts.values()))


def _lacks_a_prompt_column(row: Row, settings: DataSettings) -> bool:
    """An empty cell is a missing prompt, and no sign that the answers hold it."""
    return "prompt" not in [*row, *getattr(row, "empty_columns", ())] and prompts.find_prompt(row, settings) is None


def _split_at_common_start(row: Row, texts: Sequence[str]) -> list[Completion]:
    """Where TRL's `extract_prompt` splits them."""
    length = len(os.path.commonprefix(texts))  # noqa: RUF071 (characters, not paths)
    if length == min(map(len, texts)) or texts[0][:length].endswith(" "):
        length -= 1  # each answer keeps a character, and a space goes with the word behind it
    prompt = texts[0][:length]

    # Answers may begin alike by chance, while their prompt stands in another column.
    others = [text for text in strings_in(list(dict.values(row))) if text not in texts]
    may_be_elsewhere = any(not _IDENTIFIER.fullmatch(cell) and cell.strip() not in prompt for cell in others)
    if not prompt.strip() or (may_be_elsewhere and not _SPEAKER.match(prompt)):
        raise BadRow(
            f"there is no column 'prompt', and the answers do not begin with one; found {abridge(row)}. "
            "Name its column with --prompt-field."
        )
    return [Completion(prompt, text[length:]) for text in texts]


def _as_messages(transcript: str, name: str) -> list[Message]:
    before, *pieces = _SPEAKER.split(transcript)
    if before or not pieces:
        raise BadRow(
            f"there is no column 'prompt', and {name!r} has no turns such as 'Human:' and 'Assistant:' to make a "
            "chat of, as --chat or a system prompt asks. Name the prompt's column with --prompt-field."
        )
    speakers, texts = pieces[::2], pieces[1::2]
    return [{"role": speaker, "content": text} for speaker, text in zip(speakers, texts, strict=True)]
