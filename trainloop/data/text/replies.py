"""Turns generated tokens into a turn with reasoning, content and tool calls, and tools' results into tokens."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import CALL_ID, Call, Conversation, Reasoning, Turn, make_turn, parameters_of
from trainloop.data.text.messages import read_item
from trainloop.data.text.template import RenderedTurn, between
from trainloop.data.text.tokens import ControlTokens
from trainloop.data.text.tools import read_literal
from trainloop.errors import BadRow, UsageError

TOKENS_OF_A_TAG = 16
_TAG = re.compile(r"<[^<>]+>|\[/?\w+\]")
# Words for probes, which no template holds itself.
NAME, OTHER_NAME, KEY, OTHER_KEY, TEXT, NUMBER = "zqname", "zqother", "zqkey", "zqsecond", "zqtext", 70707
_REASONING, _CONTENT = "zqreasoning", "zqcontent"
_QUESTION = make_turn("user", "zqquestion")
_CALL = Call(NAME, {KEY: TEXT})
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "a"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": NAME, "description": "a", "parameters": _PARAMETERS}}]

# What a template writes for an answer that has these calls, less any reasoning and the end token. Empty if it refuses.
Render = Callable[[list[Call]], str]

_ANY_NAME = r"[^\s<>\"'(){}\[\]]+"
_ANY_KEY = r"\s*(?P<key>[^\n<>\"'=:,(){}]+?)\s*"


class Replies:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.tokenizer = chat, chat.tokenizer

    def parse(self, prompt: list[int], answer: list[int], tools: list[Any] | None) -> Turn:
        """`answer` is without its stop token. A malformed call stays in the content."""
        if self._has_response_template and (turn := self._parse_by_tokenizer(prompt, answer, tools)):
            return turn
        reasoning, text = self._split_reasoning(self._decode(prompt[-TOKENS_OF_A_TAG:]), self._decode(answer))
        calls, content = self._split_calls(text, tools or [])
        leads, tails = self._framing
        content = content.removeprefix(next((lead for lead in leads if content.startswith(lead)), ""))
        content = content.removesuffix(next((tail for tail in tails if content.endswith(tail)), ""))
        return _answer(reasoning, content, calls)

    def require_calls(self, needed_by: str) -> None:
        if self.form is None:
            raise UsageError(
                f"{needed_by} needs a chat template that shows tools and their calls, and this model's does not. "
                "Train it with --chat-template default, first on some chats with calls."
            )

    @cached_property
    def form(self) -> "JsonForm | DelimitedForm | None":
        """How the template writes a call, if it does."""
        return JsonForm.learn(self._after_reasoning) or DelimitedForm.learn(self._after_reasoning)

    @cached_property
    def end_of_call(self) -> int:
        """The token at which the model hands over to its tools. Often it is the one that ends any turn."""
        turn = self._render(_answer("", "", [_CALL]))
        ids = self.tokenizer.encode(turn.answer, add_special_tokens=False)
        return ids[-1] if ids and ids[-1] in self.tokenizer.added_tokens_decoder else self.chat.end_of_turn_id

    def encode_results(self, results: list[Turn], tools: list[Any], variables: dict[str, Any]) -> list[int]:
        """What comes between the end token of the calls and the next answer. Raises BadRow."""
        *others, last = (str(result.tool_name) for result in results)
        calls = [Call(name, {KEY: TEXT}) for name in others] + [Call(last, {KEY: _CONTENT})]
        calling = make_turn("assistant", calls=self._markup.escape(tuple(calls)))
        turns = [_QUESTION, calling, *map(self._markup.escape_turn, results)]
        template = self.chat.template_with(variables)
        after_calls = template.render(turns, prompt=True, tools=tools).partition(_CONTENT)[2]
        end = self._decode([self.end_of_call])
        if end not in after_calls:  # it is not written where the chat goes on
            end = next(iter(_TAG.findall(after_calls.removeprefix(self._closing_text(after_calls)))), "")
        # With that token before it, or some tokenizers would add the start of a word.
        return self._markup.tokenize(after_calls[after_calls.index(end) :], []).ids[1:]

    def _closing_text(self, after_calls: str) -> str:
        closing = self._probe(calls=[_CALL]).answer.partition(TEXT)[2]
        return closing if after_calls.startswith(closing) else ""

    @cached_property
    def _markup(self) -> ControlTokens:
        """A result may not spell even those tokens that a person's message may, such as </tool_response>."""
        return ControlTokens(self.tokenizer, self.chat.template.scaffolding(), with_markup=True)

    # By the model's own response template

    @cached_property
    def _has_response_template(self) -> bool:
        """One that fits the chat template, which --chat-template may have replaced."""
        if getattr(self.tokenizer, "response_template", None) is None:
            return False
        turn = self._probe(calls=[_CALL])
        prompt, answer = (self.tokenizer.encode(text, add_special_tokens=False) for text in (turn.prompt, turn.answer))
        found = self._parse_by_tokenizer(prompt, answer, _TOOLS)
        return found is not None and found.calls == (_CALL,)

    def _parse_by_tokenizer(self, prompt: list[int], answer: list[int], tools: list[Any] | None) -> Turn | None:
        try:
            found = self.tokenizer.parse_response(answer, prefix=prompt, tools=tools)
            (turn,) = read_item(found | {"role": "assistant", "content": found.get("content") or ""}, "the answer")
        except (ValueError, TypeError, KeyError):  # a malformed call
            return None
        return _answer(turn.reasoning.text if turn.reasoning else "", turn.text, turn.calls)

    # By what probes show of the chat template

    def _split_reasoning(self, end_of_prompt: str, text: str) -> tuple[str, str]:
        for opening, closing in self._reasoning_tags:
            if end_of_prompt.rstrip().endswith(opening) or text.lstrip().startswith(opening):
                reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning, rest
        return "", text

    def _split_calls(self, text: str, tools: list[Any]) -> tuple[list[Call], str]:
        """The calls in an answer, and the rest of its text. A malformed call stays text."""
        if self.form is None:
            return [], text.strip()
        calls, rest, position = [], "", 0
        for opening in self.form.starts().finditer(text):
            if opening.start() >= position and (found := self.form.read(text, opening.end(), tools)):
                calls += found[0]
                rest += text[position : opening.start()]
                position = found[1]
        return calls, (rest + text[position:]).strip()

    def _after_reasoning(self, calls: list[Call], reasoning: str = "", content: str = "") -> str:
        turn = self._probe(reasoning, content, calls)
        return self._split_reasoning(turn.prompt, turn.answer)[1]

    @cached_property
    def _reasoning_tags(self) -> list[tuple[str, str]]:
        """The template's own, and those that a model may write whatever its template."""
        usual = [("<think>", "</think>")]
        for turn in self._probe(_REASONING, calls=[_CALL]), self._probe(_REASONING, _CONTENT):
            before, found, after = turn.answer.partition(_REASONING)
            opening = before.strip() or "".join(_TAG.findall(turn.prompt)[-1:])
            if found and opening and (closing := _TAG.search(after)):
                return [(opening, closing[0]), *usual]
        return usual

    @cached_property
    def _framing(self) -> tuple[list[str], list[str]]:
        """What the template writes before and after the content, such as a channel's name. The longest come first."""
        leads, tails = set(), set()
        for reasoning, content, calls in product(["", _REASONING], ["", _CONTENT], [[], [_CALL]]):
            _, rest = self._split_calls(self._after_reasoning(calls, reasoning, content), _TOOLS)
            lead, _, tail = rest.partition(_CONTENT)
            leads.add(lead)
            tails.add(tail)
        return sorted(leads, key=len, reverse=True), sorted(tails, key=len, reverse=True)

    def _probe(self, reasoning: str = "", content: str = "", calls: list[Call] | None = None) -> RenderedTurn:
        """Without the end token."""
        turn = self._render(_answer(reasoning, content, calls or []))
        end = self._decode([self.end_of_call if calls else self.chat.end_of_turn_id])
        return RenderedTurn(turn.prompt, turn.answer.removesuffix(end))

    def _render(self, answer: Turn) -> RenderedTurn:
        try:
            return self.chat.render_answer(Conversation([_QUESTION, answer], [1], _TOOLS))
        except BadRow:
            return RenderedTurn("", "")

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _answer(reasoning: str, content: str, calls: Iterable[Call]) -> Turn:
    # A \u escape may give half of a character, which nothing could print or tokenise.
    functions = json.dumps([call.as_function() for call in calls], ensure_ascii=False).encode(errors="replace")
    parts = [Reasoning(reasoning.strip())] if reasoning.strip() else []
    return make_turn("assistant", *parts, content.strip(), calls=tuple(Call(**each) for each in json.loads(functions)))


# The two forms in which templates write a call, each learned from how a template renders some probes


def _pattern(literal: str) -> str:
    """It allows any spaces inside. At its edges it takes only its own, since further ones belong to a value."""
    words = re.findall(r"\w+|\S", literal)
    parts = [_ANY_NAME if word.startswith((NAME, OTHER_NAME, CALL_ID)) else re.escape(word) for word in words]
    before, after = literal[: len(literal) - len(literal.lstrip())], literal[len(literal.rstrip()) :]
    return f"(?:{re.escape(before)})?" + r"\s*".join(parts) + f"(?:{re.escape(after)})?"


@dataclass
class JsonForm:
    """Each call is one JSON object, as in `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`."""

    opening: str
    name_key: str
    arguments_key: str
    separator: str | None  # None if the template takes only one call
    closing: str

    @classmethod
    def learn(cls, render: Render) -> "JsonForm | None":
        call = Call(NAME, {KEY: NUMBER})
        one, two = render([call]), render([call, call])
        found, in_two = _objects_with_a_call(one), _objects_with_a_call(two)
        if not found:
            return None
        members, start, end = found[0]
        keys = [next(key for key in members if members[key] == value) for value in (call.name, call.arguments)]
        separator = two[in_two[0][2] : in_two[1][1]] if len(in_two) == 2 else None
        opening = one[max(one.find(NAME, 0, start), 0) : start]  # one that repeats the name is known by that
        return cls(opening, keys[0], keys[1], separator, one[end:])

    def starts(self) -> re.Pattern[str]:
        """Without an opening, only a whole answer is a call. Llama may put a token of its own before it."""
        return re.compile(_pattern(self.opening.strip()) if self.opening.strip() else r"\A\s*(?:<\|\w+\|>)?")

    def read(self, text: str, position: int, tools: list[Any]) -> tuple[list[Call], int] | None:
        """The calls that follow an opening, and where they end. None if they are malformed."""
        calls = []
        while True:
            members, position = json_at(text, position)
            if not isinstance(members, dict):
                return None
            name, arguments = members.get(self.name_key), members.get(self.arguments_key)
            if not isinstance(name, str) or not isinstance(arguments, dict):
                return None
            calls.append(Call(name, arguments))
            more = self.separator is not None and _match(rf"\s*{_pattern(self.separator)}(?=\s*\{{)", text, position)
            if not more:
                end = _match(rf"\s*{_pattern(self.closing)}", text, position)
                return (calls, end.end()) if end else None
            position = more.end()


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(pattern).match(text, position)


def json_at(text: str, position: int) -> tuple[Any, int]:
    """The value that starts there, or None, and where it ends."""
    position = len(text) - len(text[position:].lstrip())
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, position)
    return None, position


def _objects_with_a_call(text: str) -> list[tuple[dict[str, Any], int, int]]:
    found = []
    for brace in re.finditer(r"\{", text):
        members, end = json_at(text, brace.start())
        if isinstance(members, dict) and NAME in members.values() and {KEY: NUMBER} in members.values():
            found.append((members, brace.start(), end))
    return found


@dataclass
class DelimitedForm:
    """Fixed texts stand between name, keys and values, as in `f(a=1)` or `<function=f><parameter=a>1</parameter>`."""

    opening: str
    # What may follow a name, and a value: a "key", or "more" calls, or else the end.
    after_name: re.Pattern[str]
    after_value: re.Pattern[str]
    quote: str  # around a string; without one, only the tool's schema tells 7 from "7"
    escapes: bool  # whether a string has backslash escapes
    marks_strings: bool  # whether it says so beside a key, as in string="true"

    @classmethod
    def learn(cls, render: Render) -> "DelimitedForm | None":
        bare, with_number = Call(NAME, {}), Call(NAME, {KEY: NUMBER})
        text = render([Call(NAME, {KEY: NUMBER, OTHER_KEY: NUMBER})])
        with_string = render([Call(NAME, {KEY: TEXT + "\n"})])
        if not (NAME in text and KEY in text and TEXT in with_string):
            return None
        assign, assign_string = between(text, KEY, str(NUMBER)), between(with_string, KEY, TEXT)
        marks_strings = not assign_string.startswith(assign)
        assigns = _pattern(assign) + (f"|(?P<string>{_pattern(assign_string)})" if marks_strings else "")

        def what_follows(call: Call, mark: str, before_key: str) -> re.Pattern[str]:
            options = [f"{_pattern(before_key)}{_ANY_KEY}(?:{assigns})"]
            if OTHER_NAME in (two := render([call, Call(OTHER_NAME, {})])):
                options.append(rf"(?P<more>{_pattern(between(two, mark, OTHER_NAME))})(?=\s*{_ANY_NAME})")
            return re.compile("|".join([*options, _pattern(render([call]).partition(mark)[2])]))

        return cls(
            opening=text.partition(NAME)[0],
            after_name=what_follows(bare, NAME, between(text, NAME, KEY)),
            after_value=what_follows(with_number, str(NUMBER), between(text, str(NUMBER), OTHER_KEY)),
            quote="" if marks_strings else assign_string.removeprefix(assign),
            escapes=TEXT + "\\n" in with_string,
            marks_strings=marks_strings,
        )

    def starts(self) -> re.Pattern[str]:
        return re.compile(_pattern(self.opening.strip()) if self.opening.strip() else r"\A")

    def read(self, text: str, position: int, tools: list[Any]) -> tuple[list[Call], int] | None:
        """The calls that follow an opening, and where they end. None if they are malformed."""
        calls: list[Call] = []
        while name := _match(rf"\s*({_ANY_NAME})\s*", text, position):
            calls.append(Call(name[1], {}))
            delimiter = self.after_name.match(text, name.end())
            while delimiter and (key := delimiter["key"]):
                is_string = bool(delimiter["string"]) if self.marks_strings else _takes_a_string(tools, name[1], key)
                calls[-1].arguments[key], delimiter = self._value(text, delimiter.end(), is_string)
            if delimiter is None:
                return None
            if delimiter.groupdict().get("more") is None:
                return calls, delimiter.end()
            position = delimiter.end()
        return None

    def _value(self, text: str, start: int, is_string: bool) -> tuple[Any, re.Match[str] | None]:
        """With the delimiter after it: the first one before which the value is whole."""
        for delimiter in self.after_value.finditer(text, start):
            with suppress(ValueError):
                return self._decode(text[start : delimiter.start()], is_string), delimiter
        return None, None

    def _decode(self, written: str, is_string: bool) -> Any:
        if not self.quote:
            with suppress(ValueError):
                return written if is_string else read_literal(written)
            return written
        written = written.strip()
        if self.escapes or not written.startswith(self.quote):
            return read_literal(written, self.quote)
        if not written.removeprefix(self.quote).endswith(self.quote):
            raise ValueError("the string is not closed")
        return written.removeprefix(self.quote).removesuffix(self.quote)


def _takes_a_string(tools: list[Any], name: str, key: str) -> bool:
    kind = str(parameters_of(name, tools).get(key, {}).get("type"))
    return "string" in kind or kind == "str"
