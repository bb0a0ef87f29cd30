"""Renders a conversation with a chat template, and finds what the assistant says in it."""

import os
from typing import Any

import jinja2

from trainloop.data.example import Tokens
from trainloop.data.spans import Span, tokenize_spans
from trainloop.errors import BadRow, UsageError

Message = dict[str, Any]
_PROBE = "trainloop-probe"


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UsageError("The rows are chats, but this model has no chat template. Use an instruction-tuned model.")
        self.tokenizer = tokenizer
        self._closing = self._find_closing_token()
        self.end_of_turn = self._closing or tokenizer.eos_token

    def render(self, messages: list[Message], *, prompt: bool = False, tools: list[Any] | None = None) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses this conversation: {error}") from None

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
        if self._closing is None:
            return text.rstrip() + self.end_of_turn, start
        end = text.rfind(self._closing, start)
        # A tool call may end in a token of its own.
        return (text[: end + len(self._closing)] if end >= 0 else text.rstrip()), start

    def _locate_answer(self, messages: list[Message], turn: int, tools: list[Any] | None, text: str) -> int:
        """For a template whose generation prompt is not how it writes the finished turn."""
        probed = self.render([*messages[:turn], {"role": "assistant", "content": _PROBE}], tools=tools)
        return len(os.path.commonprefix([probed[: probed.rindex(_PROBE)], text]))  # noqa: RUF071

    def _find_closing_token(self) -> str | None:
        """The special token that the template puts after an answer."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        try:
            _, found, tail = self.render(exchange).rpartition(_PROBE)
        except BadRow as error:
            raise UsageError(f"The chat template cannot render a simple exchange: {error}") from None
        if not found:
            raise UsageError("The chat template leaves out the assistant's text, so there is nothing to train on.")
        special = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(tail, add_special_tokens=False)
        return next((special[i].content for i in ids if i in special and special[i].content.strip()), None)
