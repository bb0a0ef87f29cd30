"""--metrics tool_call: at each turn where a chat has a call, or could have had one, what the model calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainloop.data.text.calls import Call
from trainloop.data.text.replies import calls_of, describe_message
from trainloop.grading.row_metrics import Answer, Counts, RowMetric, Table

WRONG_CALLS_SHOWN, SHOWN_CHARACTERS = 8, 600


@dataclass
class CallTurn:
    ids: list[int]  # what the model continues; dropped once it has
    tools: list[Any] | None
    after: str  # the message before it
    wanted: dict[str, Any]
    rendered: str  # that message, as the model would have to write it
    said: dict[str, Any] = field(default_factory=dict)

    @property
    def wants_a_call(self) -> bool:
        return bool(calls_of(self.wanted))

    def matches_in(self, part: Callable[[Call], str]) -> bool:
        """Calls of one turn may come in any order."""
        return sorted(map(part, calls_of(self.said))) == sorted(map(part, calls_of(self.wanted)))

    @property
    def is_right(self) -> bool:
        return self.matches_in(_canonical)

    @property
    def texts(self) -> tuple[str, str]:
        """What is wanted and what the model said, for people to read."""
        return describe_message(self.wanted), describe_message(self.said)


def _canonical(call: Call) -> str:
    """The order of keys does not count, nor an argument that is null, and 2.0 is 2."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    arguments = {name: value for name, value in call["arguments"].items() if value is not None}
    return json.dumps([call["name"], json.loads(json.dumps(arguments), parse_float=number)], sort_keys=True)


def _share(name: str, score: Callable[[CallTurn], bool | None], higher_is_better: bool = True) -> RowMetric:
    """Of the turns for which `score` is not None."""

    def count(answer: Answer) -> Counts | None:
        scores = [each for each in map(score, answer.details.get("call_turns", [])) if each is not None]
        return (sum(scores), len(scores)) if scores else None

    return RowMetric(name, count, higher_is_better=higher_is_better)


TOOL_CALL_METRICS = [
    _share("tool_call", lambda turn: turn.is_right),
    _share("tool_call_name", lambda turn: turn.matches_in(lambda call: call["name"]) if turn.wants_a_call else None),
    _share("tool_call_arguments", lambda turn: turn.is_right if turn.wants_a_call else None),
    _share("tool_call_unwanted", lambda turn: None if turn.wants_a_call else not turn.is_right, higher_is_better=False),
]


def wrong_calls(answers: list[Answer]) -> list[Table]:
    rows: list[list[str | float]] = [
        [answer.source, *(text[:SHOWN_CHARACTERS] for text in (turn.after, *turn.texts))]
        for answer in answers
        for turn in answer.details.get("call_turns", [])
        if not turn.is_right
    ]
    return (
        [Table("Wrong tool calls", ["Row", "After", "In the data", "Generated"], rows[:WRONG_CALLS_SHOWN])]
        if rows
        else []
    )
