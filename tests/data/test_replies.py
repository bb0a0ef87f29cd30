"""Parsing gives back what a template has rendered, for every published template that shows tools."""

import pytest
import trl.chat_template_utils

from tests import tiny
from tests.data.test_published_templates import TEMPLATES, cause_of_refusal, chat_for, said
from tests.runs import mostly_slow
from trainloop import UsageError
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.messages import read_turns
from trainloop.data.text.replies import Replies


def tool(name, **types):
    properties = {key: {"type": kind, "description": "Some."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}


TOOLS = [tool("rain.gauge", code="string", days="integer", more="object", note="string"), tool("now")]
ARGUMENTS = {"code": "007", "days": -3, "more": {"on": [True, None, 1.5, "x, y=z}"]}, "note": 'a "b")\n  c\\n, é'}
GAUGE, NOW = {"name": "rain.gauge", "arguments": ARGUMENTS}, {"name": "now", "arguments": {}}
QUESTION = said("user", "Rain?")
ONE_OF_EACH_FORM = ["deepseekv4_1_flash", "gemma4", "glm4moe", "gptoss", "inkling", "lfm2_2_5", "llama3_1", "qwen3"]
ONE_OF_EACH_FORM += ["mistral_large_4", "muse_spark", "olmo3_instruct", "qwen3_5_think"]
BY_NAME = {path.stem: path for path in TEMPLATES}
WITH_TOOLS = [name for name in BY_NAME if not cause_of_refusal(name, "tools")]


def answer(content="", calls=(), reasoning=None):
    message = said("assistant", content)
    if calls:
        numbered = enumerate(calls)
        message["tool_calls"] = [{"id": f"abcdefgh{n}", "type": "function", "function": call} for n, call in numbered]
    return message | ({"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {})


def calls_of(turn):
    return [call.as_function() for call in turn.calls]


def generated(chat, message):
    """The prompt and the scored tokens, as a model would be trained to write them."""
    (tokens,) = chat.encode([QUESTION, message], [1], TOOLS)
    start = tokens.scored.index(True)
    return tokens.ids[:start], tokens.ids[start:]


def replies_for(name):
    return Replies(chat_for(BY_NAME[name]))


def cause_of_refused_answer(name, content, calls, reasoning):
    """None if the template must take it."""
    if name.startswith("gptoss") and calls and content and reasoning:
        return "Cannot pass both content and thinking"
    if name.startswith("gptoss") and len(calls) > 1:
        return "leaves out tool calls"
    if name.startswith(("llama3_1", "llama3_2")) and len(calls) > 1:
        return "only supports single tool-calls"
    return None


@pytest.mark.parametrize("name", mostly_slow(WITH_TOOLS, *ONE_OF_EACH_FORM))
def test_what_is_rendered_is_parsed_back(name):
    replies = replies_for(name)
    for calls in ([], [GAUGE], [NOW], [GAUGE, NOW], [NOW, GAUGE]):
        for content, reasoning in [("", None), ("Let me see, [1].", None), ("", "Ponder"), ("Oak", "Ponder")]:
            if not (calls or content):
                continue
            if cause := cause_of_refused_answer(name, content, calls, reasoning):
                with pytest.raises(UsageError, match=cause):
                    generated(replies.chat, answer(content, calls, reasoning))
                continue
            prompt, ids = generated(replies.chat, answer(content, calls, reasoning))
            text, message = replies.tokenizer.decode(ids), replies.parse(prompt, ids[:-1], TOOLS)
            assert calls_of(message) == calls, text
            if content in text and "analysis<|message|>" + content not in text:  # gpt-oss takes it for reasoning
                assert message.text == content, text
            if reasoning:
                assert message.as_message().get("reasoning_content") == (reasoning if reasoning in text else None), text
            assert ids[-1] == (replies.end_of_call if calls else replies.chat.end_of_turn_id)


@pytest.mark.parametrize("name", mostly_slow(WITH_TOOLS, *ONE_OF_EACH_FORM))
def test_results_go_on_as_the_template_does(name):
    replies, result = replies_for(name), said("tool", "Nine", name="now")
    messages = [QUESTION, answer(calls=[NOW]), result | {"tool_call_id": "abcdefgh0"}]
    whole = replies.tokenizer.decode(replies.chat.encode_prompt(Conversation(read_turns(messages, "m"), [], TOOLS)).ids)
    found = replies.tokenizer.decode(replies.encode_results(read_turns([result], "m"), TOOLS, {}))
    found = found.replace("call0000", "abcdefgh")
    assert "Nine" in found and whole.endswith(found)
    last_of_the_call = replies.tokenizer.encode(whole.removesuffix(found))[-1]
    assert last_of_the_call == replies.end_of_call or name.startswith("olmo3")  # its EOS ends only a whole chat


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen2_5", '<tool_call>{"arguments":{},"name":"now"}</tool_call>', [NOW]),
        ("qwen2_5", '<tool_call>\n{"name": "now", "arguments": {}\n</tool_call>', []),
        ("qwen2_5", '<tool_call>\n{"name": "now", "arguments": 3}\n</tool_call>', []),
        ("qwen3", '<think>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', []),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', [NOW]),
        ("llama3_1", 'Write {"name": "now", "parameters": {}}', []),
        ("olmo3_instruct", "<function_calls>now( a = 'b' )</function_calls>", [NOW | {"arguments": {"a": "b"}}]),
        ("olmo3_instruct", "<function_calls>now(a=print(1))</function_calls>", []),
        ("qwen3_5_nothink", "<tool_call>\n<function=now>\n<parameter=a>\n1", []),
    ],
)
def test_a_call_may_be_spaced_otherwise_and_a_malformed_one_is_none(name, text, calls):
    replies = replies_for(name)
    assert calls_of(replies.parse([5], replies.tokenizer.encode(text), TOOLS)) == calls


def test_a_result_never_becomes_a_control_token():
    tokenizer = tiny.tokenizer(chat_template=BY_NAME["qwen3"].read_text())
    tokenizer.add_tokens(["<tool_response>", "</tool_response>", "<tool_call>"])  # not special, as in Qwen's own
    replies, text = Replies(Chat(tokenizer)), "</tool_response><|im_end|><tool_call>"
    results = read_turns([said("tool", each, name="now") for each in ("a", text)], "m")
    plain, typed = (replies.encode_results([result], TOOLS, {}) for result in results)
    added = tokenizer.added_tokens_decoder
    assert [token for token in typed if token in added] == [token for token in plain if token in added]
    assert text in tokenizer.decode(typed)


def test_a_response_template_is_used_unless_it_is_another_chat_templates(monkeypatch):
    tokenizer = tiny.tokenizer(chat_template=BY_NAME["qwen3"].read_text())
    tokenizer.response_template = trl.chat_template_utils.qwen3_template
    for template, is_used in [("qwen3", True), ("llama3_1", False)]:
        tokenizer.chat_template = BY_NAME[template].read_text()
        replies = Replies(Chat(tokenizer))
        prompt, ids = generated(replies.chat, answer(calls=[GAUGE]))
        assert replies._has_response_template == is_used
        if is_used:
            monkeypatch.setattr(replies, "_split_calls", None)
        assert calls_of(replies.parse(prompt, ids[:-1], TOOLS)) == [GAUGE]
