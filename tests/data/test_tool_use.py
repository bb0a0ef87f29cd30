"""A chat that misuses its tools is a bad row, and the forms that data sets use are not."""

import urllib.request

import pytest

from tests.data.test_cache import encoded
from tests.data.test_nothing_vanishes import said
from trainloop import UsageError
from trainloop.config.groups import DataSettings
from trainloop.data.text.formats import recognise
from trainloop.data.text.tools import check_answers, fault_in_arguments, read_tools
from trainloop.tasks.preference.rows import read_answers

PLAIN = DataSettings(train_path=[])
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}, "days": {"enum": [1, 2]}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": SCHEMA}}]
QUESTION, RESULT, ANSWER = said("user", "Oslo?"), said("tool", "wet"), said("assistant", "yes")


def call(name="rain", ids=(None,), **arguments):
    return said("assistant", "", tool_calls=[{"id": each, "name": name, "arguments": arguments} for each in ids])


def check(*messages, tools=TOOLS):
    check_answers(recognise({"messages": [QUESTION, *messages], "tools": tools}, PLAIN)[1])


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        ([call("snow")], "messages.1. calls snow, and the row's tools are rain"),
        ([call(city="Oslo")], "'town' is a required property"),
        ([call(town=None)], "in town, None is not of type 'string'"),
        ([call(town="Oslo", days=3)], "in days, 3 is not one of"),
        ([said("assistant", '<tool_call>{"name": "rain", </tool_call>')], "messages.1. has <tool_call> tags, but no"),
        ([RESULT, ANSWER], "messages.1. is a tool's result, but no call"),
        ([ANSWER, RESULT, ANSWER], "messages.2. is a tool's result"),
        ([call(town="Oslo"), RESULT, RESULT, ANSWER], "messages.3. is a tool's result"),
        ([call(town="Oslo", ids="a"), RESULT | {"tool_call_id": "b"}, ANSWER], "messages.2. is a tool's result"),
        ([call(town="Oslo"), RESULT | {"name": "snow"}, ANSWER], "messages.2. is a tool's result"),
        ([call(town="Oslo"), QUESTION, ANSWER], "rain has no result before messages.2."),
        ([call(town="Oslo"), ANSWER], "rain has no result before messages.2."),
        ([call(town="Oslo", ids="ab"), RESULT, ANSWER], "rain has no result before messages.3."),
    ],
)
def test_faults(messages, fault):
    with pytest.raises(UsageError, match=fault):
        check(*messages)


def test_sound_forms():
    both = call(town="Oslo", ids="ab")
    check(call(town="Oslo", days=None))
    check(both, RESULT | {"tool_call_id": "b"}, RESULT | {"tool_call_id": "a"}, ANSWER)
    check(both, said("tool", '["wet", "dry"]'), ANSWER)
    check(call(town="Oslo"), call(town="Bergen"), RESULT, RESULT, ANSWER)
    check(call(town="Oslo"), said("user", "<tool_response>wet</tool_response>"), ANSWER)
    check(said("assistant", '<tool_call>{"name": "rain", "arguments": {"town": "Oslo"}}</tool_call>'), RESULT, ANSWER)
    check(said("assistant", "[rain(town='Oslo')]"), RESULT, ANSWER, tools=None)  # a prompt may describe its own way
    check(call("snow") | {"train": False}, said("tool", "no such tool"), call(town="Oslo"))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "dict", "properties": {"a": {"type": "float", "required": True}, "b": {"type": "any"}, "c": None}},
        {"type": "OBJECT", "properties": {"a": {"type": "NUMBER"}}},
        {"a": {"type": "float"}, "b": {"type": "List[int]"}},
        {"properties": {"a": {"$ref": "#/$defs/size"}}, "$defs": {"size": {"type": "number"}}},
    ],
)
def test_dialects_of_schemas(schema):
    schema = read_tools([{"name": "f", "parameters": schema}], "tools", [])[0]["function"]["parameters"]
    assert fault_in_arguments({"b": [1], "a": 1.5, "c": 1}, schema) is None
    assert "is not of type" in fault_in_arguments({"b": [1], "a": "one"}, schema)


def test_a_schema_fetches_nothing_and_its_patterns_have_a_time_limit(monkeypatch):
    fetched = []
    monkeypatch.setattr(urllib.request, "urlopen", fetched.append)
    with pytest.raises(UsageError, match="nothing is fetched"):
        fault_in_arguments({"a": 1}, {"properties": {"a": {"$ref": "https://example.invalid/a"}}})
    assert not fetched
    monkeypatch.setattr("trainloop.data.text.tools.SECONDS_PER_PATTERN", 0.01)
    with pytest.raises(UsageError, match="takes too long"):
        fault_in_arguments({"a": "a" * 60 + "!"}, {"properties": {"a": {"pattern": "^(a|aa)+$"}}})


def test_tasks_check_what_they_learn_and_a_rejected_answer_may_be_wrong(runs):
    with pytest.raises(UsageError, match=r"a.jsonl:1: messages.1. is a tool's result"):
        encoded(runs, train_path=runs.file("a.jsonl", [{"messages": [QUESTION, RESULT, ANSWER]}]))
    row, right, wrong = {"prompt": "Oslo?", "tools": TOOLS}, call(town="Oslo"), call("snow")
    read_answers(row, {"chosen": right, "rejected": wrong}, PLAIN)
    with pytest.raises(UsageError, match="calls snow"):
        read_answers(row, {"chosen": wrong, "rejected": right}, PLAIN)
    with pytest.raises(UsageError, match=r"prompt.1. is a tool's result"):
        read_answers({"prompt": [QUESTION, RESULT]}, {"completion 1": "yes", "completion 2": "no"}, PLAIN)
