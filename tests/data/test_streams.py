"""--streaming, and rows that are tokenised already."""

import gzip
import itertools
import json
import math
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from datasets.distributed import split_dataset_by_node

import trainloop
from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop import UsageError
from trainloop.data.io import json_rows
from trainloop.data.io.readers import InMemoryReader, Reader
from trainloop.data.streams import shards, streamed
from trainloop.data.streams.stream import Stream
from trainloop.tasks.lm import LanguageModelling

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
@pytest.mark.parametrize("open_shards", [1, 5, 16])
def test_each_pass_has_every_row_once_and_any_place_is_found_again(tmp_path, small_shards, kind, open_shards):
    reader = reader_of(kind, tmp_path)
    rows, places, stream = [], [], Stream(reader, [1], 32, open_shards)
    assert (len(stream.shards) > 1) == (kind != "jsonl.gz")
    for _ in range(600):
        places.append(stream.place)
        rows.append(stream.take().record.row["text"].strip())
    assert Counter(rows[:300]) == Counter(rows[300:]) == Counter(row["text"].strip() for row in ROWS)
    assert rows[:300] != rows[300:] and Stream(reader, [2], 32).take().record.row["text"].strip() != rows[0]
    for index in (31, 32, 150, 299, 300, 420):
        assert stream.go_to(places[index])
        assert [stream.take().record.row["text"].strip() for _ in range(70)] == rows[index : index + 70]


def write_rows_as(path, rows, **parquet_options):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, **parquet_options)
    elif path.suffix == ".csv":
        path.write_text("text\n" + "".join(row["text"] + "\n" for row in rows))
    else:
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


def take_texts(stream, count):
    return [stream.take().record.row["text"] for _ in range(count)]


# Three quarters are short rows on one topic, and the rest are long rows on another.
SORTED = [{"text": f"a {number}"} for number in range(2400)]
SORTED += [{"text": f"b {number}" + " cat" * 30} for number in range(800)]


@pytest.mark.parametrize(
    ("suffix", "ends_of_files", "bytes_per_shard", "parquet_options"),
    [
        pytest.param("jsonl", [3200], 2**20, {}, id="under one shard"),
        pytest.param("jsonl", [3200], 100_000, {}, id="two shards"),
        pytest.param("jsonl", [3200], 1000, {}, id="many shards"),
        pytest.param("csv", [3200], 2**20, {}, id="a table"),
        pytest.param("jsonl.gz", [3200], 2**20, {}, id="a small compressed file"),
        pytest.param("jsonl.gz", range(200, 3201, 200), 2**20, {}, id="compressed files"),
        pytest.param("jsonl", [2400, 3200], 2**20, {}, id="a file for each topic"),
        pytest.param("jsonl", range(20, 3201, 20), 2**20, {}, id="many small files"),
        pytest.param("parquet", [3200], 2**20, {}, id="one row group"),
        pytest.param("parquet", [3200], 2**20, {"row_group_size": 1500}, id="three row groups"),
    ],
)
def test_sorted_rows_are_mixed_throughout(
    tmp_path, monkeypatch, suffix, ends_of_files, bytes_per_shard, parquet_options
):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", bytes_per_shard)
    for start, end in itertools.pairwise([0, *ends_of_files]):
        write_rows_as(tmp_path / f"{start:04}.{suffix}", SORTED[start:end], **parquet_options)

    def worst_share(open_shards):
        """How far the second topic's share of any buffer is from a quarter."""
        texts = take_texts(Stream(Reader(str(tmp_path), ["text"]), [1], 200, open_shards), len(SORTED))
        assert sorted(texts) == sorted(row["text"] for row in SORTED)
        shares = np.array([text[0] == "b" for text in texts]).reshape(-1, 200).mean(axis=1)
        return np.abs(shares - 0.25).max()

    assert worst_share(16) < 0.1 < worst_share(1)


def test_large_compressed_files_of_unequal_size_end_together(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BYTES_PER_SHARD", 2000)
    random = np.random.RandomState(0)
    for topic, rows, length in [("a", 2400, 20), ("b", 800, 100)]:
        write_rows_as(
            tmp_path / f"{topic}.jsonl.gz", [{"text": f"{topic} {random.bytes(length).hex()}"} for _ in range(rows)]
        )
    stream = Stream(Reader(str(tmp_path), ["text"]), [1], 200)
    assert len(stream.shards) == 2
    assert sum(text[0] == "b" for text in take_texts(stream, 1600)) == pytest.approx(400, rel=0.15)


def test_a_pass_loads_a_json_array_once(tmp_path, small_shards, monkeypatch):
    loaded, load = [], json_rows.read_whole
    monkeypatch.setattr(json_rows, "read_whole", lambda *arguments: loaded.append(1) or load(*arguments))
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    texts = take_texts(Stream(Reader(str(tmp_path / "a.json"), ["text"]), [1], 32, open_shards=1), len(ROWS))
    assert sorted(texts) == sorted(row["text"] for row in ROWS) and len(loaded) == 1


def test_a_stream_that_cannot_be_cut_says_so(tmp_path, small_shards, caplog):
    Stream(reader_of("jsonl", tmp_path), [1], 32)
    Stream(reader_of("jsonl.gz", tmp_path), [1], 1000)
    assert "is one shard" not in caplog.text
    Stream(reader_of("jsonl.gz", tmp_path), [1], 32)
    assert "is one shard, so only the 32 rows" in caplog.text


def test_one_open_shard_gives_the_order_of_stored_runs(tmp_path):
    """Their algorithm: permute the shards, read one after the other, and permute each buffer."""
    path = tmp_path / "rows.parquet"
    write_rows_as(path, ROWS, row_group_size=40)
    order = np.random.RandomState([7, 0]).permutation(8)
    read = [
        (index, count, row["text"])
        for index, group in enumerate(order)
        for count, row in enumerate(ROWS[40 * group : 40 * group + 40], 1)
    ]
    expected = []
    for start in range(0, 300, 30):
        place = read[start - 1][:2] if start else (0, 0)
        expected += [read[start + each][2] for each in np.random.RandomState([7, 0, *place, 1]).permutation(30)]
    assert take_texts(Stream(Reader(str(path), ["text"]), [7], 30, open_shards=1), 300) == expected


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
    with pytest.raises(UsageError, match="--train-weights"):
        stream.train("unweighted", train_path=paths)


def test_an_update_without_rows_saves_and_stops_the_run(stream):
    rows = [*ROWS[:8], *[{"text": 7}] * 4, *ROWS[8:12]]
    settings = {"train_path": stream.file("gap.jsonl", rows), "shuffle_buffer": 4, "open_shards": 1}
    with pytest.raises(UsageError, match="Update 3 has no row to train on: 4 are bad"):
        stream.train(skip_bad_rows=True, **settings)
    assert stream["run"].checkpoints == [2]


def test_a_long_text_trains_whole_although_a_test_row_ends_alike(stream):
    train, test = ({"text": f" {word}" * 16 + " cat" * 20} for word in ("dog", "red"))
    settings = {"train_path": stream.file("long.jsonl", [train, *ROWS[:3]]), "max_steps": 1}
    run = stream.train(ctx_len=16, test_path=stream.file("test.jsonl", [test]), **settings)
    lengths = [len(tiny.tokenizer().encode(row["text"])) for row in [train, *ROWS[:3]]]
    assert run.column("tokens") == [sum(length + math.ceil(length / 15) for length in lengths)]  # a piece has 15 labels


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


def without_repeats(rows):
    seen = set()
    return rows.filter(lambda row: not (int(row["text"]) % 15 in seen or seen.add(int(row["text"]) % 15)))


@pytest.mark.parametrize(
    ("change", "row_wise_functions", "count"),
    [
        (lambda rows: rows, False, 4),
        (lambda rows: rows.select_columns("text").with_format("numpy"), False, 4),
        (
            lambda rows: rows.map(lambda row: {"text": row["text"] + "!"}).filter(lambda row: "3" in row["text"]),
            True,
            4,
        ),
        (lambda rows: rows.skip(8), True, 1),
        (lambda rows: rows.take(8), True, 1),
        (lambda rows: split_dataset_by_node(rows, 1, 3), True, 1),
        (lambda rows: rows.filter(lambda row, index: index >= 8, with_indices=True), False, 1),
        (lambda rows: rows.map(lambda row, index: {"text": str(index)}, with_indices=True), True, 1),
        (
            lambda rows: rows.map(lambda batch: {"text": [" ".join(batch["text"])]}, batched=True, batch_size=7),
            False,
            1,
        ),
        (without_repeats, False, 1),
    ],
)
def test_an_iterable_dataset_streams_the_rows_that_it_gives(change, row_wise_functions, count):
    def make():
        numbers = datasets.Dataset.from_list([{"text": str(number)} for number in range(40)])
        return change(numbers.to_iterable_dataset(4))

    expected = [row["text"] for row in make()]
    stream = Stream(InMemoryReader("rows", make(), ["text"]), [1], 8, row_wise_functions=row_wise_functions)
    assert sorted(take_texts(stream, len(expected))) == sorted(expected)
    assert len(stream.shards) == count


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
