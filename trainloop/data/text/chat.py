"""Turns a conversation into tokens, with the assistant's answers scored."""

import json
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from trainloop.data.example import Tokens
from trainloop.data.images.in_chats import Eyes, SeenImage, images_in, with_images
from trainloop.data.images.in_rows import IMAGES, with_tagged_images
from trainloop.data.images.sources import ImageSource
from trainloop.data.text.answers import RenderedTurn, render_turn, with_reasoning_where_it_is_read
from trainloop.data.text.completeness import Completeness
from trainloop.data.text.control import ControlTokens
from trainloop.data.text.messages import SCORED_PARTS, Conversation, Message
from trainloop.data.text.spans import PlainText, Span
from trainloop.data.text.template import Template
from trainloop.data.text.turn_end import TurnEnd
from trainloop.errors import BadRow

FEW_TURNS = 16  # up to here, rendering the whole conversation again for each turn costs little


@dataclass
class _Sequence:
    """A text, and where the answers in it start and end."""

    text: str
    answers: dict[int, Span] = field(default_factory=dict)  # by turn


class Chat:
    def __init__(
        self, tokenizer: Any, variables: dict[str, Any] | None = None, date: str | None = None, eyes: Eyes | None = None
    ) -> None:
        """Without `eyes`, a chat that has an image is a bad row."""
        self.tokenizer = tokenizer
        self.eyes = eyes
        self.template = Template(tokenizer, variables or {}, date, eyes)
        self._opening_ids = PlainText(tokenizer).opening_ids
        self._turn_end = TurnEnd(self.template)
        self._control = ControlTokens(tokenizer, self.template.scaffolding())
        self._with_variables = lru_cache(maxsize=64)(self._build_with_variables)
        self.end_of_turn = self._turn_end.tokens[0]
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(self._turn_end.tokens)
        self.end_of_turn_id = self.stop_ids[0]

    def encode(self, messages: list[Message], turns: list[int], tools: list[Any] | None = None) -> list[Tokens]:
        """Score the messages at the indices `turns`: each from the end of its generation prompt through its end token.

        This is one sequence, unless the template rewrites earlier turns (to drop old reasoning, say). Such a turn
        gets a sequence of its own, so that it is learned in the context that it has at inference.
        """
        return self.encode_conversation(Conversation(messages, turns, tools))

    def encode_conversation(self, conversation: Conversation) -> list[Tokens]:
        tools = conversation.tools_as_json()
        scored_parts = {turn: conversation.messages[turn].get(SCORED_PARTS) for turn in conversation.turns}
        template, completeness, conversation = self._prepare(conversation)
        sequences = None
        if len(conversation.turns) > FEW_TURNS:
            sequences = self._join_neighbours(template, conversation)
        sequences = sequences or self._render_each_turn(template, conversation)

        notes = list(conversation.notes)
        if len(sequences) > 1:
            notes.append(
                "are split by turn, because the chat template rewrites earlier turns, as in dropping their reasoning"
            )
        encoded = []
        for sequence in sequences:
            last = max(sequence.answers)
            notes += completeness.check_context(conversation, last, sequence.text[: sequence.answers[last][0]])
            spans = []
            for turn, (start, end) in sequence.answers.items():
                message, answer = conversation.messages[turn], sequence.text[start:end]
                notes += completeness.check_answer(message, turn, answer)
                parts = _scored_spans(answer, message["content"], scored_parts[turn])
                spans += [(start + first, start + stop) for first, stop in parts]
            encoded.append(self._showing(self._tokenize(sequence, spans), conversation.messages[:last]))
        return [replace(each, notes=tuple(dict.fromkeys([*each.notes, *notes])), tools=tools) for each in encoded]

    def encode_prompt(self, conversation: Conversation) -> Tokens:
        """All of its messages and the generation prompt, held to the same rules as in training."""
        tools = conversation.tools_as_json()
        template, completeness, conversation = self._prepare(conversation)
        prompt = template.render(conversation.messages, prompt=True, tools=conversation.tools)
        notes = completeness.check_context(conversation, len(conversation.messages), prompt)
        tokens = self._showing(self._control.tokenize(prompt, []), conversation.messages)
        return replace(tokens, notes=tuple(notes), tools=tools)

    def encode_unscored(self, conversation: Conversation) -> list[int]:
        """All of its messages, without a generation prompt."""
        return self._control.tokenize(self.render(conversation), []).ids

    def render(self, conversation: Conversation) -> str:
        template, _, conversation = self._prepare(conversation)
        return template.render(conversation.messages, tools=conversation.tools)

    def render_answer(self, conversation: Conversation) -> RenderedTurn:
        """Its last message, through the end token, and the prompt before that."""
        template, _, conversation = self._prepare(conversation)
        return self._render_turn(template, conversation, len(conversation.messages) - 1)

    def template_with(self, variables: dict[str, Any]) -> Template:
        """With a row's own, beside the run's."""
        return self._with_variables(json.dumps(self._control.escape(variables)))[0]

    def _showing(self, tokens: Tokens, messages: list[Message]) -> Tokens:
        """As a processor would give them. Unlike a tokenizer, it adds a BOS that the template has left out."""
        if self.eyes is None:
            return tokens
        opening = self._opening_ids
        if tokens.ids[: len(opening)] != opening:
            tokens = replace(tokens, ids=opening + tokens.ids, scored=[False] * len(opening) + tokens.scored)
        return with_images(tokens, images_in(messages), self.eyes.token_id)

    def _see(self, source: ImageSource) -> SeenImage:
        if self.eyes is None:
            raise BadRow(
                "the row has an image, which this model or task cannot be shown, so it would learn to guess. Use "
                "--task lm with a model that sees, such as SmolVLM. If no answer depends on the image, remove it."
            )
        return self.eyes.see(source)

    def _tokenize(self, sequence: _Sequence, spans: list[Span]) -> Tokens:
        """A prompt's last newline and an answer's first must not merge: inference never starts from that token."""
        text = sequence.text
        seams = sorted(start for start, _ in sequence.answers.values() if text[start - 1 : start + 1] == "\n\n")
        if not seams or len(self.tokenizer.encode("\n", add_special_tokens=False)) > 1:  # it would add a word's start
            return self._control.tokenize(text, spans)
        spans = sorted(spans)
        whole = Tokens([], [])
        for start, stop in pairwise([0, *seams, len(text)]):
            inside = spans[bisect_left(spans, (start,)) : bisect_left(spans, (stop,))]
            piece = self._control.tokenize(text[start:stop], [(first - start, last - start) for first, last in inside])
            whole.ids += piece.ids
            whole.scored += [bool(inside) and inside[0][0] == start, *piece.scored[1:]]
            whole.notes += piece.notes
        return whole

    def _prepare(self, conversation: Conversation) -> tuple[Template, Completeness, Conversation]:
        template, completeness = self._with_variables(json.dumps(self._control.escape(conversation.variables)))
        messages = []
        for message in conversation.messages:
            message = {"content": ""} | {key: value for key, value in message.items() if key != SCORED_PARTS}
            message["content"] = message["content"] or ""
            if self.eyes:
                message = with_tagged_images(message, conversation.row)
            is_answer = message["role"] == "assistant"
            if is_answer:
                message["content"] = self._without_end_token(message["content"])
            message = with_reasoning_where_it_is_read(self._control.escape(message, is_answer), template)
            if sources := message.get(IMAGES):
                message[IMAGES] = list(map(self._see, sources))
            messages.append(message)
        tools = self._control.escape(conversation.tools)
        return template, completeness, replace(conversation, messages=messages, tools=tools)

    def _build_with_variables(self, row_variables: str) -> tuple[Template, Completeness]:
        template = Template(
            self.tokenizer, self.template.variables | json.loads(row_variables), self.template.date, self.eyes
        )
        return template, Completeness(template)

    def _without_end_token(self, content: str) -> str:
        """The template adds its own."""
        for token in (self.tokenizer.eos_token, self.end_of_turn):
            if token and content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        return content

    def _render_turn(self, template: Template, conversation: Conversation, turn: int) -> RenderedTurn:
        rendered = render_turn(template, conversation, turn)
        is_call = "tool_calls" in conversation.messages[turn]
        return RenderedTurn(rendered.prompt, self._turn_end.finish(rendered.answer, is_call))

    def _render_each_turn(self, template: Template, conversation: Conversation) -> list[_Sequence]:
        """A turn joins a later one's sequence if that starts with its text."""
        sequences: list[_Sequence] = []
        for turn in sorted(conversation.turns, reverse=True):
            rendered = self._render_turn(template, conversation, turn)
            text = rendered.prompt + rendered.answer
            home = next((longer for longer in sequences if longer.text.startswith(text)), None)
            if home is None:
                home = _Sequence(text)
                sequences.append(home)
            home.answers[turn] = (len(rendered.prompt), len(text))
        return sequences[::-1]

    def _join_neighbours(self, template: Template, conversation: Conversation) -> list[_Sequence] | None:
        """The same in linear time, by rendering only what each turn adds. None if that does not give the whole text."""
        turns = sorted(conversation.turns)
        first = self._render_turn(template, conversation, turns[0])
        pieces = [first.prompt + first.answer]
        length = len(pieces[0])
        answers = {turns[0]: (len(first.prompt), length)}
        for earlier, later in pairwise(turns):
            excerpt = replace(conversation, turns=[earlier, later]).excerpt(
                conversation.exchange_of(earlier), later + 1
            )
            before, after = (self._render_turn(template, excerpt, turn) for turn in excerpt.turns)
            if not after.prompt.startswith(before.prompt + before.answer):
                return None
            pieces.append(after.prompt.removeprefix(before.prompt + before.answer) + after.answer)
            length += len(pieces[-1])
            answers[later] = (length - len(after.answer), length)
        last = self._render_turn(template, conversation, turns[-1])
        text = "".join(pieces)
        return [_Sequence(text, answers)] if text == last.prompt + last.answer else None


def _scored_spans(answer: str, content: str, parts: list[Span] | None) -> list[Span]:
    """Within `answer`. `parts` are those of the content that the row wants scored; None means all."""
    if parts is None:
        return [(0, len(answer))]
    start = answer.find(content.strip())
    if start < 0 or "</think>" in content or max(stop for _, stop in parts) > len(content):
        raise BadRow("train_detail cannot be followed, because the answer is rendered as other text. Remove it.")
    end = start + len(content.strip())
    shift = start - (len(content) - len(content.lstrip()))
    spans = [(max(shift + first, start), min(shift + stop, end)) for first, stop in parts]
    if max(stop for _, stop in spans) == end:  # the model learns to stop only after text that it is to learn
        spans.append((end, len(answer)))
    return spans
