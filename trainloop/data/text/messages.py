"""Parses a list of messages into turns: OpenAI's chat and Responses items, Anthropic's blocks, and ShareGPT.

Logs mix these forms, so each item and each part is known by itself. `path` says where it stands in its row.
"""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from trainloop.data.images.files import SOURCE_KEYS, source_in
from trainloop.data.images.in_chats import as_list, is_image_part
from trainloop.data.io.json_rows import json_value
from trainloop.data.rows import kind
from trainloop.data.text.conversation import REASONING_KEYS, Call, Image, Part, Reasoning, Span, Text, Turn, make_turn
from trainloop.data.text.marks import take_marks, take_scored_spans
from trainloop.errors import BadRow

ROLES = ("system", "developer", "user", "assistant", "tool")
# Those of ShareGPT, LLaMA-Factory and ms-swift, and older ones of OpenAI and Llama.
_CALLING_ROLES = ("function_call", "tool_call")
_OTHER_ROLES = {"human": "user"} | dict.fromkeys(("observation", "tool_response", "function", "ipython"), "tool")
_OTHER_ROLES |= dict.fromkeys(("gpt", "model", "bot", "chatgpt", *_CALLING_ROLES), "assistant")
_ARGUMENTS = ("arguments", "args", "input", "parameters")


def one_of(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Item(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """An object in a row. A key that its class does not declare is listed as unused."""

    @classmethod
    def key_of(cls, name: str, item: dict[str, Any]) -> str:
        """Which of a field's names the item uses."""
        names: Any = cls.model_fields[name].validation_alias
        return next((key for key in names.choices if key in item), name)


class ChatMessage(Item):
    role: str = one_of("role", "from")
    content: Any = one_of("content", "value", default=None)
    refusal: str = ""
    reasoning_content: str | list[Any] = ""
    reasoning: str | list[Any] = ""
    thinking: str | list[Any] = ""
    tool_calls: Any = one_of("tool_calls", "toolcalls", default=None)
    function_call: Any = None
    tool_call_id: str | None = one_of("tool_call_id", "toolcallid", default=None)
    images: Any = None  # Ollama lists them apart


class CallItem(Item):
    """Also Anthropic's tool_use, a Responses function_call, and the calls of LangChain, Llama and xLAM."""

    type: Literal["function", "tool_call"] = "function"
    index: int | None = None  # its place in the list, which a streamed reply repeats
    name: str = Field(min_length=1)
    arguments: Any = one_of(*_ARGUMENTS, default=None)
    id: str | None = one_of("call_id", "id", default=None)


class ToolCall(Item):
    type: Literal["function"] = "function"
    index: int | None = None
    id: str | None = None
    function: dict[str, Any]


class TextPart(Item):
    text: str = one_of("text", "refusal")


class ReasoningPart(Item):
    text: str | list[Any] = one_of("text", "thinking", "reasoning", "content", "summary", default="")


class Result(Item):
    """Anthropic's tool_result, or a Responses function_call_output."""

    call_id: str = one_of("tool_use_id", "call_id")
    content: Any = one_of("content", "output", default="")


T = TypeVar("T", bound=Item)


def as_object(value: Any, path: str) -> dict[str, Any]:
    """A null, such as the API's "tool_calls": null, counts as absent."""
    if not isinstance(value, dict):
        raise BadRow(f"{path} is {kind(value)}. Write it as a JSON object.")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def parse(model: type[T], item: dict[str, Any], path: str) -> T:
    try:
        return model.model_validate(item)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"{path}.{fault['loc'][0]}"
        if fault["type"] == "missing":
            raise BadRow(f"{where} is missing. Add it.") from None
        raise BadRow(f"{where} is {fault['input']!r:.60}. {fault['msg']}.") from None


def read_turns(items: list[Any], path: str, any_role: bool = False) -> list[Turn]:
    if not items:
        raise BadRow(f'{path!r} must be a list of messages, such as [{{"role": "user", "content": "Hi"}}].')
    return [turn for index, item in enumerate(items) for turn in read_item(item, f"{path}[{index}]", any_role)]


def read_item(value: Any, path: str, any_role: bool = False) -> list[Turn]:
    """Several turns if it holds results."""
    item = as_object(value, path)
    if item.get("type") == "message":
        del item["type"]
    if "role" in item or "from" in item or "type" not in item:
        return _read_message(item, path, any_role)
    if item["type"] not in ("function_call", "function_call_output", "reasoning"):
        raise _unknown_type(item["type"], path, "message, function_call, function_call_output or reasoning")
    train, content = take_marks(item, path), TurnBuilder(path)
    content.add_part(item, path)
    return content.turns("assistant", train=train)


def read_content(role: str, value: Any, path: str) -> list[Turn]:
    """A text or a list of parts, whose role follows from where it stands."""
    content = TurnBuilder(path)
    content.add(value, path)
    if not content.parts:
        raise BadRow(f"{path} has no text. Fill it in or remove the row.")
    return content.turns(role)


def _read_message(item: dict[str, Any], path: str, any_role: bool) -> list[Turn]:
    message, content = parse(ChatMessage, item, path), TurnBuilder(path)
    speaker, content_path = message.role.strip().lower(), f"{path}.{message.key_of('content', item)}"
    role = _OTHER_ROLES.get(speaker, speaker)
    if role not in ROLES and not any_role:
        raise BadRow(f"{path}.{message.key_of('role', item)} is {message.role!r}. Use one of {', '.join(ROLES)}.")

    content.parts += map(Image, as_list(message.images))
    if speaker in _CALLING_ROLES:
        content.add_calls_behind_reasoning(message.content, content_path)
    elif role == "tool":
        content.add_result(message.content, content_path)
    else:
        content.add(message.content, content_path)
    content.add(message.refusal or None, f"{path}.refusal")
    fields = {key: getattr(message, key) for key in REASONING_KEYS}
    content.parts += [Reasoning(content.text_of(value, f"{path}.{key}")) for key, value in fields.items() if value]
    for key, calls in [("tool_calls", message.tool_calls), ("function_call", message.function_call)]:
        if not calls:
            continue
        listed = TurnBuilder(path, unused=content.unused)
        listed.add_calls(calls, f"{path}.{key}")
        content.calls += [call for call in listed.calls if call not in content.calls]  # a log may hold two forms
    if not (content.parts or content.calls or content.results or content.unused):
        raise BadRow(f"{path}.content is missing. Add it, or remove the message.")

    extras = {key: value for key, value in (message.model_extra or {}).items() if value != []}
    spans = take_scored_spans(extras, path, content.length)
    if spans is None and content.has_unscored_text:
        spans = tuple(content.scored_spans)
    train = take_marks(extras, path) and spans != ()
    name = str(extras.pop("name", extras.pop("tool_name", ""))) if role == "tool" else ""
    marks = {"train": train, "scored_spans": spans or None}
    return content.turns(role, tool_name=name or None, call_id=message.tool_call_id, extras=extras, **marks)


@dataclass
class TurnBuilder:
    """Gathers what one message holds."""

    path: str
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    length: int = 0  # of its text so far
    scored_spans: list[Span] = field(default_factory=list)
    has_unscored_text: bool = False

    def turns(self, role: str, **further: Any) -> list[Turn]:
        if role != "assistant" and (self.calls or any(isinstance(part, Reasoning) for part in self.parts)):
            raise BadRow(f"{self.path} has a call or reasoning, and its role is {role}. Give those to the assistant.")
        if self.results and not (self.parts or self.calls):
            unused = [*self.unused, *(f"{self.path}.{key}" for key in further.get("extras", ()))]
            return [replace(result, unused=(*result.unused, *unused)) for result in self.results]
        if self.results and role == "assistant":
            raise BadRow(f"{self.path} is the assistant's, and holds a result. Put that into a message of its own.")
        if role in ("system", "developer", "tool"):  # their parts are separate texts, while others may split a sentence
            self._put_texts_on_lines()
        own = make_turn(
            role, *self.parts, calls=tuple(self.calls), path=self.path, unused=tuple(self.unused), **further
        )
        return [*self.results, own]

    def add(self, content: Any, path: str) -> None:
        if isinstance(content, str):
            self._add_text(content)
        elif isinstance(content, list):
            for index, part in enumerate(content):
                self.add_part(as_object(part, f"{path}[{index}]"), f"{path}[{index}]")
        elif content is not None:
            raise BadRow(f"{path} is {kind(content)}. Write it as a string, or as a list of parts.")

    def add_part(self, part: dict[str, Any], path: str) -> None:
        train, is_image = take_marks(part, path), is_image_part(part)
        is_text, part_type = _is_text(part), part.pop("type", None)
        if is_text:
            self._add_text(self._parse(TextPart, part, path).text, train)
        elif not train:
            raise BadRow(f"{path} is marked as not to be learned, which only text can be. Mark the whole message.")
        elif is_image:
            self.parts.append(Image(source_in(part)))
            self.unused += [f"{path}.{key}" for key in part if key not in SOURCE_KEYS and part[key]]
        elif part_type in ("reasoning", "thinking", "redacted_thinking"):  # it may be encrypted, and have no text
            part = {key: value for key, value in part.items() if value}
            reasoning = self._parse(ReasoningPart, part, path)
            if text := self.text_of(reasoning.text, f"{path}.{reasoning.key_of('text', part)}"):
                self.parts.append(Reasoning(text))
        elif part_type in ("tool_use", "function_call"):
            self._add_call(part, path)
        elif part_type in ("tool_result", "function_call_output"):
            result, inner = self._parse(Result, part, path), TurnBuilder(path)
            content_path = f"{path}.{result.key_of('content', part)}"
            if result.content and isinstance(result.content, list):  # in these formats, a list always holds parts
                inner.add(result.content, content_path)
            else:
                inner.add_result(result.content, content_path)
            self.results += inner.turns("tool", call_id=result.call_id)
        else:
            raise _unknown_type(part_type, path, "text, an image, reasoning, tool_use or tool_result")

    def add_result(self, content: Any, path: str) -> None:
        """Text, parts, or the JSON value that a tool has returned."""
        items = content if isinstance(content, list) else []
        has_parts = any(is_image_part(item) or (isinstance(item, dict) and _is_text(item)) for item in items)
        if has_parts or isinstance(content, str | None):
            self.add(content, path)
        else:
            self._add_text(json.dumps(content, ensure_ascii=False, default=str))

    def add_calls(self, calls: Any, path: str) -> None:
        """One or a list, as values or as JSON."""
        calls = json_value(calls or [], path)
        if not isinstance(calls, list):
            self._add_call(as_object(calls, path), path)
            return
        for index, call in enumerate(calls):
            self._add_call(as_object(json_value(call, path), f"{path}[{index}]"), f"{path}[{index}]")

    def add_calls_behind_reasoning(self, content: Any, path: str) -> None:
        if isinstance(content, str):
            turn = make_turn("assistant", content)
            if turn.reasoning:
                self.parts.append(turn.reasoning)
            content = turn.text.strip()
            if content.startswith("<tool_call>"):
                content = [piece for piece in re.split("</?tool_call>", content) if piece.strip()]
        self.add_calls(content, path)

    def text_of(self, content: Any, path: str) -> str:
        """Of reasoning, whose parts are paragraphs."""
        inner = TurnBuilder(path, unused=self.unused)
        inner.add(content, path)
        texts = [part.text for part in inner.parts if not isinstance(part, Image)]
        if len(texts) < len(inner.parts) or inner.calls or inner.results:
            raise BadRow(f"{path} is reasoning, and holds more than text. Move the rest out of it.")
        return "\n\n".join(texts)

    def _put_texts_on_lines(self) -> None:
        for index, (first, second) in enumerate(pairwise(self.parts)):
            if isinstance(first, Text) and isinstance(second, Text) and not first.text.endswith("\n"):
                self.parts[index] = Text(first.text + "\n")

    def _add_text(self, text: str, train: bool = True) -> None:
        self.parts.append(Text(text))
        if train:
            self.scored_spans.append((self.length, self.length + len(text)))
        else:
            self.has_unscored_text = True
        self.length += len(text)

    def _add_call(self, item: dict[str, Any], path: str) -> None:
        call_id, already_unused = None, len(self.unused)
        if "function" in item:
            wrapper = self._parse(ToolCall, item, path)
            call_id, path = wrapper.id, f"{path}.function"
            item = as_object(wrapper.function, path)
        function = self._parse(CallItem, item, path)
        if not function.arguments:
            _refuse_misplaced_arguments(function, self.unused[already_unused:])
        path = f"{path}.{function.key_of('arguments', item)}"
        arguments = json_value(function.arguments or {}, path)
        if not isinstance(arguments, dict):
            raise BadRow(f"{path} is {kind(arguments)}. Write them as a JSON object.")
        self.calls.append(Call(function.name, arguments, call_id or function.id))

    def _parse(self, model: type[T], item: dict[str, Any], path: str) -> T:
        parsed = parse(model, item, path)
        self.unused += [f"{path}.{key}" for key, value in (parsed.model_extra or {}).items() if value not in ("", [])]
        return parsed


def _refuse_misplaced_arguments(call: CallItem, unused_paths: list[str]) -> None:
    """For a call without any, since one of its unused keys may hold them."""
    for path in unused_paths:
        if call.arguments is None or path.rpartition(".")[2] in _ARGUMENTS:
            raise BadRow(f"{path} is not known there, and the call has no arguments. Give those beside its name.")


def _is_text(part: dict[str, Any]) -> bool:
    types = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
    return part.get("type") in types or part.keys() == {"text"}


def _unknown_type(name: Any, path: str, known: str) -> BadRow:
    return BadRow(f"{path}.type is {name!r:.60}, which cannot be trained on. Use {known}.")
