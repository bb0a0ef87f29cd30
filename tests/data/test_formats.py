"""Every format leads to one conversation. Each string of a row reaches the tokens in its role, or is reported."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.data.test_nothing_vanishes import said, shown  # noqa: F401 (a fixture)
from tests.data.test_published_templates import TEMPLATES, chat_for, stretches
from trainloop import BadRow, UsageError
from trainloop.config.groups import DataSettings
from trainloop.data.rows import WatchedRow
from trainloop.data.text.chat import Chat
from trainloop.data.text.formats import recognise
from trainloop.data.text.tools import check_answers

DEFAULT = Chat(tiny.tokenizer(chat_template=None))
BY_NAME = {path.stem: path for path in TEMPLATES}
MARKER = "zebra"
SCHEMA = {"type": "object", "properties": {"pier": {"type": "string", "description": "Its name."}}, "required": []}
TOOL = {"name": "depth", "description": "Sounds the water.", "parameters": SCHEMA}
WRAPPED = {"type": "function", "function": TOOL}

# A chat is a system prompt and exchanges. Each has a question, an answer with reasoning, and before that some rounds
# of calls. A round has reasoning, a text, and for each call its argument and its result. Reasoning may be empty.
words = st.lists(st.sampled_from([*tiny.WORDS, "é", '"', "7"]), min_size=1, max_size=3).map(" ".join)
maybe = st.just("") | words
rounds = st.tuples(maybe, maybe, st.lists(st.tuples(words, words), min_size=1, max_size=3))
chats = st.tuples(words, st.lists(st.tuples(words, st.lists(rounds, max_size=2), maybe, words), min_size=1, max_size=2))


def steps(exchanges):
    """Each question, round and answer in order. Calls get ids, and an answer is a round without calls."""
    for number, (question, its_rounds, reasoning, answer) in enumerate(exchanges):
        yield question, None, None, None
        for index, (thought, text, calls) in enumerate(its_rounds):
            yield None, thought, text, [(f"c{number}{index}{n}", {"pier": a}, r) for n, (a, r) in enumerate(calls)]
        yield None, reasoning, answer, []


def think(reasoning):
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def as_json(arguments):
    return json.dumps({"name": "depth", "arguments": arguments})


def openai(system, exchanges):
    messages = [said("system", system)]
    for question, reasoning, text, calls in steps(exchanges):
        if question:
            messages.append(said("user", question))
            continue
        functions = [(each, {"name": "depth", "arguments": json.dumps(arguments)}) for each, arguments, _ in calls]
        tool_calls = [{"id": each, "type": "function", "function": function} for each, function in functions]
        messages.append(said("assistant", text or None, reasoning_content=reasoning or None, tool_calls=tool_calls))
        messages += [said("tool", result, tool_call_id=each) for each, _, result in reversed(calls)]
    return {"messages": messages, "tools": [WRAPPED], "model": "a log's own"}


def responses(system, exchanges):
    items = []
    for question, reasoning, text, calls in steps(exchanges):
        if question:
            items.append(said("user", [{"type": "input_text", "text": question}]))
            continue
        if reasoning:
            items.append({"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": reasoning}]})
        if text:
            items.append(said("assistant", [{"type": "output_text", "text": text}], type="message", status="completed"))
        for each, arguments, _ in calls:
            items.append({"type": "function_call", "id": "fc", "call_id": each, "name": "depth"})
            items[-1]["arguments"] = json.dumps(arguments)
        items += [
            {"type": "function_call_output", "call_id": each, "output": result} for each, _, result in calls[::-1]
        ]
    return {"instructions": system, "input": items[:-1], "output": items[-1:], "tools": [{"type": "function"} | TOOL]}


def anthropic(system, exchanges):
    messages = []
    for question, reasoning, text, calls in steps(exchanges):
        if question:
            messages.append(said("user", question))
            continue
        blocks = [{"type": "thinking", "thinking": reasoning, "signature": "s"}] if reasoning else []
        blocks += [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": each, "name": "depth", "input": given} for each, given, _ in calls]
        messages.append(said("assistant", blocks))
        results = [
            {"type": "tool_result", "tool_use_id": each, "content": [{"type": "text", "text": result}]}
            for each, _, result in reversed(calls)
        ]
        messages += [said("user", results)] if calls else []
    tool = {"name": "depth", "input_schema": SCHEMA, "description": TOOL["description"]}
    return {"system": [{"type": "text", "text": system}], "messages": messages, "tools": [tool]}


def llama_factory(system, exchanges):
    turns = []
    for question, reasoning, text, calls in steps(exchanges):
        if question or not calls:
            turns.append(("human", question) if question else ("gpt", think(reasoning) + text))
            continue
        listed = "[" + ", ".join(as_json(arguments) for _, arguments, _ in calls) + "]"
        turns += [("gpt", think(reasoning) + text)] if text else []
        turns.append(("function_call", listed if text else think(reasoning) + listed))
        turns.append(("observation", json.dumps([each[2] for each in calls]) if calls[1:] else calls[0][2]))
    conversations = [{"from": speaker, "value": value} for speaker, value in turns]
    return {"system": system, "conversations": conversations, "tools": json.dumps([TOOL])}


def swift(system, exchanges):
    messages = [said("system", system)]
    for question, reasoning, text, calls in steps(exchanges):
        if question or reasoning or text:
            messages.append(said("user", question) if question else said("assistant", think(reasoning) + text))
        messages += [said("tool_call", as_json(arguments)) for _, arguments, _ in calls or []]
        messages += [said("tool_response", result) for *_, result in calls or []]
    return {"messages": messages, "tools": [json.dumps(WRAPPED)]}


def hermes(system, exchanges):
    turns = [("system", f"{system}\n<tools>\n{json.dumps([WRAPPED])}\n</tools>")]
    for question, reasoning, text, calls in steps(exchanges):
        if question:
            turns.append(("human", question))
            continue
        tags = "".join(f"\n<tool_call>\n{as_json(arguments)}\n</tool_call>" for _, arguments, _ in calls)
        results = (json.dumps({"name": "depth", "content": result}) for *_, result in calls)
        turns.append(("gpt", think(reasoning) + text + tags))
        turns += (
            [("tool", "\n".join(f"<tool_response>\n{each}\n</tool_response>" for each in results))] if calls else []
        )
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


FORMATS = [openai, responses, anthropic, llama_factory, swift, hermes]
EXAMPLE = ("Be brief", [("Two piers?", [("Ask", "One moment", [("north", "4 m"), ("south", "9 m")])], "Add", "13 m")])
XLAM = {
    "query": "North?",
    "tools": json.dumps([TOOL | {"parameters": {"pier": {"type": "str, optional", "description": "Its name."}}}]),
    "answers": json.dumps([{"name": "depth", "arguments": {"pier": "north"}}]),
}
ALPACA = {"system": "Be brief", "history": [["One?", "Two"]], "instruction": "Add", "input": "3 4", "output": "Seven"}


def encode(row, chat=DEFAULT):
    """The sequences, and all that is reported as unused."""
    row = WatchedRow(row)
    conversation = recognise(row, DataSettings(train_path=[]))[1]
    check_answers(conversation)
    sequences = chat.encode_conversation(conversation)
    return sequences, [*sequences[0].notes, *row.unused()]


def by_role(tokens):
    """Of the default template: the text under each heading, and the scored text."""
    sections = re.findall(r"### (\w+)\n(.*?)(?=### |\Z)", DEFAULT.tokenizer.decode(tokens.ids), re.DOTALL)
    return sections, "".join(DEFAULT.tokenizer.decode(labels) for _, labels in stretches(tokens))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(chats)
def test_each_format_gives_the_text_of_the_chat_with_its_answers_scored(chat):
    system, exchanges = chat
    expected, labels = [("Tools", json.dumps([WRAPPED])), ("System", system)], ""
    for question, reasoning, text, calls in steps(exchanges):
        if question:
            expected.append(("User", question))
            continue
        answer = (f"<think>\n{reasoning}\n</think>\n" if reasoning else "") + text
        for _, arguments, _ in calls:
            answer += (
                f"<tool_call>{json.dumps({'name': 'depth', 'arguments': arguments}, ensure_ascii=False)}</tool_call>"
            )
        expected += [("Assistant", answer + "</s>"), *(("Tool", result) for *_, result in calls)]
        labels += answer + "</s>"
    for write in FORMATS:
        (tokens,), _ = encode(write(*chat))
        sections, scored = by_role(tokens)
        assert [(role, text.removesuffix("\n\n")) for role, text in sections] == expected, write.__name__
        assert scored == labels, write.__name__


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5_1", "glm4moe"])
def test_published_templates_give_the_same_tokens_for_each_format(name):
    first, *others = (encode(write(*EXAMPLE), chat_for(BY_NAME[name]))[0] for write in FORMATS)
    assert all(other == first for other in others)


def test_xlam_and_alpaca_rows_are_those_chats():
    call = said("assistant", None, tool_calls=[{"name": "depth", "args": {"pier": "north"}, "type": "tool_call"}])
    assert encode(XLAM)[0] == encode({"messages": [said("user", "North?"), call], "tools": [WRAPPED]})[0]
    turns = [said("user", "One?"), said("assistant", "Two"), said("user", "Add\n\n3 4"), said("assistant", "Seven")]
    assert encode(ALPACA)[0] == encode({"messages": [said("system", "Be brief"), *turns]})[0]


def strings_in(value, keys=()):
    if isinstance(value, str):
        yield keys
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(item, (*keys, key))


def with_marker(value, keys, is_whole):
    if not keys:
        return MARKER if is_whole else f"{value} {MARKER}"
    value = copy.copy(value)
    value[keys[0]] = with_marker(value[keys[0]], keys[1:], is_whole)
    return value


@pytest.mark.parametrize("is_whole", [False, True], ids=["added", "instead"])
@pytest.mark.parametrize(
    "row",
    [*(write(*EXAMPLE) for write in FORMATS), XLAM, ALPACA],
    ids=[*(write.__name__ for write in FORMATS), "xlam", "alpaca"],
)
def test_a_marker_in_any_string_reaches_the_tokens_in_its_role_or_is_reported_by_its_path(row, is_whole):
    (clean,), _ = encode(row)
    reached = set()
    for keys in strings_in(row):
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]
        try:
            (tokens,), reported = encode(with_marker(row, keys, is_whole))
        except BadRow as fault:  # an id or a name may break the item at the other end
            assert re.search(rf"\b({keys[0]}|messages|conversations|input)(\[\d+\]|[:' ])", str(fault)), path
            continue
        sections, scored = by_role(tokens)
        roles = {role for role, text in sections if MARKER in text}
        if not roles:
            assert re.sub(r"\[\d+\]", "[]", path) in reported, path
            continue
        changed = {old[0] for old, new in zip(by_role(clean)[0], sections, strict=False) if old != new}
        assert len(roles) == 1 and roles <= changed and (MARKER in scored) == (roles == {"Assistant"}), path
        assert roles == {role_of(row, keys)}, path
        reached |= roles
    assert "User" in reached


def role_of(row, keys):
    """By the formats' own specifications."""
    if keys[0] == "history":
        return ("User", "Assistant")[keys[2]]
    if keys[0] not in ("messages", "conversations", "input", "output") or len(keys) == 1:
        names = {"tools": "Tools", "system": "System", "instructions": "System", "output": "Assistant"}
        return names.get(keys[0], "User")
    item = row[keys[0]][keys[1]]
    if isinstance(item.get("content"), list) and item["content"][0]["type"] == "tool_result":
        return "Tool"
    speaker = item.get("role") or item.get("from") or item["type"]
    if speaker in ("tool", "observation", "tool_response", "function_call_output"):
        return "Tool"
    return {"system": "System", "user": "User", "human": "User"}.get(speaker, "Assistant")


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (said("assistant", [{"type": "text", "text": "a"}, {"type": "audio"}]), r"\.content\[1\]\.type is 'audio'"),
        (said("assistant", [{"type": "text", "value": "a"}]), r"\.content\[0\]\.text is missing"),
        (
            said("assistant", "", tool_calls=[{"name": "depth", "params": {"a": 1}}]),
            r"\.tool_calls\[0\]\.params is not",
        ),
        (said("assistant", "", tool_calls=[{"name": "depth", "arguments": "{"}]), r"\.tool_calls\[0\]\.arguments: not"),
        (said("assistant", "", tool_calls=[{"function": {"name": ["f"]}}]), r"\.tool_calls\[0\]\.function\.name is \["),
        (said("assistant", "", tool_calls=[{"function": {"name": "f"}, "args": {"a": 1}}]), r"\.tool_calls\[0\]\.args"),
        (said("critic", "a"), r"\.role is 'critic'"),
        ({"type": "web_search_call"}, r"\.type is 'web_search_call'"),
        (said("user", "a", reasoning_content="b"), " has a call or reasoning"),
    ],
)
def test_what_does_not_parse_is_named_by_its_path(message, fault):
    with pytest.raises(BadRow, match=r"messages\[1\]" + fault):
        encode({"messages": [said("user", "a"), message]})


CALL = {"type": "function_call", "call_id": "7", "name": "depth", "arguments": "{}"}
CALLED = '<tool_call>{"name": "depth", "arguments": {}}</tool_call></s>'


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (
            [{"type": "reasoning", "text": "Hmm"}, said("assistant", "no", weight=0), said("assistant", "yes")],
            "Assistant:<think>\nHmm\n</think>\nno</s> Assistant:[yes</s>]",
        ),
        (
            [said("assistant", [{"type": "tool_use", "name": "depth", "input": {}}], tool_calls=[{"name": "depth"}])],
            f"Assistant:[{CALLED}]",
        ),
        (
            [CALL, said("assistant", "Wait"), {"type": "function_call_output", "call_id": 7, "output": []}, CALL],
            f"Assistant:[Wait{CALLED}] Tool:[] Assistant:[{CALLED}]",
        ),
        (
            [CALL, said("tool", [{"type": "cafe"}]), said("assistant", "<think>Hmm</think>yes", reasoning="Hmm")],
            f'Assistant:[{CALLED}] Tool:[{{"type": "cafe"}}] Assistant:[<think>\nHmm\n</think>\nyes</s>]',
        ),
        (
            [CALL, said("tool", [{"type": "text", "text": "4"}, {"type": "text", "text": "5"}]), CALL],
            f"Assistant:[{CALLED}] Tool:4\n5 Assistant:[{CALLED}]",
        ),
        ([said("assistant", CALLED[:-4], toolCalls=[{"name": "depth"}])], f"Assistant:[{CALLED}]"),
        (
            [CALL, CALL | {"name": "tide"}, said("tool", '[{"name": "tide"}, {"name": "depth"}]'), CALL],
            f"Assistant:[{CALLED[:-4]}{CALLED.replace('depth', 'tide')}] "
            f'Tool:{{"name": "depth"}} Tool:{{"name": "tide"}} Assistant:[{CALLED}]',
        ),
        ([said("assistant", f"```{CALLED[:-4]}```")], f"Assistant:[```{CALLED[:-4]}```</s>]"),
    ],
    ids=["unscored reasoning", "two forms", "text after a call", "JSON", "parts", "tags too", "named results", "code"],
)
def test_habits_of_logs(items, expected):
    (tokens,), _ = encode({"messages": [said("user", "a"), *items], "tools": [TOOL, {"name": "tide"}]})
    sections, scored = by_role(tokens)
    texts = [(role, text.removesuffix("\n\n")) for role, text in sections[2:]]
    assert " ".join(f"{role}:[{text}]" if text in scored else f"{role}:{text}" for role, text in texts) == expected


def test_hermes_tags_stay_as_written_where_no_tool_is_offered_or_the_template_shows_none():
    row, chat = hermes(*EXAMPLE), Chat(tiny.tokenizer())
    roles = {"human": "user", "gpt": "assistant"}
    messages = [said(roles.get(turn["from"], turn["from"]), turn["value"]) for turn in row["conversations"]]
    expected = chat.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert chat.tokenizer.decode(encode(row, chat)[0][0].ids) == expected
    talk = f"Write <tool_call>\n{as_json({})}\n</tool_call> to call."
    assert by_role(encode({"messages": [said("user", "How?"), said("assistant", talk)]})[0][0])[1] == talk + "</s>"


def test_carried_keys_are_listed_and_equal_faults_are_printed_once(shown, capsys):  # noqa: F811
    shown(responses(*EXAMPLE), chat_template="default")
    assert "keys not used: 'input[].id'" in (log := capsys.readouterr().err) and "'output[].status'" in log
    good, bad = ({"messages": [said("user", "a"), said(role, "yes")]} for role in ("assistant", "critic"))
    with pytest.raises(UsageError) as refusal:
        shown(good, *[bad] * 700, {"messages": [said("user", "a")]})
    assert str(refusal.value).count("critic") == 1 and "rows.jsonl:702: no assistant" in str(refusal.value)
    assert re.search(r"rows.jsonl:2: messages\[1\].role .* \(700 rows, such as .*jsonl:3, ", str(refusal.value))
