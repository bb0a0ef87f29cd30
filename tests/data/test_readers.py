"""Files as people really save them."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.data.test_cache import encoded
from trainloop import BadRow, UsageError, cli
from trainloop.data import encoding
from trainloop.data.io.readers import Reader
from trainloop.data.text.formats import COLUMNS

ROWS = [
    {"prompt": "007", "completion": "NaN"},
    {"prompt": 'She said "hi"; then, left', "completion": "two\nlines é 😀 \u2028"},
    {"prompt": "null", "completion": " 1e3 "},
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(path, **options):
    rows = [record.row for _, record in Reader(str(path), COLUMNS, **options)]
    for row in rows:
        if isinstance(row, BadRow):
            raise row
    return rows


def table(rows, delimiter=",", header=("prompt", "completion"), above=()):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [*above, header, *((row["prompt"], row["completion"]) for row in rows)]
    )
    return text.getvalue()


cells = st.text(st.sampled_from(list("ab1 ,;\t\"'\n{}[]\\é表😀\u2028\x85")), min_size=1).filter(str.strip)


@settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), min_size=1, max_size=4),
    st.sampled_from(["jsonl", "json", "indented.json", "csv", "semicolons.csv", "titled.csv", "tsv"]),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_however_rows_are_saved_they_read_back_the_same(tmp_path, rows, kind, codec, line_ending, compressed):
    text = {
        "jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=2, ensure_ascii=False),
        "csv": table(rows),
        "semicolons.csv": "sep=;\n" + table(rows, ";", (" Prompt", "COMPLETION ")) + ";\n\n",
        "titled.csv": table(rows, above=[["My prompts, March", ""], ["", ""]]),
        "tsv": table(rows, "\t"),
    }[kind]
    content = text.replace("\n", line_ending).encode(codec)
    path = tmp_path / f"rows.{kind}{'.gz' * compressed}"
    path.write_bytes(gzip.compress(content) if compressed else content)
    assert read(path) == rows


def test_every_kind_of_source_gives_the_same_tokens(runs, tmp_path):
    expected = encoded(runs, train_path=runs.file("clean.jsonl", ROWS))
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "README.md").write_text("not data")
    (tmp_path / "parts" / "part1.csv").write_text(table(ROWS[:2]), encoding="utf-8-sig")
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS[2:]), tmp_path / "parts" / "part2.parquet")
    (tmp_path / "repository").mkdir()
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "repository" / "validation.parquet")
    for spec in ("parts", "parts/part*"):
        assert encoded(runs, train_path=tmp_path / spec) == expected
    assert encoded(runs, train_path=f"hf:{tmp_path}/repository@validation") == expected
    (tmp_path / "own.csv").write_text(table(ROWS, header=("My Question", "answer-text")))
    assert (
        encoded(runs, train_path=tmp_path / "own.csv", prompt_field="my_question", completion_field="Answer Text")
        == expected
    )


def test_a_space_after_each_comma_is_dropped_only_if_the_header_has_it_too(tmp_path):
    for header, completion in [("prompt, completion", "b"), ("prompt,completion", " b")]:
        (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
        assert read(tmp_path / "a.csv") == [{"prompt": "a", "completion": completion}]


def test_a_large_array_streams_with_the_right_line_numbers(tmp_path):
    rows = [{"text": "x" * (number % 977) + "é\\"} for number in range(2000)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    records = [record for _, record in Reader(str(tmp_path / "rows.json"), COLUMNS)]
    assert [record.row for record in records] == rows
    assert [record.line for record in records] == [2 + 3 * number for number in range(2000)]


def test_plain_text_by_line_paragraph_or_file(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo\r\n\r\n\r\n three\r\n")
    for unit, texts in {
        "line": ["one", "two", " three"],
        "paragraph": ["one\ntwo", " three"],
        "file": ["one\ntwo\n\n\n three"],
    }.items():
        assert read(tmp_path / "a.txt", text_rows=unit) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion\ncafé,b\n".encode("cp1252"), r"a.csv:2: .*Save it as UTF-8"),
        ("a.csv", b"prompt,completion\na,b,c\n", "3 cells, but the header has 2"),
        ("a.csv", b"text\nhello, world\n", "2 cells, but the header has 1"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "a.csv:2: .*quotation mark"),
        ("a.csv", b"prompt,Prompt,completion\na,b,c\n", "two columns"),
        ("a.xlsx", b"PK\x03\x04", "Save it as"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "never closed"),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "a.json:2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9999)[:-20], "cut short"),
        ("a.parquet", b"nonsense", "damaged"),
        ("a.bin", b"nonsense", "what kind of file"),
        ("a.jsonl", b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", "64 levels"),
        ("a.json", b"[" * 10**6, "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_gets_a_message_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [
        ("a.jsonl", '{"text": "', "a"),
        ("a.json", '[{"text": "', "a"),
        ("a.json", "[", " "),
        ("a.csv", 'text\n"', "a" * 999 + "\n"),
        ("a.txt", "a", "\n"),
    ],
    ids=["line", "array", "blanks", "cell", "blank lines"],
)
def test_ten_compressed_gigabytes_in_one_row_are_refused_without_being_read(tmp_path, name, opening, filler):
    block = gzip.compress((filler * (10**7 // len(filler))).encode(), 1)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + block * 1000)
    with pytest.raises(UsageError, match=r"limit of 16,777,216|blank lines"):
        read(tmp_path / f"{name}.gz")


def test_a_folder_with_training_and_test_files_is_not_guessed_at(runs, tmp_path):
    for name in ("train.jsonl", "test.jsonl"):
        runs.file(name, ROWS)
    with pytest.raises(UsageError, match="holds training and test files"):
        read(tmp_path)


def test_unused_columns_may_be_anything_and_bad_rows_are_skipped_only_on_request(runs, capsys):
    rows = [ROWS[0] | {"id": 1}, ROWS[1] | {"id": "x"}, {"prompt": "a", "completion": ["b"]}, {"prompt": "a"}]
    path = runs.file("rows.jsonl", rows)
    with pytest.raises(UsageError, match=r"(?s)rows.jsonl:3: 'completion' is a list.*rows.jsonl:4: .*--skip-bad-rows"):
        encoded(runs, train_path=path)
    for _ in ("fresh", "cached"):
        assert len(encoded(runs, train_path=path, skip_bad_rows=True)) == 2
        assert "rows.jsonl:3: 'completion'" in capsys.readouterr().err


def test_many_cores_give_the_rows_in_order_and_prepare_fills_the_cache(runs, monkeypatch, tmp_path, capsys):
    path = runs.file("rows.jsonl", tiny.rows(60))
    expected = encoded(runs, train_path=path, cache_dir=tmp_path / "serial")
    monkeypatch.setattr(encoding, "ROWS_PER_CHUNK", 3)
    monkeypatch.setattr(encoding, "SECONDS_BETWEEN_LINES", 0)
    assert cli.main(["prepare", *runs.flags(train_path=path, output_dir=None)]) == 0
    assert "57 rows so far" in capsys.readouterr().err
    assert encoded(runs, train_path=path) == expected
    assert "using cached tokens" in capsys.readouterr().err
