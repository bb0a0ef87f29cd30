"""Which tokens are scored."""

import pytest
import transformers

from tests import tiny
from trainloop import Tokens, UsageError
from trainloop.config.flags import config_from_dict
from trainloop.data.text.chat import Chat
from trainloop.data.text.tokens import PlainText, tokenize_spans
from trainloop.errors import DropRow
from trainloop.models.fast.batch import padded_batch
from trainloop.tasks.lm import LanguageModelling

EXCHANGES = [
    {"role": "system", "content": "one"},
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "sat"},
    {"role": "user", "content": "sat"},
    {"role": "assistant", "content": "the dog"},
]


def labels(tokenizer, *sequences):
    return "".join(
        tokenizer.decode([token for token, scored in zip(s.ids, s.scored, strict=True) if scored]) for s in sequences
    )


@pytest.fixture
def task(runs):
    return lambda **settings: LanguageModelling(config_from_dict(runs.settings(**settings)))


def test_the_three_formats(task):
    lm = task()
    for row, expected in [
        ({"text": "a cat sat"}, " cat sat</s>"),
        ({"input": "a cat sat</s>"}, " cat sat</s>"),
        ({"prompt": "a cat", "completion": " sat"}, " sat</s>"),
        ({"messages": EXCHANGES}, "sat<|im_end|>the dog<|im_end|>"),
    ]:
        example = lm.encode(row)
        assert labels(lm.tokenizer, *example.sequences) == expected
        assert example.units == len(lm.tokenizer.encode(expected))


def test_eos_is_a_label_and_padding_is_not_although_they_share_an_id():
    tokenizer = tiny.tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    short, long = (PlainText(tokenizer).encode("a", text) for text in (" cat", " cat sat on the mat"))
    batch = padded_batch([short, long])
    assert batch.targets.tolist() == short.ids[1:] + long.ids[1:]
    assert batch.targets.tolist().count(tokenizer.eos_token_id) == 2


def test_exactly_one_bos():
    tokenizer = tiny.tokenizer(adds_bos=True, chat_template="{{ bos_token }}" + tiny.CHATML)
    (chat,) = Chat(tokenizer).encode(EXCHANGES, [2, 4])
    assert chat.ids == tokenizer.apply_chat_template(EXCHANGES)["input_ids"][: len(chat)]
    for tokens in (chat, PlainText(tokenizer).encode("", "a cat"), PlainText(tokenizer).encode("", "<s>a cat")):
        assert tokens.ids[0] == 0 and tokens.ids.count(0) == 1
    assert labels(tokenizer, PlainText(tokenizer).encode("", "a cat")) == "a cat</s>"


def test_a_token_across_the_seam_is_scored():
    tokenizer = tiny.tokenizer()
    tokens = PlainText(tokenizer).encode("Answer: ", "yes")
    assert tokens.ids[:-1] == tokenizer.encode("Answer: yes")
    assert labels(tokenizer, tokens) == " yes</s>"


def test_a_tokenizer_without_offsets_gives_the_same_labels():
    tokenizer = transformers.ByT5Tokenizer()
    assert not tokenizer.is_fast
    assert labels(tokenizer, Tokens(*tokenize_spans(tokenizer, "one two three", [(2, 5), (8, 13)]))) == "e tthree"


def test_a_template_without_an_end_token_gets_the_eos():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    tokenizer = tiny.tokenizer(chat_template=template)
    assert labels(tokenizer, *Chat(tokenizer).encode(EXCHANGES, [2, 4])) == "sat</s>the dog</s>"


def test_a_template_that_closes_the_whole_conversation_still_gives_one_sequence():
    tokenizer = tiny.tokenizer(chat_template=tiny.CHATML + "{% if not add_generation_prompt %}</s>{% endif %}")
    (sequence,) = Chat(tokenizer).encode(EXCHANGES, [2, 4])
    assert labels(tokenizer, sequence) == "sat<|im_end|>the dog<|im_end|>"


def test_a_template_that_drops_the_answer_is_refused():
    with pytest.raises(UsageError, match="leaves out the assistant"):
        Chat(tiny.tokenizer(chat_template="{{ messages[0].content }}"))


def test_a_cut_answer_gets_no_eos_and_a_row_without_labels_is_dropped(task):
    lm = task(ctx_len=16)
    cut = lm.encode({"prompt": "a", "completion": " cat" * 40})
    assert "cut" in cut.notes[0] and cut.tokens == 16 and lm.tokenizer.eos_token_id not in cut.sequences[0].ids
    with pytest.raises(DropRow):
        lm.encode({"prompt": " cat" * 40, "completion": " yes"})


def test_dropped_rows_are_counted_and_none_left_is_an_error(runs, capsys):
    long = {"prompt": " cat" * 40, "completion": " yes"}
    runs.train(train_path=runs.file("some.jsonl", [long, *[{"text": "a cat"}] * 2]), test_path=None, ctx_len=16)
    assert "1 dropped" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"no usable rows: 3 dropped .*--ctx-len 16"):
        runs.train("none", train_path=runs.file("all.jsonl", [long] * 3), ctx_len=16)
