"""Reads a prompt with each of its answers. An answer is all that the assistant does after the user's last message."""

from collections.abc import Collection
from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.data.inputs import turns_given
from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import Row, has_value, text_field
from trainloop.data.text import prompts
from trainloop.data.text.conversation import Conversation, Turn
from trainloop.data.text.formats import GOES_ON, Completion, check_filled
from trainloop.data.text.messages import read_item, read_turns
from trainloop.data.text.tools import check_answers, check_results
from trainloop.errors import BadRow, DropRow, abridge
from trainloop.tasks.preference import transcripts


def read_answers(
    row: Row, answers: dict[str, Any], settings: DataSettings, good: Collection[str] = ("chosen",)
) -> list[Conversation] | list[Completion]:
    """One for each of `answers`, which are by their paths. Text stays plain, unless something makes the row a chat.

    Only the `good` ones must use their tools correctly. A wrong call may be the very thing that another one shows.
    """
    has_messages = any(map(_holds_messages, answers.values()))
    if len(answers) > 1 and not has_messages and transcripts.lacks_a_prompt_column(row, settings):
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


def prompt_of(answer: Conversation | Completion, settings: DataSettings) -> list[str]:
    """As `Example.given` holds it."""
    if isinstance(answer, Completion):
        return [answer.prompt]
    return turns_given(answer.excerpt(0, answer.scored[0]), settings.system_prompt)


def text_of(answer: Conversation | Completion) -> list[str]:
    """For `Example.aliases`. Without a prompt column, a pair's prompt takes in all that its answers begin with."""
    return [answer.prompt + answer.completion] if isinstance(answer, Completion) else []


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


def _read_transcripts(
    row: Row, answers: dict[str, Any], settings: DataSettings, good: Collection[str]
) -> list[Conversation] | list[Completion]:
    texts = {name: text_field(answers, name) for name in answers}
    if settings.chat or prompts.has_chat_context(row):
        messages = {name: transcripts.as_messages(text, name) for name, text in texts.items()}
        return read_answers(row, messages, settings, good)
    return transcripts.split_at_common_start(row, list(texts.values()))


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
