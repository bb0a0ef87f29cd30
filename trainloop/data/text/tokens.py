"""Tokenises text, marks the tokens that fall in scored spans of it, and keeps typed control tokens ordinary text."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import tokenizers

from trainloop.data.example import Tokens
from trainloop.data.text.conversation import Call, Reasoning, Span, Text, Turn, strings_in
from trainloop.errors import BadRow, UsageError

EncodeWithOffsets = Callable[[str], tuple[list[int], list[Span]]]

USER_TOKENS = "user_added_tokens"  # in the tokenizer's config, so that the list travels with an export
# A tokenizer needs some 200 bytes for each character of its input, so a long text goes through it in windows.
CHARACTERS_PER_WINDOW = 2**17
WINDOW_MARGIN = 2**11  # near a window's edge, tokens may differ from those of the whole text

_MARKUP = re.compile(r"think|thought|reason|channel>|tool|function|arg_(key|value)", re.IGNORECASE)
_PRIVATE_USE = 0xF0000  # a plane of characters without a meaning


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character (a lone \\ud800-\\udfff escape). Remove it.") from None


def tokenize_spans(tokenizer: Any, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    """Tokenise `text` whole, adding nothing. A token is scored if any of its characters lies in a span."""
    if not tokenizer.is_fast:
        check_characters(text)
        return _without_offsets(tokenizer, text, spans)

    def encode(part: str) -> tuple[list[int], list[Span]]:
        only_offsets = {"return_offsets_mapping": True, "return_attention_mask": False, "return_token_type_ids": False}
        encoding = tokenizer(part, add_special_tokens=False, verbose=False, **only_offsets)
        return encoding["input_ids"], encoding["offset_mapping"]

    return _mark_spans(encode, text, spans)


def _mark_spans(encode: EncodeWithOffsets, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    check_characters(text)
    ids: list[int] = []
    scored: list[bool] = []
    remaining = sorted(spans, reverse=True)
    for window_ids, offsets in _in_windows(encode, text):
        ids += window_ids
        for start, end in offsets:
            if start >= end:  # some tokenizers report a lone space as the empty range just after it
                start = end - 1
            while remaining and start >= remaining[-1][1]:
                remaining.pop()
            scored.append(bool(remaining) and end > remaining[-1][0])
    return ids, scored


def _in_windows(encode: EncodeWithOffsets, text: str) -> Iterator[tuple[list[int], list[Span]]]:
    """Windows overlap, and each gives only its inner tokens. Offsets are into the whole text."""
    if len(text) <= CHARACTERS_PER_WINDOW:
        yield encode(text)
        return
    start = done = 0  # where the window starts, and up to where tokens have been given
    while done < len(text):
        stop = start + CHARACTERS_PER_WINDOW
        ids, offsets = encode(text[start:stop])
        ends = [start + end for _, end in offsets]
        if start < done and done not in ends:  # the two windows disagree about the seam, so cut the text there
            start = done
            continue
        limit = stop - WINDOW_MARGIN if stop < len(text) else len(text)
        kept = [index for index, end in enumerate(ends) if done < end <= limit]
        while kept and kept[-1] + 1 < len(ids) and start + offsets[kept[-1] + 1][0] < ends[kept[-1]]:
            kept.pop()  # its character goes on in the next token
        yield [ids[index] for index in kept], [(start + offsets[index][0], ends[index]) for index in kept]
        done = ends[kept[-1]] if kept and stop < len(text) else limit
        start = max((end for end in ends if start < end <= done - WINDOW_MARGIN), default=done)


def _without_offsets(tokenizer: Any, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def tokens_before(character: int) -> int:
        head = tokenizer.encode(text[:character], add_special_tokens=False, verbose=False)
        return next((i for i, (ours, whole) in enumerate(zip(head, ids, strict=False)) if ours != whole), len(head))

    ranges = [range(tokens_before(start), tokens_before(end)) for start, end in spans]
    return ids, [any(index in scored for scored in ranges) for index in range(len(ids))]


class PlainText:
    """Encodes text outside a chat: the tokenizer's own BOS, once, and one scored EOS."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        bare, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self.opening_ids = wrapped[: wrapped.index(bare[0])] if bare else []
        expected = {*tokenizer.init_kwargs.get(USER_TOKENS, [])}
        added = tokenizer.added_tokens_decoder.items()
        self._control = {i: token.content for i, token in added if token.special and token.content not in expected}

    def encode(self, prompt: str, completion: str, *, close: bool = True) -> Tokens:
        """Join the two as they are, and score the completion. `close=False` leaves the EOS out."""
        text = prompt + completion
        ids, scored = tokenize_spans(self.tokenizer, text, [(len(prompt), len(text))])
        notes: tuple[str, ...] = ()
        if any(self._control[token] in text for token in self._control.keys() & ids):
            notes = ("of plain text spell control tokens, which are read as such, as pre-formatted text needs",)
        if ids[: len(self.opening_ids)] != self.opening_ids:
            ids[:0] = self.opening_ids
            scored[:0] = [False] * len(self.opening_ids)
        if close:
            if self.tokenizer.eos_token_id is None:
                raise UsageError("The tokenizer has no EOS token, so the model could not learn to stop. Set one.")
            if not completion.rstrip().endswith(self.tokenizer.eos_token):
                ids.append(self.tokenizer.eos_token_id)
                scored.append(True)
        return Tokens(ids, scored, notes)

    def encode_prompt(self, prompt: str) -> list[int]:
        """To generate from. In training, a space at the prompt's end went with the answer's first token."""
        return self.encode(prompt.removesuffix(" "), "", close=False).ids


def truncate(tokens: Tokens, limit: int) -> Tokens:
    """Keep the start. A cut answer gets no EOS, which would teach the model to stop in mid-sentence."""
    if len(tokens) <= limit:
        return tokens
    if cut := next((image for image in tokens.images if image.start < limit < image.stop), None):
        limit = cut.start  # an image stays whole, or goes
    images = tuple(image for image in tokens.images if image.stop <= limit)
    return replace(tokens, ids=tokens.ids[:limit], scored=tokens.scored[:limit], images=images)


class ControlTokens:
    """Keeps users' text from becoming a control token: a `<|im_end|>` that is typed in a message must not end the turn.

    Before rendering, each such spelling gets a stand-in of the same length, so every real one in the result is the
    template's. To tokenise, the two are swapped, and a copy of the tokenizer knows its control tokens by the stand-ins.
    """

    def __init__(self, tokenizer: Any, scaffolding: str, with_markup: bool = False) -> None:
        """`scaffolding` is what the chat template writes around messages. `with_markup` counts all markup tokens."""
        self.tokenizer = tokenizer
        users_own = set(tokenizer.init_kwargs.get(USER_TOKENS, [])) - {tokenizer.bos_token, tokenizer.eos_token}
        self._ids: dict[str, int] = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            text = token.content
            if len(text.strip()) < 2:
                continue
            if _MARKUP.search(text):  # such as <think>; where it is no special token, its makers mean it as text
                is_control = with_markup or (token.special and text not in users_own)
            else:  # DeepSeek's role tokens are not marked as special
                is_control = (token.special and text not in users_own) or (text in scaffolding and not text.isalnum())
            if is_control:
                self._ids[text] = token_id
        self._real = _any_of(self._ids)
        self._in_answers = _any_of([text for text in self._ids if not _MARKUP.search(text)])
        self._swapped = {text: _stand_in(text) for text in self._ids} | {_stand_in(text): text for text in self._ids}
        self._stand_ins = _any_of(list(map(_stand_in, self._ids)))

    def escape(self, value: Any, is_answer: bool = False) -> Any:
        """In all strings of a JSON value. An answer may hold the markup for reasoning and tool calls."""
        if isinstance(value, str):
            return (self._in_answers if is_answer else self._real).sub(lambda found: self._swapped[found[0]], value)
        if isinstance(value, dict):
            return {self.escape(key, is_answer): self.escape(item, is_answer) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.escape(item, is_answer) for item in value)
        if isinstance(value, Text | Reasoning | Call):
            return type(value)(*(self.escape(item, is_answer) for item in vars(value).values()))
        return value

    def escape_turn(self, turn: Turn) -> Turn:
        texts = [turn.text, turn.tool_name or "", turn.call_id or ""]
        if turn.reasoning or turn.calls or turn.extras:
            texts += strings_in([turn.extras, *(vars(item) for item in (turn.reasoning, *turn.calls) if item)])
        if not self._real.search("\0".join(texts)):  # as in nearly all turns
            return turn
        held = {name: getattr(turn, name) for name in ("parts", "calls", "tool_name", "call_id", "extras")}
        escaped = {name: self.escape(value, turn.role == "assistant") for name, value in held.items() if value}
        return replace(turn, **escaped)

    def tokenize(self, text: str, spans: list[Span]) -> Tokens:
        """`text` is rendered from escaped messages."""
        if "\\udb" in text and any(json.dumps(_stand_in(token))[1:-1] in text for token in self._ids):  # as \u escapes
            raise BadRow("a tool's text spells a control token, which this chat template would garble. Remove it.")
        found = self._stand_ins.search(text)
        if not found:
            return Tokens(*tokenize_spans(self.tokenizer, text, spans))
        typed = self._swapped[found[0]]
        refusal = BadRow(f"a message holds {typed}, which this tokenizer can only read as a control token. Remove it.")
        if not self.tokenizer.is_fast:
            raise refusal

        backend, real_ids = self._renamed
        swapped = self._both.sub(lambda either: self._swapped[either[0]], text)

        def encode(part: str) -> tuple[list[int], list[Span]]:
            encoding = backend.encode(part, add_special_tokens=False)
            return encoding.ids, encoding.offsets

        ids, scored = _mark_spans(encode, swapped, spans)
        ids = [real_ids.get(token, token) for token in ids]
        if ids.count(self._ids[typed]) != text.count(typed):  # it is also a piece of the ordinary vocabulary
            raise refusal
        note = f"spell the control token {typed} in a message, where it stays ordinary text"
        return Tokens(ids, scored, (note,))

    @cached_property
    def _both(self) -> re.Pattern[str]:
        return _any_of(self._swapped)

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy, and the real id of each of its added tokens."""
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in rules["added_tokens"]:
            if token["content"] in self._ids:
                token["content"] = _stand_in(token["content"])
        backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
        renamed_ids = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        return backend, {renamed_ids[token["content"]]: token["id"] for token in rules["added_tokens"]}


def _stand_in(token: str) -> str:
    return chr(_PRIVATE_USE + ord(token[0]) % 0xFFFE) + token[1:]


def _any_of(texts: Any) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    if not longest_first:
        return re.compile("(?!)")
    openings = "".join({re.escape(text[0]) for text in longest_first})  # so that most positions cost one comparison
    return re.compile(f"(?=[{openings}])(?:{'|'.join(map(re.escape, longest_first))})")
