"""Brings OpenAI and ShareGPT messages into the one form that chat templates take."""

import json
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

from trainloop.data.images.in_rows import IMAGES, take_image_parts
from trainloop.data.io.files import Row
from trainloop.data.io.json_rows import parse_json
from trainloop.data.text.marks import take_message_marks, take_scored_parts
from trainloop.errors import BadRow

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "observation": "tool", "function": "tool", "ipython": "tool"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "model", "bot", "chatgpt", "function_call"), "assistant")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SCORED_PARTS = "scored_parts"  # the key of a message whose content is to be learned only in places


@dataclass
class Conversation:
    messages: list[Message]
    turns: list[int] = field(default_factory=list)  # the messages to score, in order
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # this row's own, for the chat template
    notes: list[str] = field(default_factory=list)
    row: Row = field(default_factory=dict, compare=False, repr=False)  # it knows where paths in <img> tags start

    @property
    def opening(self) -> int:
        """How many messages at its start are the system prompt."""
        others = (
            index for index, message in enumerate(self.messages) if message["role"] not in ("system", "developer")
        )
        return next(others, len(self.messages))

    def tools_as_json(self) -> str:
        """Empty if it has neither tools nor calls."""
        has_calls = any("tool_calls" in message for message in self.messages)
        return json.dumps(self.tools or [], default=str) if self.tools or has_calls else ""

    def exchange_of(self, index: int) -> int:
        """Where the exchange starts that this message belongs to: at the user's words after an answer."""
        opening = self.opening
        while index > opening and not self._starts_exchange(index):
            index -= 1
        return index

    def exchange_bounds(self) -> list[int]:
        """Where each exchange starts, and where the last scored one ends."""
        starts = [index for index in range(self.opening + 1, self.turns[-1]) if self._starts_exchange(index)]
        return [self.opening, *starts, self.turns[-1] + 1]

    def excerpt(self, start: int, stop: int) -> "Conversation":
        """Those messages, behind the system prompt."""
        start = max(start, self.opening)
        shift = start - self.opening
        turns = self.turns[bisect_left(self.turns, start) : bisect_left(self.turns, stop)]
        messages = self.messages[: self.opening] + self.messages[start:stop]
        return replace(self, messages=messages, turns=[turn - shift for turn in turns])

    def _starts_exchange(self, index: int) -> bool:
        return self.messages[index]["role"] == "user" and self.messages[index - 1]["role"] == "assistant"


def kind(value: Any) -> str:
    names = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
    return names.get(type(value), f"a {type(value).__name__}")


def json_list(value: Any, name: str) -> list[Any]:
    """A list, or one written as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value)
    if not isinstance(value, list):
        raise BadRow(f"{name!r} is {kind(value)}, not a list. Write it as a JSON list.")
    return value


def read_messages(items: list[Any], name: str) -> list[Message]:
    """A message that must not be scored comes back with "train": False."""
    if not items or not all(isinstance(item, dict) for item in items):
        raise BadRow(f'{name!r} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message({key.strip().lower(): value for key, value in item.items()}))
        except BadRow as error:
            raise BadRow(f"message {number} of {name!r}: {error}") from None
    return messages


def _message(item: dict[str, Any]) -> Message:
    speaker = item.pop("role", item.pop("from", None))
    content = item.pop("content", item.pop("value", None))
    spoken = str(speaker).strip().lower()
    role = _OTHER_NAMES.get(spoken, spoken)
    if role not in ROLES:
        raise BadRow(f"the role is {speaker!r}. Use one of {', '.join(ROLES)}.")
    calls = item.pop("tool_calls", None) or item.pop("function_call", None)
    if spoken == "function_call":
        calls, content = content, None
    if content is None and not calls:
        raise BadRow("it has no content. Add it, or remove the message.")
    content, images = take_image_parts(content, item.pop(IMAGES, None))
    text = _text(content)
    is_wanted = take_message_marks(item)
    scored_parts = take_scored_parts(item, content, len(text))
    # A null, such as the API's "tool_calls": null, would make templates that test for the key take the wrong branch.
    message = {key: value for key, value in item.items() if value not in (None, [])}
    message |= {"role": role, "content": text, "train": is_wanted and scored_parts != []}
    if images:
        message[IMAGES] = images
    if scored_parts:
        message[SCORED_PARTS] = scored_parts
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, _text(reasoning))  # templates differ in which they read
    if calls:
        calls = parse_json(calls) if isinstance(calls, str) else calls
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    elif role == "assistant" and message["train"] and not message["content"].strip() and not reasoning:
        raise BadRow("the assistant's text is empty. Fill it in, or remove the message.")
    return message


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRow("its content has a part that is neither text nor an image. Only those can be trained on.")
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise BadRow(f"its content is {kind(content)}. Write it as a string.")
    return content or ""


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow('a tool call must look like {"function": {"name": "f", "arguments": {...}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} are {kind(arguments)}. Write them as a JSON object.")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
