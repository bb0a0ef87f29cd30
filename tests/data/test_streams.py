"""--streaming, and rows that are tokenised already."""

import gzip
import json
from collections import Counter
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

import trainloop
from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop import UsageError
from trainloop.data.io.in_memory import InMemoryReader
from trainloop.data.io.readers import Reader
from trainloop.data.streams import shards, streamed
from trainloop.data.streams.stream import Stream
from trainloop.tasks.lm.task import LanguageModelling

ROWS = [{"text": f"é {number} " + "cat " * (number % 9)} for number in range(300)]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 500)
    monkeypatch.setattr(streamed, "ROWS_SAMPLED", 4)


@pytest.fixture
def stream(runs):
    runs.common |= {
        "streaming": True,
        "shuffle_buffer": 10,
        "max_steps": 6,
        "train_path": runs.file("rows.jsonl", ROWS),
    }
    return runs


def reader_of(kind, folder):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS)
    if kind == "iterable":
        return InMemoryReader("rows", datasets.Dataset.from_list(ROWS).to_iterable_dataset(7), ["text"])
    path = folder / f"rows.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=40)
    elif kind == "txt":
        path.write_text("".join(row["text"] + "\n\n" for row in ROWS))
    else:
        path.write_bytes(gzip.compress(lines.encode()) if kind.endswith("gz") else lines.encode("utf-8-sig"))
    return Reader(str(path), ["text"])


@pytest.mark.parametrize("kind", ["jsonl", "txt", "parquet", "jsonl.gz", "iterable"])
def test_each_pass_has_every_row_once_and_any_place_is_found_again(tmp_path, small_shards, kind):
    reader = reader_of(kind, tmp_path)
    rows, places, stream = [], [], Stream(reader, [1], buffer_rows=32)
    assert (len(stream.shards) > 1) == (kind != "jsonl.gz")
    for _ in range(600):
        places.append(stream.place)
        rows.append(stream.take().record.row["text"].strip())
    assert Counter(rows[:300]) == Counter(rows[300:]) == Counter(row["text"].strip() for row in ROWS)
    assert rows[:300] != rows[300:] and Stream(reader, [2], 32).take().record.row["text"].strip() != rows[0]
    for index in (31, 32, 150, 299, 300, 420):
        assert stream.go_to(places[index])
        assert [stream.take().record.row["text"].strip() for _ in range(70)] == rows[index : index + 70]


def test_a_resume_is_exact_and_reads_little(stream, small_shards, monkeypatch):
    with injected("stop", [40]):
        stream.train(max_steps=42, test_path=None)
    parsed, encoded, as_row, encode = [], [], shards.as_row, LanguageModelling.encode
    monkeypatch.setattr(shards, "as_row", lambda text: parsed.append(text) or as_row(text))
    monkeypatch.setattr(LanguageModelling, "encode", lambda self, row: encoded.append(1) or encode(self, row))
    run = stream.train(max_steps=42, test_path=None, resume=True)
    assert len(parsed) < 60 and len(encoded) == 4 + 2 * 4
    assert run.column("train_loss_batch") == stream.train("plain", max_steps=42, test_path=None).column(
        "train_loss_batch"
    )


def test_the_first_update_is_that_of_a_table_with_the_same_rows(stream):
    settings = {"train_path": stream.file("four.jsonl", ROWS[:4]), "max_steps": 3}
    run, table = stream.train(**settings), stream.train("table", streaming=False, **settings)
    assert run.column("train_loss_batch") == pytest.approx(table.column("train_loss_batch"), abs=1e-5)
    assert not (run.path / ".training_inputs").exists()


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "ddp"))
def test_two_ranks_take_over_a_mix_of_streams(stream, two_ranks, backend):
    paths = [stream.common["train_path"], stream.file("other.jsonl", tiny.rows(9, seed=5))]
    stream.common |= {"train_path": paths, "train_weights": [1, 2], "global_batch_size": 5}
    with injected("stop", [2]):
        stream.train()
    assert_same_run(two_ranks.train(stream, "run", resume=True, **BACKENDS[backend]), stream.baseline())


def test_weights_set_each_streams_share(stream):
    paths = [stream.file(f"{size}.jsonl", [{"input_ids": [5] * size}]) for size in (2, 3)]
    run = stream.train(train_path=paths, train_weights=[1, 3], global_batch_size=200, max_steps=2, test_path=None)
    assert sum(run.column("tokens")) / 400 - 2 == pytest.approx(0.75, abs=0.07)


def test_a_bad_row_saves_first_and_names_its_line_and_a_change_is_noticed(stream, small_shards):
    rows = [*ROWS[:199], {"text": 7}, *ROWS[200:]]
    stream.common |= {"train_path": stream.file("rows.jsonl", rows), "global_batch_size": 30, "max_steps": 10}
    with pytest.raises(UsageError, match=r"rows.jsonl:200: 'text' is a number"):
        stream.train()
    assert stream["run"].checkpoints == [len(stream["run"].events("step"))]
    run = stream.train(resume=True, skip_bad_rows=True)
    assert run.events("step")[-1]["bad_rows"] == 1 and run.summary["status"] == "completed"

    stream.file("rows.jsonl", [*rows[:199], {"text": 8}, *rows[200:]])
    with pytest.raises(UsageError, match="training data changed"):
        stream.train(resume=True, skip_bad_rows=True, max_steps=11)


def test_a_streamed_row_that_is_a_test_row_does_not_train(stream):
    run = stream.train(
        train_path=stream.file("8.jsonl", ROWS[:8]), test_path=stream.file("t.jsonl", ROWS[6:9]), max_steps=2
    )
    assert run.events("step")[-1]["test_rows_left_out"] == 2 and "training_rows_left_out" not in run.summary


def test_an_iterable_dataset_streams_by_itself_and_needs_a_length(runs, command):
    settings = runs.settings(train_path=None, train_data=datasets.Dataset.from_list(ROWS).to_iterable_dataset(3))
    with pytest.raises(UsageError, match="needs --max-steps"):
        trainloop.train(**settings)
    assert trainloop.train(**settings, max_steps=2)["steps"] == 2
    assert "Updates" in command("check", *runs.flags(streaming=True, max_steps=3))


def test_token_ids_train_as_they_are(runs):
    texts = tiny.rows(4)
    table = runs.train("text", train_path=runs.file("text.jsonl", texts), max_steps=1)
    tokenizer, rows = tiny.tokenizer(), []
    for row in texts:
        ids, skipped = [*tokenizer.encode(row["prompt"] + row["completion"]), 1], len(tokenizer.encode(row["prompt"]))
        labels = [-100] * skipped + ids[skipped:]
        rows.append({"input_ids": [*ids, 1], "labels": [*labels, 1], "attention_mask": [1] * len(ids) + [0]})
    run = runs.train(train_path=runs.file("ids.jsonl", rows), max_steps=1)
    assert run.column("train_loss_batch") == pytest.approx(table.column("train_loss_batch"))
    for row, message in [
        ({"input_ids": [5, 999]}, "from 0 to 319"),
        ({"input_ids": [5, 6], "labels": [6, 7]}, "shift"),
    ]:
        with pytest.raises(UsageError, match=message):
            runs.train("bad", train_path=runs.file("bad.jsonl", [row]))


def test_an_iterable_dataset_that_skips_rows_streams_just_the_others():
    rows = datasets.Dataset.from_list([{"text": str(number)} for number in range(40)]).to_iterable_dataset(4)
    for given, expected, count in [(rows, range(40), 4), (rows.skip(8), range(8, 40), 1), (rows.take(8), range(8), 1)]:
        found = shards._of_an_iterable(given, Path("rows"))
        assert [int(record.row["text"]) for shard in found for record in shard.read()] == list(expected)
        assert len(found) == count


def test_what_would_train_on_nothing_or_on_bad_answers_is_refused(runs):
    file, settings = runs.file("rows.jsonl", ROWS), {"streaming": True, "max_steps": 20, "shuffle_buffer": 4}
    with pytest.raises(UsageError, match="--keep-seen-test-rows"):
        runs.train(train_path=file, test_path=file, **settings)
    rows = [{"prompt": "a", "completion": row["text"], "label": int(index < 8)} for index, row in enumerate(ROWS)]
    with pytest.raises(UsageError, match=r"sorted.jsonl:\d+: its label is 0"):
        runs.train("sorted", train_path=runs.file("sorted.jsonl", rows), test_path=None, **settings)
    (runs.folder / "cut.parquet").write_bytes(b"PAR1" + bytes(40))
    with pytest.raises(UsageError, match=r"cut.parquet"):
        runs.train("cut", train_path=runs.folder / "cut.parquet", **settings)
