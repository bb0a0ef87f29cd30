"""Holds a runtime's prompt tokens, answers, stops and tool calls against ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch

from trainloop.data.text.conversation import Call, Conversation, make_turn
from trainloop.exports.serving.prompting import Prompt, Prompting
from trainloop.exports.serving.runtimes import Reply, Server
from trainloop.models.generation import generate

ANSWER_TOKENS = 48
REPEATS_TO_GIVE_UP = 30  # in Ollama
# Runtimes compute in 16 bits. Two logits within this share of all logits' standard deviation may change places.
NEAR_TIE = 0.03
_TEXTS = [
    "What is the capital of France?",
    'Zoë paid $1,234.50 for 12 "cafés" in 東京; she\'ll want:\n\n  - a receipt\n\t- 2025 points 🙂',
]

CALL_TOKENS = 512
_RESULT = '{"found": "<Zoë & Al>",\n"count": 42}'  # a template may quote and escape it


def standard_prompts(prompting: Prompting) -> list[Prompt]:
    """Digits, accents and white space try the tokenizer; a system prompt and earlier turns try the template."""
    if prompting.chat is None:
        return list(_TEXTS)
    prompts: list[Prompt] = [[{"role": "user", "content": text}] for text in _TEXTS]
    turns = ["Hi", "Hello!", "Name a fruit.", "A pear.", "Name another."]
    dialogue = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [*prompts, dialogue, [{"role": "system", "content": "Be brief."}, *dialogue]]


@dataclass
class Expected:
    prompt: Prompt
    prompt_ids: list[int]
    ids: list[int]
    stopped: bool


@dataclass
class Agreement:
    prompts: int
    same_tokens: int = 0
    same_answers: int = 0
    near_ties: int = 0
    stops: int = 0  # answers that ended by themselves, at the same place in both
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sentence = (
            f"{self.same_tokens} of {self.prompts} prompts have the same token ids, and {self.same_answers} of "
            f"{self.prompts} greedy answers are the same, {self.stops} of them up to the same stop."
        )
        return f"{sentence} Differences at a near-tie: {self.near_ties}." if self.near_ties else sentence


class Verifier:
    def __init__(self, model: Any, prompting: Prompting, prompts: list[Prompt]) -> None:
        self.model, self.tokenizer, self.stop_ids = model, prompting.tokenizer, prompting.stop_ids
        self.control_ids = prompting.control_ids
        encoded = [prompting.encode(prompt) for prompt in prompts]
        answers = generate(model, encoded, self.stop_ids, ANSWER_TOKENS)
        together = zip(prompts, encoded, answers, strict=True)
        self.expected = [Expected(prompt, ids, *answer) for prompt, ids, answer in together]

    def check(self, server: Server) -> Agreement:
        agreement = Agreement(len(self.expected))
        for expected in self.expected:
            reply = server.ask(expected.prompt, ANSWER_TOKENS)
            if reply.prompt_ids != expected.prompt_ids:
                agreement.faults.append(self._describe_other_tokens(expected, reply))
                continue
            agreement.same_tokens += 1
            ours, theirs = self._text(expected.ids), _printable(reply.text)
            if reply.is_whole:
                is_same = (ours, expected.stopped) == (theirs, reply.stopped)
            else:  # as far as it got, which must be to where ours is no text either, or repeats itself
                is_same = ours.startswith(theirs) and self._is_garbled(expected.ids)
            if is_same:
                agreement.same_answers += 1
                agreement.stops += reply.stopped
            elif self._parts_at_a_near_tie(expected, reply):
                agreement.near_ties += 1
            else:
                answers = [_describe_answer(reply.text, reply.stopped), _describe_answer(ours, expected.stopped)]
                prompt = self.tokenizer.decode(expected.prompt_ids)[-200:]
                agreement.faults.append("To {!r} it answers {}, and we answer {}.".format(prompt, *answers))
        return agreement

    def _text(self, ids: list[int]) -> str:
        """As a runtime prints it: without control tokens."""
        return _printable(self.tokenizer.decode([token for token in ids if token not in self.control_ids]))

    def _is_garbled(self, ids: list[int]) -> bool:
        longest_repeat = max((len(list(run)) for _, run in groupby(ids)), default=0)
        return "\N{REPLACEMENT CHARACTER}" in self.tokenizer.decode(ids) or longest_repeat >= REPEATS_TO_GIVE_UP

    @torch.no_grad()
    def _parts_at_a_near_tie(self, expected: Expected, reply: Reply) -> bool:
        """Whether, where the two first differ, the runtime has taken a token that was nearly our choice."""
        theirs = _printable(reply.text)
        tokens = torch.tensor([expected.prompt_ids + expected.ids])
        all_logits = self.model(input_ids=tokens).logits[0, len(expected.prompt_ids) - 1 :]
        for step, logits in enumerate(all_logits[:ANSWER_TOKENS]):
            so_far = expected.ids[:step]
            if not theirs.startswith(self._text(so_far)):
                break
            choice = int(logits.argmax())
            with_choice = self._text([*so_far, choice])
            choice_fits = choice not in self.stop_ids and theirs.startswith(with_choice)
            rivals = (logits > logits.max() - NEAR_TIE * logits.std()).nonzero().flatten().tolist()
            for rival in set(rivals) - {choice}:
                if rival in self.stop_ids:
                    explains = reply.stopped and theirs == self._text(so_far)
                else:  # more of the reply than our own choice does
                    with_rival = self._text([*so_far, rival])
                    explains = theirs.startswith(with_rival) and (not choice_fits or len(with_rival) > len(with_choice))
                if explains:
                    return True
        return False

    def _describe_other_tokens(self, expected: Expected, reply: Reply) -> str:
        start = len(commonprefix([expected.prompt_ids, reply.prompt_ids]))  # noqa: RUF071 (tokens, not paths)
        theirs, ours = (
            self.tokenizer.convert_ids_to_tokens(ids[max(0, start - 3) : start + 6])
            for ids in (reply.prompt_ids, expected.prompt_ids)
        )
        return f"Around token {start} of a prompt it reads {theirs}, and we read {ours}."


def _printable(text: str) -> str:
    """Runtimes trim an answer, and each treats half of a character in its own way."""
    return text.replace("\N{REPLACEMENT CHARACTER}", "").strip()


def _describe_answer(text: str, stopped: bool) -> str:
    return f"{text!r} and {'stops' if stopped else 'goes on'}"


@dataclass(frozen=True)
class ExpectedCalls:
    request: Conversation
    limit: int  # of the answer's tokens
    calls: list[Call]


def form_of(calls: Sequence[Call]) -> tuple[tuple[str, ...], ...]:
    """The tools and their arguments, in order. A runtime's grammar may allow only some orders."""
    return tuple((call.name, *call.arguments) for call in calls)


class ToolCheck:
    """Sends a runtime requests with tools, to which it must return the calls that our model makes.

    Of the `requests` that our model answers with a call, and without a near-tie, it uses one for each form of call.
    """

    def __init__(self, model: Any, prompting: Prompting, requests: list[Conversation], context: int) -> None:
        assert prompting.replies is not None
        self.prompting, self.has_requests = prompting, bool(requests)
        self.expected: list[ExpectedCalls] = []
        for request in requests:
            prompt = prompting.encode_chat(request)
            if len(prompt) >= context:
                continue
            limit = min(CALL_TOKENS, context - len(prompt))
            ((ids, stopped),) = generate(model, [prompt], prompting.stop_ids, limit)
            calls = list(prompting.replies.parse(prompt, ids, request.tools).calls) if stopped else []
            is_new = all(form_of(calls) != form_of(each.calls) for each in self.expected)
            if calls and is_new and _is_decided(model, prompt, ids):
                self.expected.append(ExpectedCalls(request, limit, calls))

    def fault(self, server: Server) -> str | None:
        for each in self.expected:
            found = server.calls(each.request, each.limit)
            if found != each.calls:
                theirs, ours = _describe_calls(found) or "no call", _describe_calls(each.calls)
                return f"To a request with tools it returns {theirs}, and we call {ours}.{server.rule_for_calls}"
        return None

    def other_prompt(self, server: Server) -> str | None:
        """Where the runtime departs from training: in a request, or after our call and its result."""
        for each in self.expected:
            calling = make_turn("assistant", calls=tuple(each.calls))
            results = [make_turn("tool", _RESULT, tool_name=call.name) for call in each.calls]
            answered = Conversation([*each.request.turns, calling, *results], tools=each.request.tools)
            for place, request in [("in a request with tools", each.request), ("after a call", answered)]:
                ours, theirs = self.prompting.encode_chat(request), server.prompt_ids(request)
                if ours != theirs:
                    start = max(0, len(commonprefix([ours, theirs])) - 3)  # noqa: RUF071 (tokens, not paths)
                    texts = (self.prompting.tokenizer.decode(ids[start : start + 12]) for ids in (theirs, ours))
                    return "{} {} writes {!r}, where training has {!r}".format(place, server.name, *texts)
        return None

    def doubt(self) -> str:
        """Call it if nothing is expected."""
        if self.has_requests:
            return "the model answers none of its rows with a clear call"
        return "none of its rows with tools is at hand"

    def describe(self) -> str:
        """Call it if there is no fault and no other prompt."""
        first, *others = self.expected
        further = f" So it is with calls of {len(others)} other form{'s' * (len(others) > 1)}." if others else ""
        return (
            f"To a request with tools it returns our call, {_describe_calls(first.calls)}. "
            f"That prompt and the one after the result have the same token ids.{further}"
        )


@torch.no_grad()
def _is_decided(model: Any, prompt: list[int], answer: list[int]) -> bool:
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].float()
    first, second = logits.topk(2).values.T
    return bool((first - second > NEAR_TIE * logits.std(1)).all())


def _describe_calls(calls: list[Call]) -> str:
    return ", ".join(call.describe() for call in calls)
