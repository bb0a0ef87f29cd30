"""Renders a conversation with a chat template, and finds what the assistant says in it."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from trainloop.data.example import Tokens
from trainloop.data.io.files import read_lines
from trainloop.data.text.messages import Message
from trainloop.data.text.spans import PlainText, Span, tokenize_spans
from trainloop.errors import BadRow, UsageError

_PROBE = "trainloop_probe"
_HELLO = {"role": "user", "content": "Hello"}


def read_template(name: str) -> str:
    try:
        return "".join(read_lines(Path(name).expanduser()))
    except OSError as error:
        raise UsageError(
            f"Cannot read --chat-template {name}: {error.strerror}. Give the path of a Jinja file."
        ) from None


class Chat:
    """Uses the tokenizer's template or, if it has none, a plain one."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.default_template = None
        if not tokenizer.chat_template:
            opening = "{{- bos_token -}}" if PlainText(tokenizer).opening_ids else ""
            self.default_template = opening + Path(__file__).with_name("default_chat.jinja").read_text(encoding="utf-8")
        self._closing = self._find_closing_token()
        self.end_of_turn = self._closing or tokenizer.eos_token
        self.end_of_turn_id = tokenizer.convert_tokens_to_ids(self.end_of_turn)

    def render(self, messages: list[Message], *, prompt: bool = False, tools: list[Any] | None = None) -> str:
        if any("tool_calls" in message for message in messages) and self._wants_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        return self._render(messages, prompt, tools)

    def encode_prompt(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        return tokenize_spans(self.tokenizer, self.render(messages, prompt=True, tools=tools), []).ids

    def loses_reasoning(self, messages: list[Message], turn: int, tools: list[Any] | None = None) -> bool:
        inline = re.search(r"<think>(.*?)</think>", messages[turn]["content"], re.DOTALL)
        reasoning = (messages[turn].get("reasoning_content") or (inline[1] if inline else "")).strip()
        return bool(reasoning) and reasoning not in self.render(messages[: turn + 1], tools=tools)

    def encode(self, messages: list[Message], turns: list[int], tools: list[Any] | None = None) -> list[Tokens]:
        """Score the messages at the indices `turns`: each from the end of its generation prompt through its end token.

        This is one sequence, unless the template rewrites earlier turns (to drop old reasoning, say). Such a turn
        gets a sequence of its own, so that it is learned in the context that it has at inference.
        """
        texts: dict[str, list[Span]] = {}
        for turn in sorted(turns, reverse=True):
            text, start = self._through_turn(messages, turn, tools)
            home = next((longer for longer in texts if longer.startswith(text)), text)
            texts.setdefault(home, []).append((start, len(text)))
        return [tokenize_spans(self.tokenizer, text, spans) for text, spans in reversed(texts.items())]

    def _through_turn(self, messages: list[Message], turn: int, tools: list[Any] | None) -> tuple[str, int]:
        """The conversation up to the end token of `turn`, and where that turn's own text starts."""
        prompt = self.render(messages[:turn], prompt=True, tools=tools)
        text = self.render(messages[: turn + 1], tools=tools)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (characters, not paths)
        if start < len(prompt):
            start = self._locate_answer(messages, turn, tools, text)
            if (
                prompt.startswith(text[:start])
                and prompt.rstrip().endswith("</think>")
                and "</think>" not in text[start:]
            ):
                text, start = prompt + text[start:], len(prompt)  # at inference the answer follows an empty block
        for call in messages[turn].get("tool_calls", []):
            if call["function"]["name"] not in text[start:]:
                raise BadRow("the chat template leaves out tool calls. Give one that shows them with --chat-template.")
        if self._closing is None:
            return text.rstrip() + self.end_of_turn, start
        end = text.rfind(self._closing, start)
        # A tool call may end in a token of its own.
        return (text[: end + len(self._closing)] if end >= 0 else text.rstrip()), start

    def _locate_answer(self, messages: list[Message], turn: int, tools: list[Any] | None, text: str) -> int:
        """For a template whose generation prompt is not how it writes the finished turn."""
        probed = self.render([*messages[:turn], {"role": "assistant", "content": _PROBE}], tools=tools)
        return len(os.path.commonprefix([probed[: probed.rindex(_PROBE)], text]))  # noqa: RUF071

    def _render(self, messages: list[Message], prompt: bool, tools: list[Any] | None) -> str:
        options = {"tools": tools, "add_generation_prompt": prompt, "chat_template": self.default_template}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses this conversation: {error}") from None

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Most templates serialise a call's arguments themselves. Others fail on an object, or print its repr."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {_PROBE: 1}}}
        try:
            return f"'{_PROBE}'" in self._render(
                [_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}], False, None
            )
        except BadRow:
            return True

    def _find_closing_token(self) -> str | None:
        """The special token that the template puts after an answer."""
        exchange = [_HELLO, {"role": "assistant", "content": _PROBE}]
        try:
            _, found, tail = self.render(exchange).rpartition(_PROBE)
        except BadRow as error:
            raise UsageError(f"The chat template cannot render a simple exchange: {error}") from None
        if not found:
            raise UsageError("The chat template leaves out the assistant's text, so there is nothing to train on.")
        special = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(tail, add_special_tokens=False)
        return next((special[i].content for i in ids if i in special and special[i].content.strip()), None)


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message
