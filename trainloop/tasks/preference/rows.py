"""Encodes a prompt with each of its answers, so that only the answers are scored."""

from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.data.inputs import turns_given
from trainloop.data.io.files import Row
from trainloop.data.text import prompts
from trainloop.data.text.formats import Completion
from trainloop.data.text.messages import Conversation, Message, json_list, read_messages
from trainloop.data.text.tool_use import check_results, check_tool_use
from trainloop.errors import BadRow, DropRow, abridge
from trainloop.tasks.preference import transcripts


def read_answers(row: Row, answers: dict[str, Any], settings: DataSettings) -> list[Conversation] | list[Completion]:
    """One for each of `answers`, which are by name. Text stays plain, unless something makes the row a chat."""
    has_messages = any(map(_holds_messages, answers.values()))
    if not has_messages and transcripts.lacks_a_prompt_column(row, settings):
        return _read_transcripts(row, answers, settings)
    opening, replies = _split_off_opening(answers)
    # Beside answers that begin with the prompt, a column of messages is only a copy of one of them.
    has_own_column = prompts.has_value(row, "prompt") or prompts.named_columns(settings)
    prompt = prompts.find_prompt(row, settings) if has_own_column or not opening else None
    if not opening:
        prompt = _require_prompt(row, prompt)

    notes = []
    if isinstance(prompt, str) and not (has_messages or settings.chat):
        if not prompts.has_chat_context(row):
            return [Completion(prompt, reply[0]["content"]) for reply in replies]
        notes.append(prompts.BECOMES_CHAT)
    if isinstance(prompt, str) and opening:
        if not any(prompt.strip() in message["content"] for message in opening):
            notes.append("have answers that begin with their own prompt, and another prompt that is not used")
        prompt = None

    context = [message | {"train": False} for message in prompts.as_messages(prompt or [])]
    context = opening if opening[: len(context)] == context else context + opening
    conversations = [prompts.make_conversation(row, context + reply, settings) for reply in replies]
    for name, conversation, reply in zip(answers, conversations, replies, strict=True):
        first_of_reply = len(conversation.messages) - len(reply)
        conversation.turns = [turn for turn in conversation.turns if turn >= first_of_reply]  # not the history's
        conversation.notes += notes
        if not conversation.turns:
            raise DropRow("one of its answers is marked as not to be learned")
        if name == "chosen":
            check_tool_use(conversation)
        else:  # a wrong call may be the very thing that the row teaches to avoid
            check_results(conversation.messages[: first_of_reply + 1])
    return conversations


def prompt_of(answer: Conversation | Completion, settings: DataSettings) -> list[str]:
    """As `Example.given` holds it."""
    if isinstance(answer, Completion):
        return [answer.prompt]
    return turns_given(answer.excerpt(0, answer.turns[0]), settings.system_prompt)


def _read_transcripts(
    row: Row, answers: dict[str, Any], settings: DataSettings
) -> list[Conversation] | list[Completion]:
    texts = {name: prompts.text_field(answers, name) for name in answers}
    if settings.chat or prompts.has_chat_context(row):
        return read_answers(row, {name: transcripts.as_turns(text, name) for name, text in texts.items()}, settings)
    return transcripts.split_at_common_start(row, list(texts.values()))


def _require_prompt(row: Row, prompt: prompts.Prompt | None) -> prompts.Prompt:
    if prompt is None and "prompt" in row:
        prompt = prompts.text_or_messages(row, "prompt")
    if prompt is None:
        raise BadRow(f"there is no column 'prompt'; found {abridge(row)}. Name another with --prompt-field.")
    if _is_empty(prompts.as_messages(prompt)):
        raise BadRow("'prompt' is empty. Fill it in or remove the row.")
    return prompt


def _split_off_opening(answers: dict[str, Any]) -> tuple[list[Message], list[list[Message]]]:
    """Messages with which all answers begin, before the last, are the prompt."""
    replies = [_as_reply(answer, name) for name, answer in answers.items()]
    shared = 0
    if replies[0][0]["role"] != "assistant":
        while all(len(reply) > shared + 1 and reply[shared] == replies[0][shared] for reply in replies):
            shared += 1
    for name, reply in zip(answers, replies, strict=True):
        if reply[shared]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise BadRow(
                f"{name!r} must begin and end with the assistant's turn, after a prompt that all answers share."
            )
    return [message | {"train": False} for message in replies[0][:shared]], [reply[shared:] for reply in replies]


def _holds_messages(answer: Any) -> bool:
    return isinstance(answer, dict | list) or prompts.holds_messages(answer)


def _as_reply(answer: Any, name: str) -> list[Message]:
    if not _holds_messages(answer):
        return prompts.as_messages(prompts.text_field({name: answer}, name), "assistant")
    messages = read_messages([answer] if isinstance(answer, dict) else json_list(answer, name), name)
    if _is_empty(messages):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return messages


def _is_empty(messages: list[Message]) -> bool:
    return not any(message["content"].strip() or "tool_calls" in message for message in messages)
