"""A chat template, and what it does with each kind of message. Its habits are found by rendering small probes."""

import datetime
import inspect
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from trainloop.data.images.in_chats import Processor, images_in, spell_out
from trainloop.data.io.files import read_lines
from trainloop.data.text.conversation import (
    REASONING_KEYS,
    Call,
    Conversation,
    Image,
    Message,
    Reasoning,
    Text,
    Tool,
    Turn,
    make_turn,
    with_call_ids,
)
from trainloop.data.text.tokens import PlainText
from trainloop.errors import BadRow, UsageError

PROBE = "trainloop_probe"
_QUESTION = make_turn("user", "trainloop_question")
_ANSWER = make_turn("assistant", PROBE)
_FOLLOW_UP = make_turn("user", "trainloop_follow_up")
_CALL = make_turn("assistant", calls=(Call("f", {"a": PROBE}, "a" * 9),))
_RESULT = make_turn("tool", "trainloop_result", tool_name="f")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "trainloop_tool", "description": "a", "parameters": _PARAMETERS}}
# What llama.cpp hands every template unasked.
_SET_BY_SERVERS = {"date_string": PROBE, "datetime": PROBE, "enable_thinking": True}

_OPEN_BLOCK = re.compile(r"([<\[])([\w:]*think\w*[>\]])(\s*)\Z", re.IGNORECASE)
_CLOSED_BLOCK = re.compile(r"</think>\s*\Z")


def _plain_template(tokenizer: Any) -> str:
    opening = "{{- bos_token -}}" if PlainText(tokenizer).opening_ids else ""
    return opening + Path(__file__).with_name("default_chat.jinja").read_text(encoding="utf-8")


def read_template(name: str, tokenizer: Any) -> str:
    if name == "default":
        return _plain_template(tokenizer)
    try:
        return "".join(read_lines(Path(name).expanduser()))
    except OSError as error:
        raise UsageError(
            f"Cannot read --chat-template {name}: {error.strerror}. Give default, or the path of a Jinja file."
        ) from None


def prints_the_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (characters, not paths)


class Template:
    """The tokenizer's or, if it has none, a plain one."""

    def __init__(
        self, tokenizer: Any, variables: dict[str, Any], date: str | None, processor: Processor | None = None
    ) -> None:
        """`variables` are the template's own, such as enable_thinking. `date` is the day that it takes for today."""
        self.tokenizer = tokenizer
        self.variables = variables
        self.date = date
        self.processor = processor
        self.default = None if tokenizer.chat_template else _plain_template(tokenizer)
        self.source: str = self.default or str(tokenizer.chat_template)

        self._pinned_date = _date_macro(date) if date else ""

        own_arguments = inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters
        reserved = {*own_arguments, "messages", "conversations"} - {"documents"}
        if taken := sorted(reserved & variables.keys()):
            raise BadRow(f"chat_template_kwargs cannot set {taken[0]}, which is no variable of a template. Remove it.")

    def render(self, turns: list[Turn], *, prompt: bool = False, tools: list[Tool] | None = None) -> str:
        # A turn is left without parts where another has taken over all that it said.
        shown = [turn for turn in with_call_ids(turns) if turn.parts or turn.role == "assistant"]
        text = self._render(list(map(self._message, shown)), prompt, tools)
        images = images_in(turns)
        return spell_out(text, images, self.processor.placeholder) if images and self.processor else text

    def _message(self, turn: Turn) -> Message:
        """In the dialect that this template reads."""
        if turn.reasoning and turn.reasoning.block and self._reads_reasoning[bool(turn.calls)]:
            turn = turn.with_parts(Reasoning(turn.reasoning.text), turn.text)
        message = turn.as_message()
        if "reasoning_content" in message:
            message |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        if turn.role == "developer" and not self._shows_developer:  # OpenAI's API has two names for one role
            message["role"] = "system"
        if turn.calls and self._wants_arguments_as_text:
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if turn.images:
            parts = [part for part in turn.parts if part != Text("")]
            message["content"] = [{"type": "image"} if isinstance(part, Image) else _part(part.text) for part in parts]
        elif self._wants_parts:
            message["content"] = [_part(message["content"])]
        return message

    def standalone(self, system_prompt: str | None) -> str:
        """Jinja that renders alike for a server, which knows nothing of the run's variables, date or system prompt."""
        lines = [f"{{%- set {name} = {jinja_literal(value)} -%}}" for name, value in self.variables.items()]
        lines += [f"{{%- set {name} = trainloop_undefined -%}}" for name in self._changed_by_servers()]
        if system_prompt:
            opening = jinja_literal([{"role": "system", "content": system_prompt}])
            lines += [
                "{%- if messages[0]['role'] != 'system' -%}",
                f"{{%- set messages = {opening} + messages -%}}",
                "{%- endif -%}",
            ]
        return self._pinned_date + "\n".join([*lines, self.tokenizer.get_chat_template(self.default)])

    def _changed_by_servers(self) -> list[str]:
        """Variables that the run left undefined, and with which a server would get another prompt."""
        names = []
        for name, value in _SET_BY_SERVERS.items():
            as_served = Template(self.tokenizer, {name: value} | self.variables, self.date, self.processor)
            if as_served.scaffolding() != self.scaffolding():
                names.append(name)
        return names

    def _render(self, messages: list[Message], prompt: bool = False, tools: list[Any] | None = None) -> str:
        try:
            source = self.tokenizer.get_chat_template(self.default, tools)
            options = {"tools": tools, "add_generation_prompt": prompt, "chat_template": self._pinned_date + source}
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **self.variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRow(
                f"the chat template refuses this conversation: {str(error).rstrip('.')}. "
                "Change the row, or give another template with --chat-template."
            ) from None

    def probe(self, turns: list[Turn], prompt: bool = False, tools: list[Tool] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(turns, prompt=prompt, tools=tools)
        except BadRow:
            return ""

    def _shows(self, text: str, *messages: Message) -> bool:
        try:
            return text in self._render(list(messages), prompt=True)
        except BadRow:
            return False

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for images find no text in a content that is a plain string."""
        plain, in_parts = ({"role": "user", "content": content} for content in (PROBE, [_part(PROBE)]))
        return not self._shows(PROBE, plain) and self._shows(PROBE, in_parts)

    @cached_property
    def _shows_developer(self) -> bool:
        return self._shows(PROBE, {"role": "developer", "content": PROBE}, _QUESTION.as_message())

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Most templates serialise a call's arguments themselves. Others fail on an object, or print its repr."""
        try:
            return repr({"a": PROBE}) in self._render([_QUESTION.as_message(), _CALL.as_message()])
        except BadRow:
            return True

    @cached_property
    def _reads_reasoning(self) -> dict[bool, bool]:
        """From a message's field, by whether that has calls. Gemma 4's reads it only beside those."""
        answers = (
            make_turn("assistant", Reasoning("trainloop_reasoning"), "a", calls=calls) for calls in ((), _CALL.calls)
        )
        return {bool(answer.calls): "trainloop_reasoning" in self.probe([_QUESTION, answer]) for answer in answers}

    @cached_property
    def shows_tools(self) -> bool:
        """With their calls and results."""
        text = self.probe([_QUESTION, _CALL, _RESULT], prompt=True, tools=[_TOOL])
        return all(part in text for part in ("trainloop_tool", PROBE, _RESULT.text))

    def scaffolding(self) -> str:
        """What it writes around plain messages and tool results."""
        conversations = [
            [_QUESTION],
            [make_turn("system", PROBE), _QUESTION],
            [_QUESTION, _ANSWER, _FOLLOW_UP],
            [_QUESTION, _CALL, _RESULT],
        ]
        prompts = [self.probe(turns, prompt=True) for turns in conversations]
        return "".join([*prompts, self.probe([_QUESTION, _ANSWER])])


def jinja_literal(value: Any) -> str:
    """A JSON value in Jinja."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{jinja_literal(key)}: {jinja_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(jinja_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _date_macro(date: str) -> str:
    """Jinja that stands in for transformers' `strftime_now`. A template can only be passed data, not a function."""
    day = datetime.date.fromisoformat(date)
    codes = [f"%{padding}{letter}" for letter in "aAbBcCdDeFHIjmMpSTuwxXyY" for padding in ("", "-")]
    replacements = "".join(f".replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n"


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class TurnEnd:
    """The token at which a model must stop. Most templates close an answer with it, and GLM's opens the next role."""

    def __init__(self, template: Template) -> None:
        self._tokenizer: Any = template.tokenizer
        after_last = _after_last_answer(template)
        before_next = between(template.probe([_QUESTION, _ANSWER, _FOLLOW_UP], prompt=True), PROBE, _FOLLOW_UP.text)
        after_question = template.probe([_QUESTION], prompt=True).partition(_QUESTION.text)[2]
        self._closing = self._find_closing(after_last, before_next, after_question)

        # For a template without a closing token: what to put after an answer, and after a tool call.
        self._after_answer = self._through_first_token(before_next) or self._tokenizer.eos_token or ""
        self._after_call = self._through_first_token(_between_call_and_result(template)) or self._after_answer
        if self._closing:
            self.tokens = [self._closing]
        else:
            self.tokens = list(dict.fromkeys(self._tokens_in(self._after_answer + self._after_call)))
        if not self.tokens:
            raise UsageError("Neither the chat template nor the tokenizer has a token to end a turn. Set an EOS token.")

    def finish(self, answer: str, is_call: bool) -> str:
        """`answer` is all that the template wrote after the generation prompt."""
        if not self._closing:
            return answer.rstrip() + (self._after_call if is_call else self._after_answer)
        before, found, _ = answer.rpartition(self._closing)
        return before + found if found else answer.rstrip()  # a tool call may end in a token of its own

    def _find_closing(self, after_last: str, before_next: str, after_question: str) -> str | None:
        # Only what follows every answer can end a turn. Phi-3, for one, adds its EOS after the last.
        always = self._tokens_in(_common_prefix(after_last, before_next))
        if not always:
            return next(iter(self._tokens_in(after_last)), None)
        if self._tokenizer.eos_token in always:
            return self._tokenizer.eos_token
        # Cohere closes the response first, and then the turn. It may go on to open the next, as after a question.
        openers = self._tokens_in(after_question)[1:]
        return next((token for token in reversed(always) if token not in openers), always[0])

    def _through_first_token(self, text: str) -> str:
        tokens = self._tokens_in(text)
        return text[: text.index(tokens[0]) + len(tokens[0])] if tokens else ""

    def _tokens_in(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [added[i].content for i in ids if i in added and added[i].content.strip() and added[i].content in text]


def _after_last_answer(template: Template) -> str:
    try:
        _, found, tail = template.render([_QUESTION, _ANSWER]).rpartition(PROBE)
    except BadRow as error:
        raise UsageError(f"The chat template cannot render a simple exchange: {error}") from None
    if not found:
        raise UsageError(
            "The chat template leaves out the assistant's text, so there is nothing to train on. "
            "Give another with --chat-template."
        )
    return tail


def _between_call_and_result(template: Template) -> str:
    """From where a conversation that ends in the call would stop."""
    as_last = template.probe([_QUESTION, _CALL]).partition(PROBE)[2]
    with_result = template.probe([_QUESTION, _CALL, _RESULT], prompt=True).partition(PROBE)[2]
    before_result, found, _ = with_result.partition(_RESULT.text)
    return before_result.removeprefix(_common_prefix(as_last.rstrip(), before_result)) if found else ""


@dataclass
class RenderedTurn:
    prompt: str
    answer: str


def render_turn(template: Template, conversation: Conversation, index: int) -> RenderedTurn:
    """As the model meets it at inference: exactly the generation prompt, and then the answer."""
    context, turn, tools = conversation.turns[:index], conversation.turns[index], conversation.tools

    def finished(context: list[Turn], turn: Turn) -> str:
        return template.render([*context, turn], tools=tools)

    prompt = template.render(context, prompt=True, tools=tools)
    answer = _continuation(prompt, finished(context, turn))
    if answer is None:
        # Finishing the turn changes what comes before it, as when Mistral drops the system prompt.
        # A mark at the end of the context shows where the turn's own text begins.
        marked = [*context[:-1], context[-1].with_parts(*context[-1].parts, PROBE)]
        _, found, header = template.render(marked, prompt=True, tools=tools).partition(PROBE)
        if found:
            answer = _continuation(header, finished(marked, turn).partition(PROBE)[2])

    reasoning = turn.reasoning.text if turn.reasoning else ""
    opened = _OPEN_BLOCK.search(prompt[-100:])
    closing_tag = f"{opened[1]}/{opened[2]}" if opened else ""
    if turn.reasoning and _CLOSED_BLOCK.search(prompt[-100:]):
        answer = None  # the prompt has switched thinking off, and a second block must not follow
    if answer is not None and (not opened or (closing_tag in answer and reasoning.strip() in answer)):
        return RenderedTurn(prompt, answer)

    # The generation prompt is not how the template writes a finished turn. So take the answer alone.
    lead, found, _ = finished(context, make_turn("assistant", PROBE)).rpartition(PROBE)
    if not found:
        raise BadRow(f"the chat template leaves out {turn.path}. Give another template with --chat-template.")
    whole = finished(context, turn.with_parts(turn.text))
    answer = whole[len(_common_prefix(lead, whole)) :]
    if not opened:
        return RenderedTurn(prompt, answer)

    # The prompt has opened a reasoning block, so the answer must fill and close it.
    before_tag, after_tag = ("\n", "\n\n") if "\n" in opened[3] else ("", "")
    if lead.rstrip().endswith(closing_tag):
        after_tag = lead[len(lead.rstrip()) :]
    return RenderedTurn(prompt, reasoning.strip() + before_tag + closing_tag + after_tag + answer.lstrip("\n"))


def _continuation(start: str, whole: str) -> str | None:
    return whole[len(start) :] if whole.startswith(start) else None
