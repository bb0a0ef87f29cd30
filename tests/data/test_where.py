"""--where keeps rows by their columns, and the log shows the values by which it could."""

import json

import pytest

from tests import tiny
from tests.data.test_cache import encoded
from tests.data.test_nothing_vanishes import shown  # noqa: F401 (a fixture)
from tests.runs import first_are_quick, planned
from tests.tasks.rows import TASKS, set_up
from trainloop import UsageError
from trainloop.config.flags import config_from_dict

CELLS = [
    {"feedback": "up", "Stars": 5, "meta": {"day": "2025-03-01T09:30:00Z"}, "ok": True},
    {"feedback": "up ", "Stars": "3.5", "meta": {"day": "2025-02-28"}, "ok": "FALSE"},
    {"feedback": "down", "Stars": "10", "ok": 1},
    {"feedback": None, "Stars": ""},
]
ROWS = [{"text": word} | cells for word, cells in zip(["a cat", "a dog", "a mat", "a one"], CELLS, strict=True)]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (["feedback=up"], [0, 1]),
        (["feedback!=down"], [0, 1, 3]),
        (["feedback="], [3]),
        (["stars>=4"], [0, 2]),
        (["Stars < 10"], [0, 1]),
        (["stars==5.0"], [0]),
        (["feedback=up", "stars>=4"], [0]),
        (["feedback=up", "feedback=down"], [0, 1, 2]),
        (["ok=true"], [0, 2]),
        (["meta.day>=2025-03-01"], [0]),
    ],
)
def test_conditions(shown, where, kept):  # noqa: F811
    assert shown(*ROWS, where=where) == shown(*(ROWS[index] for index in kept))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("stars", "in quotes"),
        ("feedback>up", "cannot be compared"),
        ("feedback>=4", r"rows.jsonl:1: --where feedback>=4 cannot compare its feedback, which is 'up'"),
        ("feedback=Up", r"no usable rows: 4 dropped because --where does not keep its feedback \('up', 'up ', 'down'"),
        ("fedback=up", "which no training row has"),
        ("fedback!=down", "which no training row has"),
        ("meta.dy!=2025-02-28", "which no training row has"),
    ],
)
def test_refusals(shown, where, message):  # noqa: F811
    with pytest.raises(UsageError, match=message):
        shown(*ROWS, where=[where])


@pytest.mark.parametrize("task", first_are_quick(3, ["lm", "kto", *(task for task in TASKS if task != "kto")]))
def test_every_task_splits_and_trains_as_if_the_other_rows_were_not_there(runs, task):
    rows = tiny.rows(18) if task == "lm" else TASKS[task][0](18)
    if task != "lm":
        set_up(runs, task)
    rows = [row | {"thumb": "down" if index % 3 == 1 else "up"} for index, row in enumerate(rows)]
    sides = []
    for where, its_rows in [(["thumb=up"], rows), (None, [row for row in rows if row["thumb"] == "up"])]:
        given = {"train_path": runs.file("a.jsonl", its_rows), "test_path": None, "test_size": 0.34, "where": where}
        data = planned(config_from_dict(runs.settings(**given)))[1]
        sides.append([part.column("hash").tolist() for part in data.parts])
    assert sides[0] == sides[1]


def test_a_stream_has_full_updates_of_the_rows_that_are_kept(runs):
    rows = [row | {"thumb": "down" if index % 2 else "up"} for index, row in enumerate(tiny.rows(16))]
    runs.common |= {"streaming": True, "max_steps": 2, "global_batch_size": 4, "test_path": None}
    filtered = runs.train(train_path=runs.file("all.jsonl", rows), where=["thumb=up"])
    whole = runs.train("kept", train_path=runs.file("kept.jsonl", rows[::2]))
    assert sum(filtered.column("tokens")) == sum(whole.column("tokens"))  # one pass, in whichever order
    for where, message in [("thumbs!=down", "none of the first rows"), ("thumb=Up", "no usable rows: --where")]:
        with pytest.raises(UsageError, match=message):
            runs.train("typo", train_path=runs.file("all.jsonl", rows), where=[where])


def test_a_set_without_the_column_stays_whole_and_evaluate_repeats_the_conditions(runs, command, capsys):
    rated, general = runs.file("rated.jsonl", ROWS), runs.file("general.jsonl", [{"text": "no red"}] * 3)
    assert len(encoded(runs, train_path=[rated, general], where=["feedback=up"])) == 5
    assert "general.jsonl: it has no column 'feedback'" in capsys.readouterr().err
    run = runs.train(train_path=rated, test_path=general, where=["feedback=down"], max_steps=1)

    def scores(path):
        return json.loads(command("evaluate", run.path, "--test-path", path, "--keep-seen-test-rows"))["eval_loss"]

    assert scores(rated) == scores(runs.file("down.jsonl", [{"text": "a mat"}]))


def test_conditions_add_up_and_ones_that_miss_are_noticed(runs, command, shown, capsys):  # noqa: F811
    flags = runs.flags(train_path=runs.file("rated.jsonl", ROWS), test_path=None)
    assert "): 1 rows" in command("check", *flags, "--where", "feedback=up", "--where", "stars>=4")
    shown(*ROWS, where=["feedback!=Down"])
    assert "--where leaves out none" in (log := capsys.readouterr().err) and "'down' in 1" in log
    labelled = [{"prompt": "a", "completion": " no", "label": label} for label in (1, 0, -1)]
    assert len(shown(*labelled, where=["label=0"])) == 1
    with pytest.raises(UsageError, match="'label' of 0 and 1"):
        shown(*labelled, where=["label!=-1"])


def test_the_log_and_check_count_the_values_of_an_unused_column_with_few(runs, command, capsys):
    rows = [row | {"feedback": "up" if index % 3 else "down", "id": index} for index, row in enumerate(tiny.rows(12))]
    path = runs.file("rated.jsonl", rows)
    encoded(runs, train_path=path)
    for output in (capsys.readouterr().err, command("check", *runs.flags(train_path=path, test_path=None))):
        assert "'feedback' is 'up' in 8, 'down' in 4 rows" in output and "--where" in output
        assert "'id' is" not in output
    encoded(runs, train_path=path, where=["feedback=up"])
    assert "columns not used: 'id'." in (log := capsys.readouterr().err) and "4 dropped because --where" in log
