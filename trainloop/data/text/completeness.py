"""The rule for every chat, in every task: each of its parts reaches the text, or it is reported.

A part whose loss would teach the model something false makes a bad row. One that the user may have meant gets a note.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from trainloop.data.images.in_rows import IMAGES, MARK
from trainloop.data.text.answers import split_reasoning
from trainloop.data.text.messages import REASONING_KEYS, Conversation, Message
from trainloop.data.text.template import Template
from trainloop.data.text.tool_use import function_of
from trainloop.errors import BadRow

_FIX = "Add --chat-template default, which shows it, or give a file of your own there"
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "id", IMAGES, *REASONING_KEYS}
_MARK = re.compile(r"zq\d+x\d+[a-z]+?qz")
MAX_REMEMBERED_SHAPES = 1000


class Completeness:
    """Looking for a short text proves little: a tool's result of 22 also occurs in the answer, "It is 22 degrees".

    So it first renders the conversation with a unique mark in place of each part, and then looks for the real text.
    """

    def __init__(self, template: Template) -> None:
        self.template = template
        self._lost_by_shape: dict[str, set[str]] = {}

    def check_context(self, conversation: Conversation, turn: int, prompt: str) -> list[str]:
        """The messages before `turn` against `prompt`, and whether that turn would be shown. Returns notes."""
        messages, tools = conversation.messages[: turn + 1], conversation.tools or []
        lost = self._lost_marks(messages, tools, turn)
        notes = []
        for index, message in enumerate(messages):
            notes += self._check_marks(index, message, lost)
            notes += self._check_keys(message)

        text = _Text(prompt)
        for message in messages[:turn]:
            content = message["content"]
            if message["role"] == "assistant":  # old reasoning is left out at inference too
                _, content = split_reasoning(message, self.template)
            if "tool_calls" not in message and not all(map(text.holds, content.split(MARK))):
                notes.append(f"have text in a {message['role']} message that the chat template changes or cuts")
        return notes + self._check_tools(messages, tools, lost, text)

    def check_answer(self, message: Message, turn: int, answer: str) -> list[str]:
        text, notes = _Text(answer), []
        reasoning, content = split_reasoning(message, self.template)
        if not text.holds(reasoning):
            notes.append(
                "lose their reasoning, which the chat template leaves out or its prompt has closed; "
                "--chat-template-kwargs may switch thinking on, or another --chat-template may keep it"
            )
        if "tool_calls" not in message and not text.holds(content):
            raise BadRow(f"the chat template changes or cuts the answer in message {turn + 1}. {_FIX}.")
        for call in message.get("tool_calls", []):
            name = call["function"]["name"]
            if not all(map(text.holds, [name, *_strings(call["function"]["arguments"])])):
                raise BadRow(f"the chat template leaves out part of the call of {name} in message {turn + 1}. {_FIX}.")
        return notes

    def _check_marks(self, index: int, message: Message, lost: set[str]) -> list[str]:
        role, where = message["role"], f"message {index + 1}"
        for number, call in enumerate(message.get("tool_calls", [])):
            if {_mark(index, number, "call"), _mark(index, number, "argument")} & lost:
                name = call["function"]["name"]
                raise BadRow(f"the chat template leaves out tool calls, such as that of {name} in {where}. {_FIX}.")
        if _mark(index, 0, "content") not in lost:
            return []
        if "tool_calls" in message:
            return ["lose the text beside a tool call, which the chat template leaves out"]
        if role == "tool":
            raise BadRow(f"the chat template leaves out the tool's result in {where}. {_FIX}.")
        raise BadRow(
            f"the chat template leaves out {where}, whose role is {role}. {_FIX}, or give its text to the user."
        )

    def _check_keys(self, message: Message) -> list[str]:
        known = _KNOWN_KEYS | {"name"} if message["role"] == "tool" else _KNOWN_KEYS
        unread = [key for key in message if key not in known and key not in self._template_words]
        return [f"have messages with the key {key!r}, which the chat template does not read" for key in unread]

    def _check_tools(self, messages: list[Message], tools: list[Any], lost: set[str], text: "_Text") -> list[str]:
        called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", [])}
        notes = []
        for number, tool in enumerate(tools):
            function = function_of(tool)
            name = str(function.get("name"))
            if _mark(0, number, "tool") in lost:
                is_described = any(name in message["content"] for message in messages if message["role"] != "assistant")
                if name in called and not is_described:
                    raise BadRow(
                        f"the chat template leaves out the row's tools, so the model would learn to call {name} "
                        f"without being told of it. {_FIX}."
                    )
                notes.append("have tools that the chat template leaves out; another --chat-template may show them")
            elif _mark(0, number, "description") in lost or not all(map(text.holds, _parameter_names(function))):
                notes.append("have tools whose description or parameters the chat template leaves out")
        return notes

    def _lost_marks(self, messages: list[Message], tools: list[Any], turn: int) -> set[str]:
        """Which parts are shown depends on the conversation's shape, so most rows need no rendering."""
        marked = [_marked_message(index, message) for index, message in enumerate(messages)]
        marked_tools = [_marked_tool(number, tool) for number, tool in enumerate(tools)]
        context_marks = set(_MARK.findall(repr([marked[:turn], marked_tools])))
        answer_marks = set(_MARK.findall(repr(marked[turn:])))
        shape = repr([[message["role"] for message in messages], sorted(context_marks), sorted(answer_marks)])
        if shape not in self._lost_by_shape:
            if len(self._lost_by_shape) >= MAX_REMEMBERED_SHAPES:
                self._lost_by_shape.clear()
            prompt = self.template.render(marked[:turn], prompt=True, tools=marked_tools or None)
            lost = context_marks - set(_MARK.findall(prompt))
            if answer_marks:
                lost |= answer_marks - set(_MARK.findall(self.template.render(marked, tools=marked_tools or None)))
            self._lost_by_shape[shape] = lost
        return self._lost_by_shape[shape]

    @cached_property
    def _template_words(self) -> set[str]:
        return set(re.findall(r"\w+", self.template.source))


def _mark(message: int, item: int, kind: str) -> str:
    return f"zq{message}x{item}{kind}qz"


def _marked_message(index: int, message: Message) -> Message:
    marked = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, IMAGES)}
    if message["content"].strip():
        marked["content"] = _mark(index, 0, "content")
    if "tool_calls" in message:
        marked["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            arguments = {"a": _mark(index, number, "argument")} if call["function"]["arguments"] else {}
            function = {"name": _mark(index, number, "call"), "arguments": arguments}
            marked["tool_calls"].append(call | {"function": function})
    return marked


def _marked_tool(number: int, tool: dict[str, Any]) -> dict[str, Any]:
    function = function_of(tool)
    marked = function | {"name": _mark(0, number, "tool")}
    if function.get("description"):
        marked["description"] = _mark(0, number, "description")
    return marked if function is tool else tool | {"function": marked}


def _parameter_names(function: dict[str, Any]) -> list[str]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return list(properties) if isinstance(properties, dict) else []


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class _Text:
    """Finds a part although the template has changed its spaces, or quoted it. Parts are asked for in their order."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._cursor = 0

    def holds(self, part: str) -> bool:
        part = part.strip()
        start = self.text.find(part, self._cursor)
        if start >= 0:
            self._cursor = start
            return True
        quoted = [json.dumps(part, ensure_ascii=False), json.dumps(part), repr(part)]
        return any(_without_spaces(form) in self._dense for form in [part, *(form[1:-1] for form in quoted)])

    @cached_property
    def _dense(self) -> str:
        return _without_spaces(self.text)


def _without_spaces(text: str) -> str:
    return text.translate(dict.fromkeys(map(ord, " \t\r\n")))
