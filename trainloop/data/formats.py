"""Recognises the row formats of language modelling, and checks each row against its format."""

from dataclasses import dataclass
from typing import Any

from trainloop.data.chat import Message
from trainloop.data.readers import Row
from trainloop.errors import BadRow, abridge, suggest

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass
class Completion:
    format: str
    prompt: str
    completion: str


@dataclass
class Conversation:
    format: str
    messages: list[Message]
    turns: list[int]  # the messages to score


def recognise(row: Row, prompt_field: str | None, completion_field: str | None) -> Completion | Conversation:
    if prompt_field or completion_field:
        prompt = text_field(row, prompt_field or "prompt", may_be_empty=True) if prompt_field or "prompt" in row else ""
        return Completion("prompt and completion", prompt, text_field(row, completion_field or "completion"))
    if "messages" in row:
        messages = check_messages(row["messages"], "messages")
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if not turns:
            raise BadRow("no assistant message follows another message, so there is nothing to learn. Add one.")
        return Conversation("chat", messages, turns)
    if "prompt" in row and "completion" in row:
        prompt = text_field(row, "prompt", may_be_empty=True)
        return Completion("prompt and completion", prompt, text_field(row, "completion"))
    for name in ("text", "input"):
        if name in row:
            return Completion("text", "", text_field(row, name))
    raise BadRow(
        f"no known format has the columns found: {abridge(row) or 'none'}. Use text (or input), prompt and completion, "
        "or messages; or name your columns with --prompt-field and --completion-field."
    )


def text_field(row: Row, name: str, *, may_be_empty: bool = False) -> str:
    if name not in row:
        raise BadRow(f"there is no column {name!r}; found {abridge(row) or 'none'}.{suggest(name, row)}")
    value = row[name]
    if not isinstance(value, str):
        raise BadRow(f"{name!r} is {kind(value)}, not text. Write it as a string.")
    if not (may_be_empty or value.strip()):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return value


def check_messages(messages: Any, name: str) -> list[Message]:
    if not isinstance(messages, list) or not messages or not all(isinstance(item, dict) for item in messages):
        raise BadRow(f'{name!r} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in ROLES:
            raise BadRow(f"message {number} has the role {message.get('role')!r}. Use one of {', '.join(ROLES)}.")
        if not isinstance(message.get("content"), str):
            raise BadRow(f"the content of message {number} is {kind(message.get('content'))}. Write it as a string.")
    return messages


def kind(value: Any) -> str:
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return names.get(type(value), f"a {type(value).__name__}")
