"""A test set tests something: it shares no input with training, and a part of it is a fair sample."""

import json
import random
import shutil
from collections import Counter

import pytest

from tests import tiny
from tests.runs import ROOT, planned
from tests.tasks import rows as task_rows
from tests.tasks.rows import said, set_up
from trainloop.config.files import TRAINING_INPUTS
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import Surroundings, resolve
from trainloop.data.inputs import in_plain_form
from trainloop.data.seen import training_inputs
from trainloop.errors import UsageError

SPELLINGS = ["the cat {} sat", "The Cat {} sat.", " the  cat {}\nsat ?!", "THE CAT {} SAT…"]


def sides(runs, *files, **settings):
    """The numbers of each file's rows that train, and of those that are scored."""
    paths = [runs.file(f"set{index}.jsonl", rows) for index, rows in enumerate(files)]
    settings = {"train_path": paths, "test_path": None, "test_size": 0.25} | settings
    config = config_from_dict(runs.settings(**settings))
    _, data = planned(config)
    tests = [examples.parts[0].column("row")[: config.data.max_test_rows].tolist() for examples in data.tests.values()]
    return [part.column("row").tolist() for part in data.train.parts], tests


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("Où est-il ?", "OU\u0300 EST-IL", True),
        ("Q: why?\nA:", "q: why\n\na:", True),
        ("你好。", "你好", True),
        ("a + b", "a+b", True),
        ("2+3", "2-3", False),
        ("1.5", "15", False),
        ("ＡＢ１", "ab1", True),  # noqa: RUF001
        ("2³", "23", False),
        ("x[1:]", "x[1]", False),
        ("1 2", "12", False),
        ("a != b", "a = b", False),
        ("?", "!", False),
    ],
)
def test_inputs_are_alike_but_for_case_spacing_and_closing_punctuation(first, second, are_alike):
    assert (in_plain_form(first) == in_plain_form(second)) == are_alike


def test_long_runs_of_punctuation_and_spaces_take_no_longer_than_other_text():
    assert in_plain_form("." * 10**6 + "x1" + " " * 10**6 + "y") == "." * 10**6 + "x1y"


ROW_MAKERS = {
    "text": ("lm", lambda text, other: {"text": text}),
    "completion": ("lm", lambda text, other: {"prompt": text, "completion": other}),
    "chat": ("lm", lambda text, other: {"messages": said("user", text) + said("assistant", other)}),
    "own task": (
        f"{ROOT}/examples/weighted_task.py:Weighted",
        lambda text, other: {"prompt": text, "completion": other},
    ),
    "dpo": ("dpo", lambda text, other: {"prompt": said("user", text), "chosen": other, "rejected": "no"}),
    "reward": ("reward", lambda text, other: {"prompt": text, "chosen": other, "rejected": "no"}),
    "grpo": ("grpo", lambda text, other: {"prompt": text, "level": len(other)}),
    "classification": ("classification", lambda text, other: {"text": text, "label": len(other) % 2}),
    "context": ("context-to-lora", lambda text, other: {"context": text, "prompts": [other], "responses": ["a"]}),
    "source": ("translation", lambda text, other: {"src_segm": text, "tgt_segm": other}),
    "target": ("translation", lambda text, other: {"src_segm": other, "tgt_segm": text}),
}


@pytest.mark.parametrize("kind", ROW_MAKERS)
def test_copies_of_an_input_stay_on_one_side(runs, kind):
    task, make = ROW_MAKERS[kind]
    runs.common["task"] = task
    if task in task_rows.TASKS:
        set_up(runs, task)
    languages = {"task": "translate", "src_lang": "one", "tgt_lang": "two"} if task == "translation" else {}
    texts = [spelling.format(number) for spelling in SPELLINGS for number in range(12)]
    rows = [make(text, f" red {index**2}") | languages for index, text in enumerate(texts)]
    (train,), (test,) = sides(runs, rows)
    assert len(test) == 12 and not {row % 12 for row in train} & {row % 12 for row in test}


def test_a_chat_stays_with_those_that_it_continues_and_not_with_all_that_open_alike(runs):
    rows = []
    for number in range(12):
        messages = said("user", "Hello") + said("assistant", "yes")
        for turn in range(3):
            messages = messages + said("user", f"cat {number}") + said("assistant", f"dog {turn}")
            rows.append({"messages": messages})
    (train,), (test,) = sides(runs, rows)
    assert len(test) == 9 and not {row // 3 for row in train} & {row // 3 for row in test}


def test_an_input_stays_on_one_side_across_data_sets(runs):
    first, second = ([{"prompt": f"cat {n}", "completion": answer} for n in range(20)] for answer in (" yes", " no"))
    train, tests = sides(runs, first, second[::-1])
    assert len(tests[0]) == 5 and sorted(19 - row for row in tests[1]) == tests[0]
    assert [len(rows) for rows in train] == [15, 15]


def test_classes_keep_their_shares_and_a_huge_group_trains(runs):
    set_up(runs, "classification")
    rows = [{"text": "same", "label": "red"}] * 60
    rows += [{"text": f"cat {index // 2}", "label": "red" if index < 100 else "blue"} for index in range(140)]
    for seed in range(5):
        _, (test,) = sides(runs, rows, test_size=0.2, seed=seed)
        assert min(test) >= 60 and Counter(rows[row]["label"] for row in test) == {"red": 32, "blue": 8}


def test_one_prompt_for_all_rows_is_split_by_row_and_said_to_be_seen(runs, capsys):
    _, (test,) = sides(runs, [{"prompt": "a cat", "completion": f" {number}"} for number in range(20)])
    assert len(test) == 5 and "5 scored rows are training rows" in capsys.readouterr().err


def test_copies_behind_one_prompt_stay_on_one_side(runs):
    (train,), (test,) = sides(runs, [{"prompt": "a cat", "completion": f" {number % 8}"} for number in range(32)])
    assert len(test) == 8 and not {row % 8 for row in train} & {row % 8 for row in test}


def test_a_share_that_the_groups_miss_widely_is_named(runs, capsys):
    sides(runs, [{"prompt": f"cat {number % 2}", "completion": f" {number}"} for number in range(40)], test_size=0.1)
    assert "20 rows are held out instead of 4" in capsys.readouterr().err


def test_a_run_of_an_earlier_version_resumes_with_its_split_and_its_first_rows(runs):
    rows = [{"prompt": f"cat {index % 10}", "completion": " yes"} for index in range(40)]
    config = resolve(config_from_dict(runs.settings()), Surroundings(), {"seed": 42})
    kept = {name: getattr(config.data, name) for name in ("split_by", "keep_seen_test_rows", "test_sample")}
    _, (test,) = sides(runs, rows, max_test_rows=6, **kept)
    assert test == [4, 6, 12, 15, 16, 19]  # as f0214ef chose them


def test_the_sample_is_spread_over_the_file_and_held_out_rows_are_scored_again_alike(runs, command):
    rows = [{"prompt": f"cat {number}", "completion": f" {tiny.WORDS[number % 9]}"} for number in range(200)]
    _, (test,) = sides(runs, rows, test_size=0.5, max_test_rows=12)
    assert len(test) == 12 and min(test) < 60 and max(test) > 140

    run = runs.train(
        train_path=runs.file("a.jsonl", rows), test_path=None, test_size=0.5, max_test_rows=12, max_steps=1
    )
    assert json.loads(command("evaluate", run.path))["eval_loss"] == pytest.approx(run.summary["eval_loss"])


def test_pools_of_edges_do_not_follow_a_sorted_file(runs, command, tmp_path):
    generator = random.Random(0)
    # Next to each other, a query's edges have equal keys, which are masked: a pool of those alone is always right.
    rows = [{"q_text": f"{task_rows.text(generator)} {index}", "k_text": f"cat {index // 4}"} for index in range(64)]
    flags = ["evaluate", runs.common["model_name"], "--task", "link-prediction", "--pool-size", 4]
    flags += ["--test-path", runs.file("sorted.jsonl", rows)]
    (tmp_path / "first.yaml").write_text("test_sample: first")  # as an early run has it
    assert json.loads(command(*flags, "--config", tmp_path / "first.yaml"))["mrr"] == 1
    assert json.loads(command(*flags))["mrr"] < 0.75


def test_duplicates_are_dropped_on_request_but_not_other_answers(runs):
    rows = [{"prompt": "a", "completion": answer} for answer in (" yes", " no", " yes", " red")]
    assert sides(runs, rows, rows[2:] + tiny.rows(1), test_size=None, drop_duplicates=True)[0] == [[0, 1, 3], [2]]


@pytest.mark.no_shortcuts
def test_seen_rows_are_left_out_of_every_score_and_counted_beside_it(runs, command, capsys, tmp_path):
    train = [{"prompt": f"the cat {number}", "completion": " yes"} for number in range(8)]
    new = [{"prompt": f"the dog {number}", "completion": " no no"} for number in range(5)]
    seen = [{"prompt": f"The cat {number}?", "completion": " red"} for number in range(3)]
    mixed = runs.file("mixed.jsonl", seen + new)
    run = runs.train(train_path=runs.file("train.jsonl", train), test_path=mixed)
    assert "training_rows_left_out 3" in capsys.readouterr().err and run.summary["training_rows_left_out"] == 3
    assert "training_rows_left_out: 3" in (run.model / "README.md").read_text()
    assert "3 test rows also occur in training" in (run.path / "report.html").read_text()

    def evaluated(model, *flags):
        return json.loads(command("evaluate", model, *flags))

    clean = evaluated(run.path, "--test-path", runs.file("new.jsonl", new))
    assert run.summary["eval_loss"] == pytest.approx(clean["eval_loss"])
    for model in (run.path, run.model, run.path / "checkpoints" / "step-000002"):
        assert evaluated(model) == pytest.approx(clean | {"training_rows_left_out": 3})
    assert evaluated(run.path, "--system-prompt", "Hello")["training_rows_left_out"] == 3
    whole = evaluated(run.path, "--keep-seen-test-rows")
    assert whole["training_rows_scored"] == 3 and whole["eval_tokens"] > clean["eval_tokens"]

    shipped = shutil.copytree(run.model, tmp_path / "shipped")
    assert evaluated(shipped, "--test-path", mixed)["eval_tokens"] == whole["eval_tokens"]
    assert (run.path / TRAINING_INPUTS).exists() and not (shipped / TRAINING_INPUTS).exists()


def test_a_resume_on_other_rows_remembers_both_and_a_new_run_forgets(runs, command):
    first, second = (runs.file(f"{word}.jsonl", [{"text": f"{word} {n}"} for n in range(4)]) for word in ("cat", "dog"))
    runs.train(train_path=first, test_path=None)
    run = runs.train(train_path=second, test_path=None, num_epochs=2, resume=True, allow_changes=True)
    assert json.loads(command("evaluate", run.path, "--test-path", first))["training_rows_scored"] == 4
    runs.train(train_path=second, test_path=None, overwrite=True)
    assert "training_rows_scored" not in json.loads(command("evaluate", run.path, "--test-path", first))


def exchanges(*texts):
    return {"messages": [said(("user", "assistant")[index % 2], text)[0] for index, text in enumerate(texts)]}


def greeted(count, word):
    return [exchanges(f"Hello {number % 12}", "yes", f"{word} {number}", "no") for number in range(count)]


def test_a_greeting_makes_no_chat_seen_however_rare_it_is(runs):
    lone_greeting, trained = exchanges("Hello 3", "yes"), greeted(2, "cat")[1]
    tests = runs.file("test.jsonl", [lone_greeting, trained, *greeted(24, "dog")])
    assert sides(runs, greeted(24, "cat"), test_size=None, test_path=tests)[1] == [list(range(2, 26))]


def test_the_split_does_not_follow_greetings_and_holds_out_none_alone(runs):
    lone_greetings = [exchanges(f"Hello {number}", "yes") for number in range(12)]
    _, (test,) = sides(runs, greeted(108, "cat") + lone_greetings)
    assert len(test) == 30 and max(test) < 108 and len({row % 12 for row in test}) > 9


def test_rows_are_known_however_their_text_is_parted_and_their_system_prompt_is_given(runs):
    def seen_after(rows, tests, **settings):
        files = {"train_path": runs.file("a.jsonl", rows), "test_path": None}
        inputs = training_inputs(planned(config_from_dict(runs.settings(**files)))[1].train.parts)
        files = {"train_path": runs.file("b.jsonl", tests[-1:]), "test_path": runs.file("c.jsonl", tests)}
        _, data = planned(config_from_dict(runs.settings(**files, **settings)), inputs)
        return data.tests["c"].parts[0].seen_left_out - 1

    pairs = [{"chosen": f"{word} sat the red", "rejected": f"{word} sat the no"} for word in ("cat", "dog", "tree")]
    assert seen_after([{"prompt": "cat sat", "completion": " the red"}], pairs, task="dpo") == 1
    chats = [exchanges(word, "sat.", "why?", "no") for word in ("cat", "dog", "tree")]
    with_system = {"messages": said("system", "Be brief.") + chats[0]["messages"]}
    assert seen_after([with_system], chats, system_prompt="Be brief.") == 1


def test_an_answer_that_was_only_shown_is_not_seen(runs):
    train = [exchanges("cat", "sat", "dog", "ran")]
    tests = runs.file("test.jsonl", [exchanges("cat", "sat"), exchanges("tree", "sat")])
    assert sides(runs, train, test_size=None, test_path=tests)[1] == [[1]]
    assert sides(runs, train, test_size=None, test_path=tests, train_on="last_turn")[1] == [[0, 1]]


def test_a_stored_run_keeps_the_split_that_followed_its_greetings(runs):
    settings = runs.settings(test_path=None, test_size=0.25, split_by="input")
    saved = {"split_by": "input", "keep_seen_test_rows": False, "test_size": 0.25}
    for _ in range(2):
        config = resolve(config_from_dict(settings), Surroundings(), saved)
        saved = config.run_shaping_settings()
    _, (test,) = sides(runs, greeted(108, "cat"), split_by=config.split_by)
    assert len(test) == 27 and {row % 12 for row in test} == {0, 9, 10}  # as 8bd1146 chose them


PAIR_MAKERS = {
    "embedding": lambda first, second: {"query": first, "positive": second},
    "link-prediction": lambda first, second: {"q_text": first, "k_text": second},
    "classification": lambda first, second: {"text": first, "other": second, "label": int(first[-1]) % 2},
    "translation": lambda first, second: (
        {"src_segm": first, "tgt_segm": second} | {"task": "translate", "src_lang": "one", "tgt_lang": "two"}
    ),
}


@pytest.mark.parametrize("task", PAIR_MAKERS)
def test_a_pair_of_texts_is_the_same_either_way_round(runs, task):
    set_up(runs, task, text_field=["text", "other"] if task == "classification" else None)
    forth = [PAIR_MAKERS[task](f"cat {number}", f"dog {number}") for number in range(16)]
    back = [PAIR_MAKERS[task](f"dog {number}", f"cat {number}") for number in range(16)]
    (train,), (test,) = sides(runs, forth + back)
    assert len(test) == 8 and not {row % 16 for row in train} & {row % 16 for row in test}
    assert sides(runs, forth[:8], test_size=None, test_path=runs.file("back.jsonl", back))[1] == [list(range(8, 16))]


def test_group_by_keeps_a_document_on_one_side(runs):
    rows = [{"text": f"cat {number}", "Doc ID": number % 8} for number in range(32)]
    (train,), (test,) = sides(runs, rows, group_by="Doc ID")
    assert len(test) == 8 and not {row % 8 for row in train} & {row % 8 for row in test}
    tests = runs.file(
        "test.jsonl", [{"text": "dog", "Doc ID": "0.0"}, {"text": "dog 1", "Doc ID": 8}, {"text": "dog 2"}]
    )
    assert sides(runs, rows, group_by="Doc ID", test_size=None, test_path=tests)[1] == [[1, 2]]
    with pytest.raises(UsageError, match="'doc', which no training row has"):
        sides(runs, rows, group_by="doc")
    with pytest.raises(UsageError, match="all rows are tied"):
        sides(runs, [row | {"Doc ID": 1} for row in rows], group_by="Doc ID")


@pytest.mark.parametrize("settings", [{}, {"train_ratios": [0.5]}, {"validation_size": 0.2}])
def test_a_split_is_the_same_again_once_its_other_rows_are_trained_on(runs, settings):
    """A resume and a branch depend on it."""
    generator = random.Random(0)
    rows = [{"prompt": f"cat {int(generator.expovariate(0.05))}", "completion": f" {number}"} for number in range(90)]
    settings = settings | {"train_path": runs.file("rows.jsonl", rows), "test_path": None, "test_size": 0.2}
    for seed in range(6):
        config = config_from_dict(runs.settings(seed=seed, **settings))
        _, first = planned(config)
        _, again = planned(config, training_inputs(first.train.parts))
        assert first.identity() == again.identity()
        assert [part.positions.tolist() for part in first.parts] == [part.positions.tolist() for part in again.parts]


def test_the_test_rows_stay_fresh_beside_validation_rows(runs):
    rows = [{"prompt": f"cat {number}", "completion": " sat"} for number in range(40)]
    _, (test,) = sides(runs, rows)
    (train,), (validation,) = sides(runs, rows, validation_size=0.2)
    assert len(validation) == 6 and sorted(train + validation + test) == list(range(40))
    settings = {"test_path": None, "test_size": 0.25, "validation_size": 0.2, "max_steps": 1}
    run = runs.train(train_path=runs.file("set0.jsonl", rows), **settings)
    assert list(map(json.loads, (run.path / "held_out.jsonl").read_text().splitlines())) == [rows[row] for row in test]


def test_training_rows_are_known_under_another_prompt_template(runs, command):
    rows = [{"prompt": f"Say: cat {number}", "completion": " sat"} for number in range(8)]
    run = runs.train(train_path=runs.file("train.jsonl", rows[:5]), as_test=True)
    flags = ["--test-path", runs.file("all.jsonl", rows), "--prompt-template", "Ask: {prompt}\nSay:"]
    assert json.loads(command("evaluate", run.path, *flags))["training_rows_left_out"] == 5


def test_a_resume_with_more_rows_scores_none_that_it_has_trained_on(runs):
    rows = [{"prompt": f"cat {number}", "completion": " sat"} for number in range(40)]
    settings = {"test_path": None, "test_size": 0.25, "allow_changes": True, "resume": True}
    run = runs.train(train_path=runs.file("few.jsonl", rows[:24]), max_steps=1, **settings)
    held_out = run.path / "held_out.jsonl"
    trained = [row for row in rows[:24] if json.dumps(row) not in held_out.read_text()]
    runs.train(train_path=runs.file("more.jsonl", rows), max_steps=2, **settings)
    scored = list(map(json.loads, held_out.read_text().splitlines()))
    assert not [row for row in scored if row in trained] and len(scored) == 10
    assert not list(run.path.glob("edited*"))

    held_out.write_text("corrected by hand")
    runs.train(train_path=runs.file("more.jsonl", rows), max_steps=3, **settings)
    assert (run.path / "edited-held_out.jsonl").read_text() == "corrected by hand"
