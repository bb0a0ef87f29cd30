"""The one form of a chat, whatever its file's format: turns with typed parts, calls, results and tools."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

from trainloop.data.rows import Row

Message = dict[str, Any]  # a turn as OpenAI's API, chat templates and users' functions take it
Tool = dict[str, Any]  # as a server sends it: {"type": "function", "function": {"name", "description", "parameters"}}
Span = tuple[int, int]  # characters: start and end

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # logs and templates differ in which they use
CALL_ID = "call0"  # four digits follow, as Mistral's templates insist on nine characters


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str
    block: str = ""  # as the content spelled it, in <think> tags, for a template that has no field for it


@dataclass(frozen=True)
class Image:
    source: Any  # None holds the place of one in the row's column


Part = Text | Reasoning | Image


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False)

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}

    def as_tool_call(self) -> dict[str, Any]:
        identity = {} if self.id is None else {"id": self.id}
        return identity | {"type": "function", "function": self.as_function()}

    def describe(self) -> str:
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.arguments.items())
        return f"{self.name}({', '.join(arguments)})"


@dataclass(frozen=True)
class Turn:
    """Make one with `make_turn`. The result of a call is a turn whose role is tool."""

    role: str
    parts: tuple[Part, ...]
    calls: tuple[Call, ...] = ()
    tool_name: str | None = None  # of a result
    call_id: str | None = field(default=None, compare=False)  # of a result
    train: bool = field(default=True, compare=False)
    scored_spans: tuple[Span, ...] | None = None  # of its text, if only those are to be learned
    extras: dict[str, Any] = field(default_factory=dict, compare=False)  # further keys, which a template may read
    path: str = field(default="", compare=False)  # in its row, such as messages[2]
    unused: tuple[str, ...] = field(default=(), compare=False)  # the paths of keys inside it that mean nothing here
    # With its tools, calls or results as the text that spelled them, for a template that has no place for those.
    as_written: "Turn | None" = field(default=None, compare=False)

    @cached_property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @cached_property
    def reasoning(self) -> Reasoning | None:
        return next((part for part in self.parts if isinstance(part, Reasoning)), None)

    @cached_property
    def images(self) -> list[Any]:
        return [part.source for part in self.parts if isinstance(part, Image)]

    def content(self, image: str = "") -> str:
        """Its text behind any <think> block, with `image` in the place of each image."""
        block = self.reasoning.block if self.reasoning else ""
        if not image:
            return block + self.text
        shown = (part for part in self.parts if not isinstance(part, Reasoning))
        return block + "".join(part.text if isinstance(part, Text) else image for part in shown)

    def with_parts(self, *parts: Part | str) -> "Turn":
        return replace(self, parts=_in_one_form(parts))

    def with_text(self, text: str) -> "Turn":
        """In the place of an answer's own. Its reasoning stays."""
        if self.reasoning:
            return self.with_parts(self.reasoning, text)
        return self.with_parts(text)

    def as_message(self, image: str = "") -> Message:
        message: Message = {"role": self.role}
        if self.tool_name:
            message["name"] = self.tool_name
        message["content"] = self.content(image)
        if self.reasoning and not self.reasoning.block:
            message["reasoning_content"] = self.reasoning.text
        if self.calls:
            message["tool_calls"] = [call.as_tool_call() for call in self.calls]
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return self.extras | message

    def describe(self) -> str:
        """For people to read, with a call as `→ weather(city="Oslo")` and its result as `← 9 degrees`."""
        content = self.content("[image] ")
        if self.role == "tool":
            return f"← {content}"
        lines = [content] if content else []
        return "\n".join([*lines, *(f"→ {call.describe()}" for call in self.calls)])


def make_turn(role: str, *parts: Part | str, **further: Any) -> Turn:
    """A <think> block that opens an answer is its reasoning."""
    turn = Turn(role, _in_one_form(parts), **further)
    return with_reasoning_split_off(turn) if turn.text.lstrip().startswith("<think>") else turn


def with_reasoning_split_off(turn: Turn) -> Turn:
    """All before an answer's first </think>."""
    thought, found, rest = turn.text.partition("</think>")
    if turn.role != "assistant" or not found or turn.images:
        return turn
    rest = rest.lstrip("\n")
    inline = Reasoning(thought.strip().removeprefix("<think>").strip(), block=turn.text.removesuffix(rest))
    if turn.reasoning:
        return turn.with_parts(turn.reasoning, inline, rest)
    return turn.with_parts(inline, rest)


def _in_one_form(parts: Iterable[Part | str]) -> tuple[Part, ...]:
    """All reasoning comes first, as one part, and texts that follow each other are one."""
    reasoning: list[Reasoning] = []
    shown: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            part = Text(part)
        if isinstance(part, Reasoning):
            reasoning.append(part)
        elif isinstance(part, Text) and shown and isinstance(last := shown[-1], Text):
            shown[-1] = Text(last.text + part.text)
        else:
            shown.append(part)
    texts = list(dict.fromkeys(part.text.strip() for part in reasoning))  # logs repeat it under several names
    if len(texts) > 1:
        return (Reasoning("\n\n".join(text for text in texts if text)), *shown)
    return (*reasoning[-1:], *shown)


def with_call_ids(turns: Iterable[Turn]) -> list[Turn]:
    """Servers and some templates insist on them. Results stand in the order of their calls."""
    numbered: list[Turn] = []
    waiting: list[Call] = []
    new_ids = (f"{CALL_ID}{number:04d}" for number in count())
    for turn in turns:
        if not all(call.id for call in turn.calls):
            turn = replace(turn, calls=tuple(replace(call, id=call.id or next(new_ids)) for call in turn.calls))
        waiting += turn.calls
        if turn.role == "tool" and waiting and (call_id := waiting.pop(0).id) != turn.call_id:
            turn = replace(turn, call_id=call_id)
        numbered.append(turn)
    return numbered


def strings_in(value: Any) -> Iterator[str]:
    """Those of a JSON value, its keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from strings_in(item)


def function_of(tool: Tool) -> dict[str, Any]:
    """A tool that is built into a model or a server has no wrapper."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def parameters_of(name: str, tools: list[Tool]) -> dict[str, dict[str, Any]]:
    """The schema of each parameter of the tool with this name."""
    schema = next((each.get("parameters") for each in map(function_of, tools) if each.get("name") == name), None)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return {}
    return {key: value for key, value in properties.items() if isinstance(value, dict)}


@dataclass
class Conversation:
    turns: list[Turn]
    scored: list[int] = field(default_factory=list)  # the indices of the answers to learn, in order
    tools: list[Tool] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # this row's own, for the chat template
    notes: list[str] = field(default_factory=list)
    row: Row = field(default_factory=dict, compare=False, repr=False)  # it knows where paths in <img> tags start

    @property
    def opening(self) -> int:
        """How many turns at its start are the system prompt."""
        others = (index for index, turn in enumerate(self.turns) if turn.role not in ("system", "developer"))
        return next(others, len(self.turns))

    def answers(self) -> list[Turn]:
        """Those to learn."""
        return [self.turns[index] for index in self.scored]

    def messages(self) -> list[Message]:
        return [turn.as_message() for turn in self.turns]

    def tools_as_json(self) -> str:
        """Empty if it has neither tools nor calls."""
        has_calls = any(turn.calls for turn in self.turns)
        return json.dumps(self.tools or [], default=str) if self.tools or has_calls else ""

    def exchange_of(self, index: int) -> int:
        """Where the exchange starts that this turn belongs to: at the user's words after an answer."""
        opening = self.opening
        while index > opening and not self._starts_exchange(index):
            index -= 1
        return index

    def exchange_bounds(self) -> list[int]:
        """Where each exchange starts, and where the last scored one ends."""
        starts = [index for index in range(self.opening + 1, self.scored[-1]) if self._starts_exchange(index)]
        return [self.opening, *starts, self.scored[-1] + 1]

    def excerpt(self, start: int, stop: int) -> "Conversation":
        """Those turns, behind the system prompt."""
        start = max(start, self.opening)
        shift = start - self.opening
        scored = self.scored[bisect_left(self.scored, start) : bisect_left(self.scored, stop)]
        turns = self.turns[: self.opening] + self.turns[start:stop]
        return replace(self, turns=turns, scored=[index - shift for index in scored])

    def _starts_exchange(self, index: int) -> bool:
        return self.turns[index].role == "user" and self.turns[index - 1].role == "assistant"
