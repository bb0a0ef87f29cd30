"""--metrics tool_call: at each turn where a chat has a call, or could have had one, what the model calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from trainloop.data.text.conversation import Call, Tool, Turn, function_of, make_turn
from trainloop.grading.row_metrics import Answer, Counts, RowMetric, Table

WRONG_CALLS_SHOWN, SHOWN_CHARACTERS = 8, 600
_SILENCE = make_turn("assistant")


@dataclass
class CallTurn:
    ids: list[int]  # what the model continues; dropped once it has
    tools: list[Tool] | None
    after: str  # the message before it
    wanted: Turn
    rendered: str  # that message, as the model would have to write it
    generated: Turn = _SILENCE
    stopped: bool = True

    @property
    def wants_a_call(self) -> bool:
        return bool(self.wanted.calls)

    def matches_in(self, part: Callable[[Call], str]) -> bool:
        """Calls of one turn may come in any order."""
        return sorted(map(part, self.generated.calls)) == sorted(map(part, self.wanted.calls))

    @property
    def is_right(self) -> bool:
        """An answer that is cut off may yet have gone on to a call, so it does not show that the model makes none."""
        return self.matches_in(self._canonical) and (self.stopped or self.wants_a_call)

    @property
    def texts(self) -> tuple[str, str]:
        """What is wanted and what the model said, for people to read."""
        return self.wanted.describe(), self.generated.describe()

    def _canonical(self, call: Call) -> str:
        """An argument that is null is left out, whether or not the tool declares it."""
        schemas = {function.get("name"): function.get("parameters") for function in map(function_of, self.tools or [])}
        schema = schemas.get(call.name)
        given = {name: value for name, value in call.arguments.items() if value is not None}
        return _as_json([call.name, _without_defaults(given, schema, root=schema)])


def _as_json(value: Any) -> str:
    """The order of keys does not count, and 2.0 is 2. Python's own comparison would also take true for 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def _without_defaults(value: Any, schema: Any, root: Any) -> Any:
    """At any depth, a declared property is dropped if it is null or at its default."""
    schema = _resolved(schema, root)
    if isinstance(value, list):
        return [_without_defaults(item, schema.get("items"), root) for item in value]
    properties = schema.get("properties")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    kept = dict(value)
    for name in value.keys() & properties.keys():
        declared = _resolved(properties[name], root)
        kept[name] = _without_defaults(value[name], declared, root)
        default = _without_defaults(declared.get("default"), declared, root)
        if kept[name] is None or _as_json(kept[name]) == _as_json(default):
            del kept[name]
    return kept


def _resolved(schema: Any, root: Any) -> dict[str, Any]:
    """pydantic writes a nested object as a $ref into the `root` schema, and an optional one as anyOf that or null."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(schema.get("anyOf"), list):
        options = [option for option in schema["anyOf"] if option != {"type": "null"}]
        if len(options) == 1 and isinstance(options[0], dict):
            schema = options[0] | schema
    start, *path = str(schema.get("$ref")).split("/")
    target = root if start == "#" else None
    for key in path:
        target = target.get(key) if isinstance(target, dict) else None
    return target | schema if isinstance(target, dict) else schema


def _count_by_kind(answer: Answer) -> Counts | None:
    """The right turns and all turns: first of those that want a call, and then of those that want none."""
    turns = answer.details.get("call_turns", [])
    with_a_call = [turn.is_right for turn in turns if turn.wants_a_call]
    without = [turn.is_right for turn in turns if not turn.wants_a_call]
    return (sum(with_a_call), len(with_a_call), sum(without), len(without)) if turns else None


def _mean_over_kinds(sums: Sequence[float]) -> float:
    """Most turns want no call, so a plain share would reward a model that never makes one."""
    return fmean(right / turns for right, turns in (sums[:2], sums[2:]) if turns)


def _share(name: str, score: Callable[[CallTurn], bool | None], higher_is_better: bool = True) -> RowMetric:
    """Of the turns for which `score` is not None."""

    def count(answer: Answer) -> Counts | None:
        scores = [each for each in map(score, answer.details.get("call_turns", [])) if each is not None]
        return (sum(scores), len(scores)) if scores else None

    return RowMetric(name, count, higher_is_better=higher_is_better)


TOOL_CALL_METRICS = [
    RowMetric("tool_call", _count_by_kind, _mean_over_kinds),
    _share("tool_call_name", lambda turn: turn.matches_in(lambda call: call.name) if turn.wants_a_call else None),
    _share("tool_call_arguments", lambda turn: turn.is_right if turn.wants_a_call else None),
    _share(
        "tool_call_unwanted",
        lambda turn: None if turn.wants_a_call else bool(turn.generated.calls),
        higher_is_better=False,
    ),
]


def wrong_calls(answers: list[Answer]) -> list[Table]:
    rows: list[list[str | float]] = [
        [answer.source, *(text[:SHOWN_CHARACTERS] for text in (turn.after, *turn.texts))]
        for answer in answers
        for turn in answer.details.get("call_turns", [])
        if not turn.is_right
    ]
    table = Table("Wrong tool calls", ["Row", "After", "In the data", "Generated"], rows[:WRONG_CALLS_SHOWN])
    return [table] if rows else []
