"""Turns generated tokens into a message with reasoning, content and tool calls, and tools' results into tokens."""

import json
import re
from functools import cached_property
from itertools import count, product
from typing import Any

from trainloop.data.text import calls as forms
from trainloop.data.text.answers import RenderedTurn
from trainloop.data.text.calls import Call, CallForm
from trainloop.data.text.chat import Chat
from trainloop.data.text.control import ControlTokens
from trainloop.data.text.messages import REASONING_KEYS, Conversation, Message
from trainloop.errors import BadRow, UsageError

TOKENS_OF_A_TAG = 16
_TAG = re.compile(r"<[^<>]+>|\[/?\w+\]")
_REASONING, _CONTENT = "zqreasoning", "zqcontent"
_QUESTION = {"role": "user", "content": "zqquestion"}
_CALL = {"name": forms.NAME, "arguments": {forms.KEY: forms.TEXT}}
_PARAMETERS = {"type": "object", "properties": {forms.KEY: {"type": "string", "description": "a"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": forms.NAME, "description": "a", "parameters": _PARAMETERS}}]


def with_calls(message: Message, calls: list[Call]) -> Message:
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]} if calls else message


def calls_of(message: Message) -> list[Call]:
    return [call["function"] for call in message.get("tool_calls", [])]


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on them. Results answer the calls before them in order."""
    numbered, waiting, numbers = [], [], count()
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": _call_id(next(numbers))} | call for call in message["tool_calls"]]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0)} | message
        numbered.append(message)
    return numbered


def describe_message(message: Message) -> str:
    """For people to read, with a call as `→ weather(city="Oslo")` and its result as `← 9 degrees`."""
    if message["role"] == "tool":
        return f"← {message['content']}"
    lines = [message["content"]] if message["content"] else []
    for call in calls_of(message):
        arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
        lines.append(f"→ {call['name']}({', '.join(arguments)})")
    return "\n".join(lines)


class Replies:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.tokenizer = chat, chat.tokenizer

    def parse(self, prompt: list[int], answer: list[int], tools: list[Any] | None) -> Message:
        """`answer` is without its stop token. A malformed call stays in the content."""
        if self._has_response_template and (message := self._parse_by_tokenizer(prompt, answer, tools)):
            return message
        reasoning, text = self._split_reasoning(self._decode(prompt[-TOKENS_OF_A_TAG:]), self._decode(answer))
        calls, content = self._split_calls(text, tools or [])
        leads, tails = self._framing
        content = content.removeprefix(next((lead for lead in leads if content.startswith(lead)), ""))
        content = content.removesuffix(next((tail for tail in tails if content.endswith(tail)), ""))
        return _message(reasoning, content, calls)

    def require_calls(self, needed_by: str) -> None:
        if self.form is None:
            raise UsageError(
                f"{needed_by} needs a chat template that shows tools and their calls, and this model's does not. "
                "Train it with --chat-template default, first on some chats with calls."
            )

    @cached_property
    def form(self) -> CallForm | None:
        """How the template writes a call, if it does."""
        return forms.learn_form(lambda calls: self._after_reasoning(self._probe(calls=calls)))

    @cached_property
    def end_of_call(self) -> int:
        """The token at which the model hands over to its tools. Often it is the one that ends any turn."""
        turn = self._render(_probe_message("", "", [_CALL]))
        ids = self.tokenizer.encode(turn.answer, add_special_tokens=False)
        return ids[-1] if ids and ids[-1] in self.tokenizer.added_tokens_decoder else self.chat.end_of_turn_id

    def encode_results(self, results: list[Message], tools: list[Any], variables: dict[str, Any]) -> list[int]:
        """What comes between the end token of the calls and the next answer. Raises BadRow."""
        calls = [{"name": result["name"], "arguments": {forms.KEY: forms.TEXT}} for result in results]
        calls[-1] = calls[-1] | {"arguments": {forms.KEY: _CONTENT}}
        messages = with_call_ids([_QUESTION, *self._markup.escape([_probe_message("", "", calls), *results])])
        template = self.chat.template_with(variables)
        after_calls = template.render(messages, prompt=True, tools=tools).partition(_CONTENT)[2]
        end = self._decode([self.end_of_call])
        if end not in after_calls:  # it is not written where the chat goes on
            end = next(iter(_TAG.findall(after_calls.removeprefix(self._closing_text(after_calls)))), "")
        # With that token before it, or some tokenizers would add the start of a word.
        return self._markup.tokenize(after_calls[after_calls.index(end) :], []).ids[1:]

    def _closing_text(self, after_calls: str) -> str:
        closing = self._probe(calls=[_CALL]).answer.partition(forms.TEXT)[2]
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
        return calls_of(self._parse_by_tokenizer(prompt, answer, _TOOLS) or {}) == [_CALL]

    def _parse_by_tokenizer(self, prompt: list[int], answer: list[int], tools: list[Any] | None) -> Message | None:
        try:
            found = self.tokenizer.parse_response(answer, prefix=prompt, tools=tools)
            calls = [{"name": call["name"], "arguments": call["arguments"]} for call in calls_of(found)]
        except (ValueError, TypeError, KeyError):  # a malformed call
            return None
        if not all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
            return None
        return _message(next(filter(None, map(found.get, REASONING_KEYS)), ""), found.get("content") or "", calls)

    # By what probes show of the chat template

    def _split_reasoning(self, end_of_prompt: str, text: str) -> tuple[str, str]:
        for opening, closing in self._reasoning_tags:
            if end_of_prompt.rstrip().endswith(opening) or text.lstrip().startswith(opening):
                reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning, rest
        return "", text

    def _split_calls(self, text: str, tools: list[Any]) -> tuple[list[Call], str]:
        calls, rest = forms.take_calls(self.form, text, tools) if self.form else ([], text)
        return calls, rest.strip()

    def _after_reasoning(self, turn: RenderedTurn) -> str:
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
            _, rest = self._split_calls(self._after_reasoning(self._probe(reasoning, content, calls)), _TOOLS)
            lead, _, tail = rest.partition(_CONTENT)
            leads.add(lead)
            tails.add(tail)
        return sorted(leads, key=len, reverse=True), sorted(tails, key=len, reverse=True)

    def _probe(self, reasoning: str = "", content: str = "", calls: list[Call] | None = None) -> RenderedTurn:
        """Without the end token."""
        turn = self._render(_probe_message(reasoning, content, calls or []))
        end = self._decode([self.end_of_call if calls else self.chat.end_of_turn_id])
        return RenderedTurn(turn.prompt, turn.answer.removesuffix(end))

    def _render(self, message: Message) -> RenderedTurn:
        try:
            return self.chat.render_answer(Conversation([_QUESTION, message], [1], _TOOLS))
        except BadRow:
            return RenderedTurn("", "")

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _message(reasoning: str, content: str, calls: list[Call]) -> Message:
    message = {"role": "assistant", "content": content.strip()}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    # A \u escape may give half of a character, which nothing could print or tokenise.
    return with_calls(message, json.loads(json.dumps(calls, ensure_ascii=False).encode(errors="replace")))


def _call_id(index: int) -> str:
    return f"{forms.CALL_ID}{index}" if index < 10 else f"zq{index:07d}"


def _probe_message(reasoning: str, content: str, calls: list[Call]) -> Message:
    (message,) = with_call_ids([with_calls({"role": "assistant", "content": content}, calls)])
    return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message
