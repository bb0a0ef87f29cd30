import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.data.test_cache import encoded
from tests.data.test_labels import labels
from trainloop import BadRow
from trainloop.config.flags import config_from_dict
from trainloop.data.text.chat import Chat
from trainloop.data.text.tokens import PlainText
from trainloop.tasks.lm import LanguageModelling

OPEN = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
CLOSE = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
LAST_TURN_THINKS = (
    OPEN
    + "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
CALLS = (
    "{{ tools | tojson if tools }}"
    + OPEN
    + "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}ARGUMENTS{% endfor %}"
)


def chat(*contents, **last):
    messages = [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


@pytest.fixture
def task(runs, tmp_path):
    def make(template=None, prompt="", **settings):
        if template:
            (tmp_path / "own.jinja").write_text(template + CLOSE.replace("PROMPT", prompt))
            settings["chat_template"] = tmp_path / "own.jinja"
        return LanguageModelling(config_from_dict(runs.settings(**settings)))

    return make


def scored(lm, row):
    return labels(lm.tokenizer, *lm.encode(row).sequences)


def text(lm, row):
    return [lm.tokenizer.decode(sequence.ids) for sequence in lm.encode(row).sequences]


def test_alpaca_sharegpt_and_openai_rows_are_one_conversation(runs, capsys):
    rows = {
        "OpenAI messages": {
            "messages": [
                {"role": "system", "content": "one"},
                *chat("a\n\ncat", [{"type": "text", "text": "no"}])["messages"],
            ]
        },
        "ShareGPT": {
            "system": "one",
            "conversations": [{"from": "human", "value": "a\n\ncat"}, {"from": "gpt", "value": "no"}],
        },
        "Alpaca": {"system": "one", "instruction": "a", "input": "cat", "output": "no", "text": "ignored"},
    }
    results = []
    for name, row in rows.items():
        results.append(encoded(runs, train_path=runs.file(f"{name}.jsonl", [row])))
        assert f"1 rows ({name})" in capsys.readouterr().err
    assert results[0] == results[1] == results[2]


def test_the_last_turn_only_and_a_flag_per_message(task):
    assert scored(task(train_on="last_turn"), chat("a", "yes", "b", "no")) == "no<|im_end|>"
    for flag in ({"train": False}, {"weight": 0}):
        assert scored(task(), chat("a", "yes", "b", "no", **flag)) == "yes<|im_end|>"
    pair = {"prompt": chat("a", "yes", "b")["messages"], "completion": [{"role": "assistant", "content": "no"}]}
    assert scored(task(), pair) == "no<|im_end|>"


def test_a_template_that_drops_old_reasoning_still_trains_every_turn_with_its_own(task):
    row = chat("the cat", "yes", "the dog", "no", reasoning_content="two")
    row["messages"][1]["reasoning"] = "one"
    lm = task(LAST_TURN_THINKS)
    assert scored(lm, row) == "<think>one</think>yes<|im_end|><think>two</think>no<|im_end|>"
    assert "one" not in text(lm, row)[1] and "split by turn" in lm.encode(row).notes[0]
    assert "lose their reasoning" in task().encode(row).notes[0]


@pytest.mark.parametrize(
    "template", [LAST_TURN_THINKS, OPEN + "{{ m.content }}"], ids=["rendered", "only in the prompt"]
)
def test_an_empty_reasoning_block_from_the_generation_prompt_is_context_not_a_label(task, template):
    lm = task(template, prompt="<think></think>")
    assert scored(lm, chat("a", "<b> yes")) == "<b> yes<|im_end|>"
    assert text(lm, chat("a", "yes"))[0].endswith("assistant\n<think></think>yes<|im_end|>")


def call(arguments):
    return chat("a", None, tool_calls=[{"type": "function", "function": {"name": "look_up", "arguments": arguments}}])


@pytest.mark.parametrize(
    "printed", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}", "{{ '' + c.function.arguments }}"]
)
def test_arguments_as_an_object_or_a_string_render_alike(task, printed):
    lm = task(CALLS.replace("ARGUMENTS", printed))
    sharegpt = [
        {"from": "human", "value": "a"},
        {"from": "function_call", "value": '{"name": "look_up", "arguments": {"a": "é"}}'},
    ]
    for row in (call({"a": "é"}), call('{"a":"\\u00e9"}'), {"conversations": sharegpt}):
        assert scored(lm, row) == 'look_up{"a": "é"}<|im_end|>'


def test_no_row_gains_another_rows_keys(runs, tmp_path):
    (tmp_path / "own.jinja").write_text(CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}") + CLOSE)
    arguments = [{"a": 1}, {"b": None}, {"c": [2]}]
    rows = [call(each) | {"tools": [{"name": "look_up", "parameters": each}]} for each in arguments]
    for each, (sequence,) in zip(
        arguments,
        encoded(runs, train_path=runs.file("a.jsonl", rows), chat_template=tmp_path / "own.jinja"),
        strict=True,
    ):
        assert tiny.tokenizer().decode(sequence.ids).count(json.dumps(each)) == 2


def test_a_template_that_would_lose_a_tool_call_is_refused(task):
    with pytest.raises(BadRow, match="leaves out tool calls"):
        task().encode(call({}))


def test_a_base_model_gets_a_plain_template_with_one_bos(task, model_folder):
    lm = task(model_name=model_folder(chat_template=None, adds_bos=True))
    assert text(lm, chat("a", "yes")) == ["<s>### User\na\n\n### Assistant\nyes</s>"]
    assert scored(lm, call({"a": 1})) == '<tool_call>{"name": "look_up", "arguments": {"a": 1}}</tool_call></s>'


phrases = st.lists(st.sampled_from([*tiny.WORDS, "é", "😀", "\n", " ", "<"]), min_size=1, max_size=6).map("".join)
TOKENIZERS = [tiny.tokenizer(), tiny.tokenizer(adds_bos=True, chat_template=None)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(phrases, phrases, st.booleans()), min_size=1, max_size=4), st.sampled_from(TOKENIZERS))
def test_labels_are_exactly_the_chosen_answers_and_their_end_tokens(exchanges, tokenizer):
    messages = chat(*(content for exchange in exchanges for content in exchange[:2]))["messages"]
    turns = [2 * index + 1 for index, (*_, chosen) in enumerate(exchanges) if chosen]
    template = Chat(tokenizer)
    expected = "".join(messages[turn]["content"] + template.end_of_turn for turn in turns)
    assert labels(tokenizer, *template.encode(messages, turns)) == expected


@settings(derandomize=True, deadline=None)
@given(phrases, phrases)
def test_no_completion_text_is_left_unlabelled_and_at_most_one_token_of_the_prompt_is_labelled(prompt, completion):
    tokenizer = TOKENIZERS[1]
    tokens = PlainText(tokenizer).encode(prompt, completion)
    assert tokens.ids == [*tokenizer.encode(prompt + completion), tokenizer.eos_token_id]
    assert labels(tokenizer, tokens).endswith(completion + "</s>")
    assert len(tokenizer.decode(tokens.ids[tokens.scored.index(True) + 1 :])) <= len(completion + "</s>") + 3
