"""Turns a conversation into tokens, with the assistant's answers scored."""

import json
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from trainloop.data.example import Tokens
from trainloop.data.images.files import ImageSource
from trainloop.data.images.in_chats import PreparedImage, Processor, images_in, with_images, with_tagged_images
from trainloop.data.rows import Row
from trainloop.data.text.completeness import Completeness
from trainloop.data.text.conversation import (
    Conversation,
    Image,
    Message,
    Span,
    Tool,
    Turn,
    with_reasoning_split_off,
)
from trainloop.data.text.messages import read_item
from trainloop.data.text.template import RenderedTurn, Template, TurnEnd, render_turn
from trainloop.data.text.tokens import ControlTokens, PlainText
from trainloop.errors import BadRow

FEW_TURNS = 16  # up to here, rendering the whole conversation again for each turn costs little


@dataclass
class _Sequence:
    """A text, and where the answers in it start and end."""

    text: str
    answers: dict[int, Span] = field(default_factory=dict)  # by turn


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any] | None = None,
        date: str | None = None,
        processor: Processor | None = None,
    ) -> None:
        """Without a `processor`, a chat that has an image is a bad row."""
        self.tokenizer = tokenizer
        self.processor = processor
        self.template = Template(tokenizer, variables or {}, date, processor)
        self._opening_ids = PlainText(tokenizer).opening_ids
        self._turn_end = TurnEnd(self.template)
        self._control = ControlTokens(tokenizer, self.template.scaffolding())
        self._with_variables = lru_cache(maxsize=64)(self._build_with_variables)
        self.end_of_turn = self._turn_end.tokens[0]
        self.stop_ids: list[int] = tokenizer.convert_tokens_to_ids(self._turn_end.tokens)
        self.end_of_turn_id = self.stop_ids[0]

    def encode(self, messages: list[Message], turns: list[int], tools: list[Tool] | None = None) -> list[Tokens]:
        """For a user's own task: OpenAI's messages, of which those at the indices `turns` are scored."""
        conversation = Conversation([], tools=tools)
        for index, message in enumerate(messages):
            conversation.turns += read_item(message, f"messages[{index}]", any_role=True)
            if index in turns:
                conversation.scored.append(len(conversation.turns) - 1)
        return self.encode_conversation(conversation)

    def encode_conversation(self, conversation: Conversation, single_sequence: bool = False) -> list[Tokens]:
        """Scores each of its answers, from the end of the generation prompt through the end token.

        This is one sequence, unless the template rewrites earlier turns (to drop old reasoning, say). Such a turn
        gets a sequence of its own, so that it is learned in the context that it has at inference. With
        `single_sequence`, it stays in the one sequence instead, as the model would have written it.
        """
        tools = conversation.tools_as_json()
        template, completeness, conversation = self._prepare(conversation)
        sequences = self._render_answers(template, conversation, single_sequence)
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
            for index, (start, end) in sequence.answers.items():
                turn, answer = conversation.turns[index], sequence.text[start:end]
                notes += completeness.check_answer(turn, answer)
                spans += [(start + first, start + stop) for first, stop in _scored_spans(answer, turn)]
            encoded.append(self._with_images(self._tokenize(sequence, spans), conversation.turns[:last]))
        return [replace(each, notes=tuple(dict.fromkeys([*each.notes, *notes])), tools=tools) for each in encoded]

    def encode_prompt(self, conversation: Conversation) -> Tokens:
        """All of its turns and the generation prompt, held to the same rules as in training."""
        tools = conversation.tools_as_json()
        template, completeness, conversation = self._prepare(conversation)
        prompt = template.render(conversation.turns, prompt=True, tools=conversation.tools)
        notes = completeness.check_context(conversation, len(conversation.turns), prompt)
        tokens = self._with_images(self._control.tokenize(prompt, []), conversation.turns)
        return replace(tokens, notes=(*conversation.notes, *notes), tools=tools)

    def encode_unscored(self, conversation: Conversation) -> list[int]:
        """All of its turns, without a generation prompt."""
        return self._control.tokenize(self.render(conversation), []).ids

    def render(self, conversation: Conversation) -> str:
        template, _, conversation = self._prepare(conversation)
        return template.render(conversation.turns, tools=conversation.tools)

    def render_answer(self, conversation: Conversation) -> RenderedTurn:
        """Its last turn, through the end token, and the prompt before that."""
        template, _, conversation = self._prepare(conversation)
        return self._render_turn(template, conversation, len(conversation.turns) - 1)

    def template_with(self, variables: dict[str, Any]) -> Template:
        """With a row's own, beside the run's."""
        return self._with_variables(json.dumps(self._control.escape(variables)))[0]

    def _with_images(self, tokens: Tokens, turns: list[Turn]) -> Tokens:
        """As a processor would give them. Unlike a tokenizer, it adds a BOS that the template has left out."""
        if self.processor is None:
            return tokens
        opening = self._opening_ids
        if tokens.ids[: len(opening)] != opening:
            tokens = replace(tokens, ids=opening + tokens.ids, scored=[False] * len(opening) + tokens.scored)
        return with_images(tokens, images_in(turns), self.processor.token_id)

    def _prepare_image(self, source: ImageSource) -> PreparedImage:
        if self.processor is None:
            raise BadRow(
                "the row has an image, which this model or task cannot be shown, so it would learn to guess. Use "
                "--task lm with a vision-language model, such as SmolVLM. If no answer depends on the image, remove it."
            )
        return self.processor.prepare_image(source)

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
        turns = conversation.turns
        if any(turn.as_written for turn in turns) and not template.shows_tools:
            turns = [turn.as_written or turn for turn in turns]
        turns = [self._prepare_turn(turn, conversation.row, template) for turn in turns]
        tools = self._control.escape(conversation.tools)
        return template, completeness, replace(conversation, turns=turns, tools=tools)

    def _prepare_turn(self, turn: Turn, row: Row, template: Template) -> Turn:
        if not turn.reasoning and "</think>" in turn.text and "think>" in template.source:
            turn = with_reasoning_split_off(turn)  # its prompt may have opened the block
        if self.processor:
            turn = with_tagged_images(turn, row)
        if turn.role == "assistant" and (text := self._without_end_token(turn.text)) != turn.text:
            turn = turn.with_text(text)
        turn = self._control.escape_turn(turn)
        if not turn.images:
            return turn
        return turn.with_parts(
            *(Image(self._prepare_image(part.source)) if isinstance(part, Image) else part for part in turn.parts)
        )

    def _build_with_variables(self, row_variables: str) -> tuple[Template, Completeness]:
        variables = self.template.variables | json.loads(row_variables)
        template = Template(self.tokenizer, variables, self.template.date, self.processor)
        return template, Completeness(template)

    def _without_end_token(self, content: str) -> str:
        """The template adds its own."""
        for token in (self.tokenizer.eos_token, self.end_of_turn):
            if token and content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        return content

    def _render_turn(self, template: Template, conversation: Conversation, index: int) -> RenderedTurn:
        rendered = render_turn(template, conversation, index)
        is_call = bool(conversation.turns[index].calls)
        return RenderedTurn(rendered.prompt, self._turn_end.finish(rendered.answer, is_call))

    def _render_answers(self, template: Template, conversation: Conversation, single_sequence: bool) -> list[_Sequence]:
        if len(conversation.scored) > FEW_TURNS and (sequence := self._join_neighbours(template, conversation)):
            return [sequence]
        sequences: list[_Sequence] = []
        for index in reversed(conversation.scored):  # a turn joins a later one's sequence if that starts with its text
            rendered = self._render_turn(template, conversation, index)
            text = rendered.prompt + rendered.answer
            home = next((longer for longer in sequences if longer.text.startswith(text)), None)
            if home is None:
                home = _Sequence(text)
                sequences.append(home)
            home.answers[index] = (len(rendered.prompt), len(text))
        if single_sequence and len(sequences) > 1:
            return [self._as_generated(template, conversation)]
        return sequences[::-1]

    def _as_generated(self, template: Template, conversation: Conversation) -> _Sequence:
        """Each answer is as if it were the last. What follows its end token comes from the next prompt."""
        sequence, earlier = _Sequence(""), ""
        for index in conversation.scored:
            rendered = self._render_turn(template, conversation, index)
            added = rendered.prompt
            if earlier:
                end = self.tokenizer.decode(self.tokenizer.encode(earlier[-100:], add_special_tokens=False)[-1])
                *before, added = rendered.prompt.split(end, earlier.count(end))
                if end not in self.tokenizer.get_added_vocab() or len(before) < earlier.count(end):
                    raise BadRow("the chat template rewrites earlier turns of this answer. Keep one turn in it.")
            start = len(sequence.text) + len(added)
            sequence.text += added + rendered.answer
            sequence.answers[index] = (start, len(sequence.text))
            earlier = rendered.prompt + rendered.answer
        return sequence

    def _join_neighbours(self, template: Template, conversation: Conversation) -> _Sequence | None:
        """In linear time, by rendering only what each turn adds. None if that does not give the whole text."""
        turns = conversation.scored
        first = self._render_turn(template, conversation, turns[0])
        pieces = [first.prompt + first.answer]
        length = len(pieces[0])
        answers = {turns[0]: (len(first.prompt), length)}
        for earlier, later in pairwise(turns):
            pair = replace(conversation, scored=[earlier, later])
            excerpt = pair.excerpt(conversation.exchange_of(earlier), later + 1)
            before, after = (self._render_turn(template, excerpt, turn) for turn in excerpt.scored)
            if not after.prompt.startswith(before.prompt + before.answer):
                return None
            pieces.append(after.prompt.removeprefix(before.prompt + before.answer) + after.answer)
            length += len(pieces[-1])
            answers[later] = (length - len(after.answer), length)
        last = self._render_turn(template, conversation, turns[-1])
        text = "".join(pieces)
        return _Sequence(text, answers) if text == last.prompt + last.answer else None


def _scored_spans(answer: str, turn: Turn) -> list[Span]:
    """Within `answer`, which is the turn as it is rendered."""
    content, parts = turn.text, turn.scored_spans
    if parts is None:
        return [(0, len(answer))]
    start = answer.find(content.strip())
    if start < 0 or turn.content() != content or turn.as_written or max(stop for _, stop in parts) > len(content):
        raise BadRow(f"the marks within {turn.path} cannot be followed, as it is rendered as other text. Remove them.")
    end = start + len(content.strip())
    shift = start - (len(content) - len(content.lstrip()))
    spans = [(max(shift + first, start), min(shift + stop, end)) for first, stop in parts]
    if max(stop for _, stop in spans) == end:  # the model learns to stop only after text that it is to learn
        spans.append((end, len(answer)))
    return spans
