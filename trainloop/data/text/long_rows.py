"""Rows beyond --ctx-len: cut at the limit, split into several examples, or dropped."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from trainloop.data.example import Example, Tokens, images_of, sequences_of
from trainloop.data.text.chat import FEW_TURNS, Chat
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.tokens import truncate
from trainloop.errors import DropRow


@dataclass
class LongRows:
    policy: str  # the value of --long-rows
    ctx_len: int

    def fit_text(self, tokens: Tokens, opening_ids: list[int], has_prompt: bool) -> list[Example]:
        may_split = self.policy in ("auto", "split") and not has_prompt  # later pieces would lack it
        if not may_split or len(tokens) <= self.ctx_len:
            return [self._fit([tokens])]
        pieces = [piece for piece in self._pieces(tokens, opening_ids) if piece.labels]
        return self._noting_split([Example([piece], piece.labels) for piece in pieces])

    def fit_chat(self, chat: Chat, conversation: Conversation) -> list[Example]:
        if self.policy != "split":
            return [self._fit_whole_chat(chat, conversation)]
        examples: list[Example] = []
        lost_labels, has_lost_context = 0, False
        for excerpt in self._excerpts(chat, conversation):
            example = None if has_lost_context else self._fit_excerpt(chat, excerpt, examples)
            if example:
                examples.append(example)
            else:  # the answers that follow may be about what this excerpt says
                lost_labels += _estimate_labels(chat, excerpt, excerpt.scored)
                has_lost_context = True
        if not examples:
            raise self._nothing_left(lost_labels)
        if lost_labels:
            examples[0].lost_labels += lost_labels
            examples[0].notes.append(f"lose answers whose prompt does not fit into --ctx-len {self.ctx_len}")
        return self._noting_split(examples) if len(examples) > 1 else examples

    def _fit_excerpt(self, chat: Chat, excerpt: Conversation, earlier: list[Example]) -> Example | None:
        """None if it is only a prompt for later answers, if its own prompt is too long, or if it lacks the image."""
        if not excerpt.scored:
            return None
        try:
            example = self._fit_whole_chat(chat, excerpt)
        except DropRow:
            return None
        lacks_image = not images_of(example.sequences) and images_of(sequences_of(earlier[-1:]))
        return None if lacks_image else example

    def last_turn_that_starts_within(self, chat: Chat, conversation: Conversation) -> int:
        """The first scored turn, if none does."""
        return conversation.scored[max(0, self._turns_that_start_within(chat, conversation) - 1)]

    def _turns_that_start_within(self, chat: Chat, conversation: Conversation) -> int:
        def starts_within(count: int) -> bool:
            return len(chat.encode_prompt(conversation.excerpt(0, conversation.scored[count - 1]))) < self.ctx_len

        return _most_that_fit(len(conversation.scored), starts_within)

    def _fit(self, sequences: list[Tokens], labels_beyond: int = 0) -> Example:
        """`labels_beyond` are those of later turns, which were not even encoded."""
        labels = sum(sequence.labels for sequence in sequences) + labels_beyond
        is_long = any(len(sequence) > self.ctx_len for sequence in sequences)
        if is_long and self.policy == "drop":
            raise DropRow(f"it is longer than --ctx-len {self.ctx_len}, and --long-rows is drop")
        kept = [cut for cut in (truncate(sequence, self.ctx_len) for sequence in sequences) if cut.labels]
        if not kept:
            raise self._nothing_left(labels)
        example = Example(kept, sum(sequence.labels for sequence in kept))
        if is_long:
            example.lost_labels = labels - example.units
            example.notes.append(f"are cut at --ctx-len {self.ctx_len}; raise it to keep them whole")
        return example

    def _nothing_left(self, lost_labels: int) -> DropRow:
        dropped = DropRow(f"no scored token lies within --ctx-len {self.ctx_len}; raise it to keep such rows")
        dropped.lost_labels = lost_labels
        return dropped

    def _noting_split(self, examples: list[Example]) -> list[Example]:
        examples[0].notes.append(f"are split into pieces of up to --ctx-len {self.ctx_len}")
        return examples

    def _pieces(self, tokens: Tokens, opening_ids: list[int]) -> Iterator[Tokens]:
        """Each label is in one piece. A piece starts with the BOS or, without one, with the token before its first."""
        yield truncate(tokens, self.ctx_len)
        room = max(1, self.ctx_len - (len(opening_ids) or 1))
        for start in range(self.ctx_len, len(tokens), room):
            opening = opening_ids or [tokens.ids[start - 1]]
            piece = slice(start, start + room)
            yield Tokens(opening + tokens.ids[piece], [False] * len(opening) + tokens.scored[piece])

    def _fit_whole_chat(self, chat: Chat, conversation: Conversation) -> Example:
        turns, labels_beyond = conversation.scored, 0
        if len(turns) > FEW_TURNS:  # some templates need a sequence for each turn, so leave out those that cannot fit
            kept = self._turns_that_start_within(chat, conversation) + 1
            labels_beyond = _estimate_labels(chat, conversation, turns[kept:])
            conversation = replace(conversation, scored=turns[:kept])
        return self._fit(chat.encode_conversation(conversation), labels_beyond)

    def _excerpts(self, chat: Chat, conversation: Conversation) -> Iterator[Conversation]:
        """Each has the system prompt, and as many whole exchanges as fit, but at least one."""
        bounds = conversation.exchange_bounds()
        first = 0
        while first < len(bounds) - 1:

            def fits(count: int, first: int = first) -> bool:
                excerpt = conversation.excerpt(bounds[first], bounds[first + count])
                if not excerpt.scored:
                    return len(chat.encode_unscored(excerpt)) <= self.ctx_len
                (sequence,) = chat.encode_conversation(replace(excerpt, scored=excerpt.scored[-1:]))
                return len(sequence) <= self.ctx_len

            count = max(1, _most_that_fit(len(bounds) - 1 - first, fits))
            yield conversation.excerpt(bounds[first], bounds[first + count])
            first += count


def _estimate_labels(chat: Chat, conversation: Conversation, turns: list[int]) -> int:
    """Of turns that are not encoded, for the warning."""
    answers = [conversation.turns[index] for index in turns]
    texts = [(answer.reasoning.text if answer.reasoning else "") + answer.text for answer in answers]
    return sum(len(chat.tokenizer.encode(text, add_special_tokens=False, verbose=False)) + 1 for text in texts)


def _most_that_fit(available: int, fits: Callable[[int], bool]) -> int:
    """It doubles before it bisects, so that its cost follows the answer and not what is available."""
    fitting, trial = 0, 1
    while trial <= available and fits(trial):
        fitting, trial = trial, 2 * trial
    return fitting + bisect_left(range(fitting + 1, min(trial, available + 1)), True, key=lambda count: not fits(count))
