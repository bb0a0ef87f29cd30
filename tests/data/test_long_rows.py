import json
import math

import pytest

from tests import tiny
from tests.data.test_cache import encoded
from tests.data.test_labels import labels
from tests.data.test_nothing_vanishes import said
from tests.runs import ROOT
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import Surroundings, resolve
from trainloop.data.example import Tokens
from trainloop.data.text.chat import Chat
from trainloop.data.text.tokens import tokenize_spans

DOCUMENT = {"text": " ".join(row["completion"] for row in tiny.rows(9)) + " é😀"}


def label_ids(examples):
    pairs = [pair for example in examples for each in example for pair in zip(each.ids, each.scored, strict=True)]
    return [token for token, scored in pairs if scored]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_pieces_hold_every_label_of_a_text_once(runs, model_folder, adds_bos):
    runs.common |= {"train_path": runs.file("a.jsonl", [DOCUMENT]), "model_name": model_folder(adds_bos=adds_bos)}
    pieces = encoded(runs, ctx_len=16)
    tokenizer = tiny.tokenizer(adds_bos)
    assert label_ids(pieces) == [*tokenizer.encode(DOCUMENT["text"])[1:], tokenizer.eos_token_id]
    assert {len(piece) for (piece,) in pieces[:-1]} == {16}
    assert all(piece.ids[0] == tokenizer.bos_token_id for (piece,) in pieces) == adds_bos


def test_a_chat_is_split_between_turns_behind_its_system_prompt(runs):
    exchanges = [[said("user", f"ask {n}"), said("assistant", f"yes {n}" + " cat" * (n % 5))] for n in range(40)]
    row = {"system": "Rule", "messages": [message for exchange in exchanges for message in exchange]}
    pieces = [
        piece for (piece,) in encoded(runs, train_path=runs.file("a.jsonl", [row]), ctx_len=99, long_rows="split")
    ]
    tokenizer = tiny.tokenizer()
    assert labels(tokenizer, *pieces) == "".join(answer["content"] + "<|im_end|>" for _, answer in exchanges)
    assert 5 < len(pieces) < 30 and max(map(len, pieces)) <= 99
    opening = "<|im_start|>system\nRule<|im_end|>\n<|im_start|>user\nask"
    assert all(tokenizer.decode(piece.ids).startswith(opening) for piece in pieces)


def test_splitting_never_parts_an_answer_from_its_prompt(runs):
    def trained(*rows, **settings):
        path = runs.file("a.jsonl", [*rows, {"prompt": "a", "completion": " no"}])
        examples = encoded(runs, train_path=path, long_rows="split", ctx_len=40, **settings)
        return [labels(tiny.tokenizer(), *example) for example in examples[:-1]]

    document, follow_up = said("user", " dog" * 50), [said("user", "red"), said("assistant", "yes")]
    long_prompts = [
        {"prompt": " dog" * 50, "completion": "yes"},
        {"messages": [document, said("assistant", "one"), *follow_up]},
        {"prompt": [document, said("assistant", "one"), follow_up[0]], "completion": "yes"},
    ]
    assert trained(*long_prompts) == []
    assert trained({"prompt": " red" * 10, "completion": " cat" * 50}) == [" cat" * 30]


def test_a_resumed_run_keeps_the_cuts_that_it_began_with(runs):
    def resumed(saved, **settings):
        return resolve(config_from_dict(runs.settings(**settings)), Surroundings(), saved)

    manifest = json.loads(
        (ROOT / "tests/released/f0214ef/lm/interrupted/checkpoints/step-000002/manifest.json").read_text()
    )
    earlier = manifest["settings"]
    assert resumed({"max_prompt_length": 512}, task="dpo").max_prompt_length == 512
    assert resumed({"max_prompt_length": 512}, task="dpo", max_prompt_length=9).max_prompt_length == 9
    assert resumed({}, task="dpo").max_prompt_length is None
    assert (resumed(earlier).long_rows, resumed({}).long_rows) == ("cut", "auto")


def test_cutting_warns_with_the_share_and_the_flag_and_dropping_counts(runs, capsys):
    runs.common["train_path"] = runs.file("a.jsonl", [DOCUMENT, {"text": "a cat"}])
    whole = len(label_ids(encoded(runs)))
    kept = len(label_ids(encoded(runs, ctx_len=40, long_rows="cut")))
    assert f"{1 - kept / whole:.0%} of the labels lie beyond --ctx-len" in capsys.readouterr().err
    encoded(runs, ctx_len=whole - 5, long_rows="cut")
    log = capsys.readouterr().err
    assert "1 rows are cut" in log and "--long-rows" not in log
    assert len(encoded(runs, ctx_len=40, long_rows="drop")) == 1
    assert "1 dropped because it is longer" in capsys.readouterr().err


def test_the_pieces_of_a_row_are_held_out_together(runs, capsys, command):
    rows = [{"text": f" {word}" * 50} for word in tiny.WORDS[:6]]
    run = runs.train(train_path=runs.file("a.jsonl", rows), test_path=None, test_size=0.3, ctx_len=16)
    assert "also occur in training" not in capsys.readouterr().err
    held_out = [json.loads(line) for line in (run.path / "held_out.jsonl").read_text().splitlines()]
    assert len(held_out) == 2 and all(row in rows for row in held_out)
    labels = sum(len(tiny.tokenizer().encode(row["text"])) for row in held_out)
    assert run.events("eval")[-1]["eval_tokens"] == labels
    assert (
        json.loads(command("evaluate", run.path, "--test-path", run.path / "held_out.jsonl"))["eval_tokens"] == labels
    )


def test_one_long_text_is_held_out_in_pieces(runs):
    run = runs.train(train_path=runs.file("a.jsonl", [DOCUMENT]), test_path=None, test_size=0.3, ctx_len=16)
    tokens, scored = sum(run.column("tokens")), run.events("eval")[-1]["eval_tokens"]
    trained = tokens - math.ceil(tokens / 16)  # the first token of a piece is no label
    assert scored and trained + scored == len(tiny.tokenizer().encode(DOCUMENT["text"]))


def test_by_default_a_chat_and_a_prompt_with_its_completion_are_cut(runs):
    chat = {"messages": [said("user", "a"), said("assistant", "yes")] * 20}
    runs.common["train_path"] = runs.file("a.jsonl", [chat, {"prompt": "a", "completion": " cat" * 90}])
    assert [len(sequence) for (sequence,) in encoded(runs, ctx_len=40)] == [
        len(sequence) for (sequence,) in encoded(runs, ctx_len=40, long_rows="cut")
    ]


def test_windows_give_the_tokens_of_the_whole_text(monkeypatch):
    monkeypatch.setattr("trainloop.data.text.tokens.CHARACTERS_PER_WINDOW", 200)
    monkeypatch.setattr("trainloop.data.text.tokens.WINDOW_MARGIN", 30)
    tokenizer, text = tiny.tokenizer(), DOCUMENT["text"] * 5 + "😀" * 300
    tokens = Tokens(*tokenize_spans(tokenizer, text, [(len(text) - 300, len(text))]))
    assert tokens.ids == tokenizer.encode(text) and labels(tokenizer, tokens) == "😀" * 300


def test_ten_times_the_turns_render_ten_times_the_messages():
    def rendered_messages(exchanges):
        tokenizer, counts = tiny.tokenizer(), []
        render = tokenizer.apply_chat_template
        tokenizer.apply_chat_template = lambda chat, **options: counts.append(len(chat)) or render(chat, **options)
        messages = [said("user", "a"), said("assistant", "yes")] * exchanges
        (tokens,) = Chat(tokenizer).encode(messages, list(range(1, len(messages), 2)))
        assert labels(tokenizer, tokens) == "yes<|im_end|>" * exchanges
        return sum(counts)

    assert rendered_messages(300) < 11 * rendered_messages(30)
