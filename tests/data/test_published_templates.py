"""Every chat template that TRL ships gives the right tokens for each kind of chat, but for the refusals listed here.

`python -m tests.data.test_published_templates` prints the counts.
"""

import datetime
import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from tests import tiny
from tests.runs import mostly_slow
from trainloop import UsageError
from trainloop.config.groups import DataSettings
from trainloop.data.text.chat import FEW_TURNS, Chat
from trainloop.data.text.formats import recognise

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
DAY = datetime.datetime(2025, 3, 4)
CONTROL_TOKEN = re.compile(
    r"<\|[\w:-]+\|?>|<[\w:]+\|>|<\uff5c[^>]+>|</?(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>"
)
TOOL = {
    "type": "function",
    "function": {
        "name": "gauge",
        "description": "Reads a rain gauge.",
        "parameters": {
            "type": "object",
            "properties": {"valley": {"type": "string", "description": "Where."}},
            "required": ["valley"],
        },
    },
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "gauge", "arguments": {"valley": "Glenmore"}}}


def said(role, content, **further):
    return {"role": role, "content": content} | further


PLAIN = [said("user", "First ask"), said("assistant", "Oak"), said("user", "Second ask"), said("assistant", "Yew")]
CHATS = {
    "plain": {"messages": PLAIN},
    "system": {"messages": [said("system", "Speak softly"), *PLAIN]},
    "developer": {"messages": [said("developer", "Speak softly"), *PLAIN]},
    "reasoning": {
        "messages": [
            PLAIN[0],
            said("assistant", "Oak", reasoning_content="Ponder acorns"),
            PLAIN[2],
            said("assistant", "Yew", reasoning_content="Ponder berries"),
        ]
    },
    "inline reasoning": {"messages": [PLAIN[0], said("assistant", "<think>\nPonder acorns\n</think>\n\nOak")]},
    "tools": {
        "tools": [TOOL],
        "messages": [
            PLAIN[0],
            said("assistant", "", tool_calls=[CALL]),
            said("tool", "Nine millimetres", name="gauge", tool_call_id=CALL["id"]),
            said("assistant", "Oak"),
        ],
    },
    "long": {
        "messages": [
            message
            for number in range(FEW_TURNS + 2)
            for message in (said("user", f"Ask {number}."), said("assistant", f"Elm {number}."))
        ]
    },
}
PHRASES = re.compile(
    r"\w+ ask|Ask \d+\.|Elm \d+\.|Oak|Yew|Speak softly|Ponder \w+|Glenmore|Nine millimetres|Reads a rain gauge"
)

# For a kind of chat and the cause in the message, the templates that refuse it, each with its twin for training.
REFUSALS = {
    ("system", "System role not supported"): "gemma",
    ("system", "roles must alternate"): "mistral_v3",
    ("tools", "roles must alternate"): "cohere cohere2 gemma gemma3 mistral mistral_v3",
    ("tools", "Only user and assistant roles"): "llava_next",
    ("tools", "Unexpected role 'tool'"): "mistral_v2",
    ("tools", "leaves out the row's tools"): "deepseekv3 deepseekv3_v2 deepseekv3_v4 deepseekv3_v5 deepseekv3_v6",
    ("tools", "leaves out tool calls"): (
        "deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3 idefics2 idefics3 lfm2 lfm2_v3 llama3 llama3_1_v2 "
        "olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning "
        "qwen2 qwen2_5_vl qwen2_base smollm2 smollm3 smollm3_v2 smolvlm smolvlm_v2"
    ),
}


def cause_of_refusal(name, kind):
    """None if the template must take that kind of chat."""
    kind, name = kind.replace("developer", "system"), name.removesuffix("_training")
    return next((cause for (each, cause), names in REFUSALS.items() if each == kind and name in names.split()), None)


@cache
def chat_for(template):
    """With a tokenizer that has the control tokens which the template spells."""
    source = template.read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(chat_template=source)
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(source))), special_tokens=True)
    return Chat(tokenizer, date=DAY.date().isoformat())


def stretches(tokens):
    """For each run of labels, the ids before it and its own."""
    position = 0
    for is_scored, group in groupby(tokens.scored):
        length = len(list(group))
        if is_scored:
            yield tokens.ids[:position], tokens.ids[position : position + length]
        position += length


def prompts_at_inference(tokenizer, messages, tools):
    """By transformers alone, for each form in which a client may send these messages."""
    as_system = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    with_thinking = [message | {"thinking": message.get("reasoning_content")} for message in messages]
    as_text = {"function": {"name": "gauge", "arguments": '{"valley": "Glenmore"}'}}
    with_text = [
        message | {"tool_calls": [CALL | as_text]} if "tool_calls" in message else message for message in messages
    ]
    forms = [messages, as_system, with_thinking, with_text]
    in_parts = [[each | {"content": [{"type": "text", "text": each["content"]}]} for each in form] for form in forms]
    for form in forms + in_parts:
        try:
            yield tokenizer.apply_chat_template(form, tools=tools, add_generation_prompt=True)["input_ids"]
        except Exception:  # not a form that this template takes
            continue


class ThatDay(datetime.datetime):
    @classmethod
    def now(cls):
        return DAY


def verdict(template, kind):
    """One of right, warned and refused. Fails if it is wrong, or if it is not refused as listed."""
    row, chat = CHATS[kind], chat_for(template)
    _, conversation = recognise(row, DataSettings(train_path=[]))
    if cause := cause_of_refusal(template.stem, kind):
        with pytest.raises(UsageError, match=f"{cause}.*--chat-template"):
            chat.encode_conversation(conversation)
        return "refused"

    sequences = chat.encode_conversation(conversation)
    tokenizer, messages, tools = chat.tokenizer, row["messages"], row.get("tools")
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    answers = sorted((pair for tokens in sequences for pair in stretches(tokens)), key=lambda pair: len(pair[0]))
    assert len(answers) == len(turns)
    missing = set()
    for turn, (before, labels) in zip(turns, answers, strict=True):
        prompt, answer = tokenizer.decode(before), tokenizer.decode(labels)
        with pytest.MonkeyPatch.context() as patch:  # only now: trainloop has had to pin the day by itself
            patch.setattr(chat_template_utils, "datetime", ThatDay)
            assert before in prompts_at_inference(tokenizer, messages[:turn], tools), prompt
        context = [phrase for phrase in PHRASES.findall(str([messages[:turn], tools])) if "Ponder" not in phrase]
        own = PHRASES.findall(str(messages[turn]))
        missing |= {phrase for phrase in context if phrase not in prompt} | {p for p in own if p not in answer}
        assert set(PHRASES.findall(answer)) <= set(own) and len(PHRASES.findall(answer)) <= len(own), answer
        # It stops once, at its end, and leaves no reasoning block open or doubled.
        assert labels[-1] in tokenizer.added_tokens_decoder, answer
        assert not set(labels[:-1]) & set(chat.stop_ids), answer
        assert labels[-1] in chat.stop_ids or "tool_calls" in messages[turn], answer
        tags = re.findall("</?think>", PHRASES.split(prompt)[-1] + answer)
        assert tags in ([], ["</think>"], ["<think>", "</think>"]), prompt + answer

    notes = " ".join(sequences[0].notes)
    for phrase in missing:
        warning = {"Ponder": "lose their reasoning", "Reads": "have tools"}.get(phrase.split()[0])
        assert warning and warning in notes, f"{phrase} vanished"
    assert missing or "leaves out" not in notes, notes
    return "warned" if missing else "right"


QUICK = [template for template in TEMPLATES if not re.search(r"_training|_v\d+$", template.stem)]


@pytest.mark.parametrize("template", mostly_slow(TEMPLATES, *QUICK[::3]), ids=lambda path: path.stem)
def test_each_kind_of_chat_is_right_or_refused_as_listed(template):
    for kind in CHATS:
        may_lose_reasoning = "reasoning" in kind and template.stem != "qwen3"
        assert verdict(template, kind) != "warned" or may_lose_reasoning, kind


def test_the_listed_templates_exist():
    listed = {"qwen3", *" ".join(REFUSALS.values()).split()}
    only_in_later_trl = {"smollm3", "smollm3_v2"}
    assert listed - only_in_later_trl <= {template.stem for template in TEMPLATES}


if __name__ == "__main__":
    print(len(TEMPLATES), "templates")
    for kind in CHATS:
        print(kind, dict(Counter(verdict(template, kind) for template in TEMPLATES)))
