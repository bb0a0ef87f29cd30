import json
import os
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from tests import tiny
from tests.runs import PYTHON, command, planned
from trainloop import TrainingError, UsageError
from trainloop.config.flags import config_from_dict
from trainloop.data import cache, encoding
from trainloop.tasks.lm import LanguageModelling

CHAT = {"messages": [{"role": "user", "content": "a <X> cat"}, {"role": "assistant", "content": "yes"}] * 2}


def encoded(runs, **settings):
    config = config_from_dict(runs.settings(test_path=None, **settings))
    train = planned(config)[1].train
    return [example.sequences for example in train.fetch(range(len(train)))]


def test_whatever_affects_tokens_is_in_the_key(runs, model_folder, tmp_path):
    rows = [CHAT | {"text": "a cat sat on the mat"}, {"text": "a dog"}]
    path = runs.file("rows.jsonl", rows)
    (tmp_path / "tokens.json").write_text('{"tokens": ["<X>"]}')
    (tmp_path / "own.jinja").write_text("</s>" + tiny.CHATML)
    before = encoded(runs, train_path=path)
    changes = [
        {"ctx_len": len(before[0][0]) - 1},
        {"model_name": model_folder(adds_bos=True)},
        {"model_name": model_folder(chat_template="<s>" + tiny.CHATML)},
        {"special_token_path": tmp_path / "tokens.json"},
        {"completion_field": "text"},
        {"train_on": "last_turn"},
        {"chat_template": tmp_path / "own.jinja"},
    ]
    for number, change in enumerate(changes):
        uncached = encoded(runs, train_path=path, cache_dir=tmp_path / f"empty{number}", **change)
        assert encoded(runs, train_path=path, **change) == uncached != before

    stamp = Path(path).stat()
    Path(path).write_text(Path(path).read_text().replace("dog", "cat"))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert encoded(runs, train_path=path) == encoded(runs, train_path=path, cache_dir=tmp_path / "empty") != before


NEW_PROCESS = """
import sys, trainloop.finetune
def forbid_connections(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("CONNECTS")
        raise OSError
sys.addaudithook(forbid_connections)
assert trainloop.finetune.main() == 0
print("backends:", {"deepspeed", "ray"} & set(sys.modules))
"""


@pytest.mark.slow
def test_a_new_process_with_other_settings_tokenises_nothing_imports_no_backend_and_opens_no_connection(runs):
    encoded(runs, train_path=[runs.common["train_path"], runs.common["test_path"]])
    output = command(PYTHON, "-c", NEW_PROCESS, *runs.flags(as_test=True, lora=True, lr=0.1, seed=1))
    assert output.count("using cached tokens") == 2 and "tokenising" not in output
    assert "backends: set()" in output and "CONNECTS" not in output


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("*.arrow", lambda content: content[:900]),
        ("*.arrow", lambda content: content[:1500] + bytes([content[1500] ^ 1]) + content[1501:]),
        ("*.json", lambda content: content.replace(b'"longest": ', b'"longest": 1')),
    ],
    ids=["cut short", "one bit", "statistics"],
)
def test_a_damaged_cache_entry_is_rebuilt(runs, tmp_path, capsys, name, damage):
    before = encoded(runs, cache_dir=tmp_path / "cache")
    (file,) = (tmp_path / "cache").glob(f"*/{name}")
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(content))
    assert encoded(runs, cache_dir=tmp_path / "cache") == before
    assert "are damaged" in capsys.readouterr().err and file.read_bytes() == content


OWN_TASK = """
from trainloop.tasks.lm import LanguageModelling

class Own(LanguageModelling):
    cache_key = KEY

    def encode(self, row):
        return super().encode({"text": row["prompt"] + open("ending.txt").read()})
"""


@pytest.mark.parametrize(("keys", "is_reused"), [((None, None), False), (("v1", "v1"), True), (("v1", "v2"), False)])
def test_a_users_task_is_tokenised_anew_unless_it_gives_a_cache_key(runs, tmp_path, monkeypatch, keys, is_reused):
    monkeypatch.chdir(tmp_path)
    results = []
    for key, ending in zip(keys, (" cat", " cat sat"), strict=True):
        (tmp_path / "task.py").write_text(OWN_TASK.replace("KEY", repr(key)))
        (tmp_path / "ending.txt").write_text(ending)
        results.append(encoded(runs, task="task.py:Own", cache_dir="cache"))
    assert (results[0] == results[1]) == is_reused
    assert len(list(tmp_path.glob("cache/*/*.arrow"))) == len(set(keys) - {None})


def test_a_tokenising_process_that_is_killed_is_explained(runs, tmp_path, monkeypatch):
    encode, parent = LanguageModelling.encode, os.getpid()

    def dying(self, row):
        return encode(self, row) if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(LanguageModelling, "encode", dying)
    monkeypatch.setattr(encoding, "ROWS_PER_CHUNK", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with pytest.raises(TrainingError, match="was killed, probably for lack of memory"):
        encoded(runs, cache_dir=tmp_path / "cache")


def test_waiting_for_another_processes_tokens_has_a_limit(runs, tmp_path, monkeypatch):
    encoded(runs, cache_dir=tmp_path / "cache")
    (summary,) = (tmp_path / "cache").glob("*/*.json")
    summary.unlink()
    monkeypatch.setattr(cache, "SECONDS_WITHOUT_PROGRESS", 0.05)
    with FileLock(summary.parent.with_suffix(".lock")), pytest.raises(TrainingError, match="stopped making progress"):
        encoded(runs, cache_dir=tmp_path / "cache")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": ', "JSON"),
        ("[1]", "not a JSON object"),
        ('{"input": "a", "output": "b"}', "unclear what to train on"),
        ('{"text": "a", "text": "b"}', "occurs twice"),
        ('{"text": "a", "Text": "b"}', "two columns"),
        ('{"q": "a", "a": "b"}', "columns found: q, a"),
        ('{"prompt": "a", "completion": ["b"]}', "'completion' is a list"),
        ('{"text": null}', "'text' is null"),
        ('{"text": "  "}', "empty"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "'robot'"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(runs, tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{json.dumps({'text': 'a cat'})}\n\n{line}\n")
    with pytest.raises(UsageError, match=f"rows.jsonl:3: .*{message}"):
        encoded(runs, train_path=path)
