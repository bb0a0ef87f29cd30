"""Tokenises text, and marks the tokens that fall in scored spans of it."""

from typing import Any

from trainloop.data.example import Tokens
from trainloop.errors import BadRow, UsageError

Span = tuple[int, int]  # characters: start and end


def tokenize_spans(tokenizer: Any, text: str, spans: list[Span]) -> Tokens:
    """Tokenise `text` whole, adding nothing. A token is scored if any of its characters lies in a span."""
    return Tokens(*_mark_spans(tokenizer, text, spans))


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character (a lone \\ud800-\\udfff escape). Remove it.") from None


def _mark_spans(tokenizer: Any, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    check_characters(text)
    if not tokenizer.is_fast:
        return _without_offsets(tokenizer, text, spans)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    scored = [False] * len(encoding["input_ids"])
    remaining = sorted(spans, reverse=True)
    for index, (start, end) in enumerate(encoding["offset_mapping"]):
        # Some tokenizers report a lone space as the empty range just after it.
        start = min(start, end - 1)
        while remaining and start >= remaining[-1][1]:
            remaining.pop()
        scored[index] = bool(remaining) and end > remaining[-1][0]
    return encoding["input_ids"], scored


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

    def encode(self, prompt: str, completion: str, *, close: bool = True) -> Tokens:
        """Join the two as they are, and score the completion. `close=False` leaves the EOS out."""
        text = prompt + completion
        ids, scored = _mark_spans(self.tokenizer, text, [(len(prompt), len(text))])
        if ids[: len(self.opening_ids)] != self.opening_ids:
            ids, scored = self.opening_ids + ids, [False] * len(self.opening_ids) + scored
        if close:
            eos = self.tokenizer.eos_token_id
            if eos is None:
                raise UsageError("The tokenizer has no EOS token, so the model could not learn to stop. Set one.")
            if not (completion and ids[-1:] == [eos]):
                ids, scored = [*ids, eos], [*scored, True]
        return Tokens(ids, scored)


def truncate(tokens: Tokens, limit: int) -> Tokens:
    """Keep the start. A cut answer gets no EOS, which would teach the model to stop in mid-sentence."""
    return Tokens(tokens.ids[:limit], tokens.scored[:limit])
