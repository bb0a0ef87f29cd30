"""Files as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.data.test_cache import encoded
from tests.runs import first_are_quick, planned
from trainloop import BadRow, UsageError, cli
from trainloop.config.flags import config_from_dict
from trainloop.data import encoding
from trainloop.data.dataset import open_reader
from trainloop.data.io import json_rows
from trainloop.data.io.readers import Reader
from trainloop.data.text.formats import COLUMNS
from trainloop.data.where import RowFilter

ROWS = [
    {"prompt": "007", "completion": "NaN"},
    {"prompt": 'She said "hi"; then, left', "completion": "two\nlines é 😀 \u2028"},
    {"prompt": "null", "completion": " 1e3 "},
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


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
    st.sampled_from(list(PACKERS)),
)
def test_however_rows_are_saved_they_read_back_the_same(tmp_path, rows, kind, codec, line_ending, ending):
    text = {
        "jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=2, ensure_ascii=False),
        "csv": table(rows),
        "semicolons.csv": "sep=;\n" + table(rows, ";", (" Prompt", "COMPLETION ")) + ";\n\n",
        "titled.csv": table(rows, above=[["My prompts, March", ""], ["", ""]]),
        "tsv": table(rows, "\t"),
    }[kind]
    lines = [line for line in text.split("\n") if line.strip()]
    also_reads_as_unquoted_rows = len(lines) > len(rows) + 1 and all(line.count("\t") == 1 for line in lines)
    assume(not (kind == "tsv" and also_reads_as_unquoted_rows))
    path = tmp_path / f"rows.{kind}{ending}"
    path.write_bytes(PACKERS[ending](text.replace("\n", line_ending).encode(codec)))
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


def test_arrow_files_and_saved_data_sets_give_the_same_rows(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.select([2, 0, 1]).save_to_disk(tmp_path / "saved", num_shards=2)
    assert read(tmp_path / "saved") == [ROWS[2], ROWS[0], ROWS[1]]
    assert read(tmp_path / "saved" / "*00001-of*.arrow") == [ROWS[1]]
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "rows.arrow")
    assert read(tmp_path / "rows.arrow") == ROWS

    datasets.DatasetDict(train=rows.select([0, 1]), valid=rows.select([2])).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "splits") == ROWS[:2] and read(tmp_path / "splits" / "valid", split="test") == ROWS[2:]
    assert Reader(str(tmp_path / "splits"), COLUMNS).listing.passed_over == ["the split valid"]
    with pytest.raises(UsageError, match=r"no split called test.*train, valid"):
        read(tmp_path / "splits", split="test")


def test_what_a_file_holds_counts_and_not_its_last_ending(tmp_path):
    content = json.dumps(ROWS[0]).encode()
    (tmp_path / "unpacked.jsonl.gz").write_bytes(content)
    (tmp_path / "packed.jsonl").write_bytes(gzip.compress(content))
    assert read(tmp_path / "unpacked.jsonl.gz") == read(tmp_path / "packed.jsonl") == ROWS[:1]


@pytest.mark.parametrize(("codec", "word"), [("cp1252", "café €"), ("shift_jis", "表示"), ("cp1251", "да")])
def test_a_legacy_table_trains_beside_unicode_json(runs, tmp_path, codec, word):
    rows = [{"prompt": "a", "completion": word}]
    (tmp_path / "old.csv").write_text(table(rows), encoding=codec)
    (tmp_path / "new.jsonl").write_text(json.dumps(rows[0], ensure_ascii=False), encoding="utf-8")
    paths = [tmp_path / "old.csv", tmp_path / "new.jsonl"]
    assert encoded(runs, train_path=paths, encoding=codec) == 2 * encoded(runs, train_path=paths[1])
    assert encoded(runs, train_path=paths[0], encoding="latin-1") != encoded(runs, train_path=paths[1])
    for wrong, message in [(None, "old.csv:2: .*--encoding"), ("ascii", "not text in ascii"), ("zip", "not known")]:
        with pytest.raises(UsageError, match=message):
            encoded(runs, train_path=paths[0], encoding=wrong)


@pytest.mark.parametrize(
    ("text", "header", "num_rows"),
    [
        ("prompt,reply\nhi,hello\ninput,output\nup,down\n", ["prompt", "reply"], 3),
        ("question,answer\nprompt,completion\n", ["question", "answer"], 1),
        ("en,fr\ncat,chat\ndog,chien\ntext,texte\n", ["en", "fr"], 3),
        ("text\nhello\nprompt;completion\nbye\n", ["text"], 3),
        ('id,text\n1,"see\nprompt,completion\n"\n', ["id", "text"], 1),
        ("Prompt,\nprompt,completion\na,b\n", ["prompt", "completion"], 1),
        ("Made by,Kim\nprompt,completion\na,b\n", ["prompt", "completion"], 1),
        ("Input,emails\nOutput,replies\n\nprompt,completion\na,b\n", ["prompt", "completion"], 1),
    ],
)
def test_the_header_is_below_a_title_and_above_data_that_holds_known_words(tmp_path, text, header, num_rows):
    (tmp_path / "a.csv").write_text(text)
    reader = Reader(str(tmp_path / "a.csv"), COLUMNS)
    assert [list(record.row) for _, record in reader] == [header] * num_rows
    assert bool(reader.remarks) != text.startswith(",".join(header))


def test_a_stray_quote_in_a_tsv_swallows_no_rows(runs, tmp_path, capsys):
    completions = ['"Open', "plain", 'shut"', '"Hi," she said', 'a 5" nail']
    (tmp_path / "a.tsv").write_text("prompt\tcompletion\n" + "".join(f"q\t{text}\n" for text in completions))
    assert [row["completion"] for row in read(tmp_path / "a.tsv")] == completions
    for _ in ("fresh", "cached"):
        encoded(runs, train_path=tmp_path / "a.tsv")
        assert "read as text, first in line 2" in capsys.readouterr().err

    (tmp_path / "ragged.tsv").write_text('prompt\tcompletion\nq\t"Open\nshort\nq\tshut"\n')
    encoded(runs, train_path=tmp_path / "ragged.tsv")
    assert "one row of the lines from 2 on" in capsys.readouterr().err
    code = [{"prompt": "q", "completion": "def f():\n\treturn 1"}]
    (tmp_path / "code.tsv").write_text(table(code, "\t"))
    assert read(tmp_path / "code.tsv") == code


def test_arrays_as_people_and_programs_write_them(tmp_path):
    (tmp_path / "a.json").write_text(
        '[{"text": "} \\\\u ] \\ud83d\\ude00", "x": NaN, "y": "\\ud83d"},'
        '\n7, [{}],\n{"x": [{"a": 1, "a": 2}]}]\n\ufeff[{"text": "b"}]'
    )
    numbers, rows = zip(*(record[:2] for _, record in Reader(str(tmp_path / "a.json"), COLUMNS)), strict=True)
    assert numbers == (1, 2, 3, 4, 5)
    assert rows[0]["text"] == "} \\u ] 😀" and rows[4] == {"text": "b"}
    assert [str(row)[:14] for row in rows[1:4]] == ["not a JSON obj", "not a JSON obj", "the key 'a' oc"]


@pytest.mark.parametrize("count", [1, 3])
def test_indented_objects_are_rows(tmp_path, count):
    (tmp_path / "a.json").write_text("\n".join(json.dumps(row, indent=2) for row in ROWS[:count]), encoding="utf-16")
    assert read(tmp_path / "a.json") == ROWS[:count]


def test_an_item_is_named_by_its_number_and_not_as_a_line(runs, tmp_path, command):
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=2))
    assert "a.json, item 2\n" in command("check", *runs.flags(train_path=tmp_path / "a.json"))
    assert Reader(runs.file("a.jsonl", ROWS), COLUMNS).source(0, 2).endswith("a.jsonl:2")


def test_an_array_past_the_limit_is_refused_by_its_unpacked_size(tmp_path, monkeypatch):
    content = json.dumps(ROWS * 99).encode()
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(json_rows, "MAX_ARRAY_BYTES", len(content))
    assert read(tmp_path / "a.json.gz") == ROWS * 99
    monkeypatch.setattr(json_rows, "MAX_ARRAY_BYTES", len(content) - 1)
    with pytest.raises(UsageError, match="Save it as JSON Lines"):
        read(tmp_path / "a.json.gz")


@pytest.mark.parametrize(
    ("condition", "kept", "loads"), [("prompt=null", [2], 1), ("late=1", [3], 2), ("no=1", [0, 1, 2, 3], 2)]
)
def test_where_loads_an_array_again_only_if_row_1_lacks_the_column(tmp_path, monkeypatch, condition, kept, loads):
    rows, loaded, load = [*ROWS, ROWS[0] | {"late": 1}], [], json_rows.read_whole
    monkeypatch.setattr(json_rows, "read_whole", lambda *arguments: loaded.append(1) or load(*arguments))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(tmp_path / "a.json", where=RowFilter([condition])) == [rows[index] for index in kept]
    assert len(loaded) == loads


def test_a_short_row_is_bad_since_it_may_be_half_of_one(runs, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,source\na,one\nred,web\nb,no,web\n")
    with pytest.raises(UsageError, match=r"a.csv:2: the row has 2 cells, but the header has 3.*2 rows"):
        encoded(runs, train_path=tmp_path / "a.csv")


def test_an_object_that_opens_a_list_in_its_first_line_is_one_row(tmp_path):
    (tmp_path / "a.json").write_text('{"data": [\n{"text": "a"},\n{"text": "b"}\n]}')
    assert read(tmp_path / "a.json") == [{"data": [{"text": "a"}, {"text": "b"}]}]


def test_a_space_after_each_comma_is_dropped_only_if_the_header_has_it_too(tmp_path):
    for header, completion in [("prompt, completion", "b"), ("prompt,completion", " b")]:
        (tmp_path / "a.csv").write_text(f"{header}\na, b\n")
        assert read(tmp_path / "a.csv") == [{"prompt": "a", "completion": completion}]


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
        ("a.xlsx", b"PK\x03\x04", "no .xlsx file"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        ("a.arrow", b"nonsense", "damaged"),
        *[
            (f"a.json{end}", PACKERS[end](json.dumps(ROWS * 99).encode())[:-9], "cut short")
            for end in list(PACKERS)[1:]
        ],
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json:2: not valid JSON: .* at column 14.*cut short"),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "a.json:2: not valid JSON: .* at column 10"),
        ("a.json", '[\n{"text": "café"}]'.encode("cp1252"), "a.json:2: .*Save it as UTF-8"),
        ("a.json", b'[{"a":' + b"[" * 70 + b"]" * 70 + b"}]", "64 levels"),
        (
            "a.json",
            b'[{"text": "a"},\n{"text": "5" nail"},\n{"text": "b"},\n{"text": "6" nail"}]',
            "a.json:2: not valid",
        ),
        ("a.json", b'[{"text": "a",\n{"text": "b"}]', "a.json:2: not valid JSON: .* at column 1"),
        ("a.json", b'[{"text": "a"}]\noops', "not valid JSON"),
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
    ("name", "opening", "dummy"),
    first_are_quick(
        1,
        [
            ("a.jsonl", '{"text": "', "a"),
            ("a.json", '[{"text": "', "a"),
            ("a.json", "[", " "),
            ("a.csv", 'text\n"', "a" * 999 + "\n"),
            ("a.txt", "a", "\n"),
        ],
    ),
    ids=["line", "array", "blanks", "cell", "blank lines"],
)
def test_ten_compressed_gigabytes_in_one_row_are_refused_without_being_read(tmp_path, name, opening, dummy):
    block = gzip.compress((dummy * (10**7 // len(dummy))).encode(), 1)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(opening.encode()) + block * 1000)
    with pytest.raises(UsageError, match=r"limit of 16,777,216|limit of 1 GiB|blank lines"):
        read(tmp_path / f"{name}.gz")


@pytest.mark.parametrize(
    "names", [("train", "test"), ("train", "valid"), ("data", "eval"), ("trainset", "held_out"), ("a", "dev/b")]
)
def test_a_folder_with_training_and_test_files_is_not_guessed_at(runs, tmp_path, names):
    (tmp_path / "dev").mkdir()
    for name in names:
        runs.file(f"{name}.jsonl", ROWS)
    with pytest.raises(UsageError, match=f"holds training and test files, such as {names[1]}"):
        read(tmp_path)


@pytest.fixture
def splits(runs, tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    runs.file("d/train.jsonl", ROWS[:2])
    runs.file("d/test.jsonl", ROWS[2:])
    (tmp_path / "link").symlink_to("d")
    (tmp_path / "others").mkdir()
    (tmp_path / "others" / "a.jsonl").symlink_to(tmp_path / "d" / "test.jsonl")
    monkeypatch.chdir(tmp_path)


def training_rows(runs, train_path, test_path):
    config = config_from_dict(runs.settings(train_path=train_path, test_path=test_path))
    return [record.row for _, record in open_reader(train_path, "train", config, COLUMNS)[1]]


@pytest.mark.parametrize("train_path", ["d", "d/*.jsonl", "mine=link", "[do]*/*.jsonl"])
@pytest.mark.parametrize("test_path", ["d/test.jsonl", "x={}/link/../d/test.jsonl", "d/te*", "others"])
def test_a_glob_or_a_folder_passes_over_the_test_files(runs, splits, tmp_path, train_path, test_path):
    assert training_rows(runs, train_path, test_path.format(tmp_path)) == ROWS[:2]


def test_a_test_file_trains_only_if_it_is_named_outright(runs, splits):
    assert training_rows(runs, "d/test.jsonl", "d/test.jsonl") == ROWS[2:]
    with pytest.raises(UsageError, match=r"No file of d/te\* is left to train on.* test.jsonl \(a --test-path\)"):
        training_rows(runs, "d/te*", "d/test.jsonl")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_log_names_the_test_file_that_is_passed_over(runs, splits, capsys, streaming):
    settings = runs.settings(train_path="d", test_path="d/test.jsonl", streaming=streaming, max_steps=1)
    assert len(planned(config_from_dict(settings))[1].train) == 2
    assert "passed over: test.jsonl (a --test-path)" in capsys.readouterr().err


@pytest.mark.slow
def test_the_search_for_a_rate_passes_over_the_test_file_too(runs, splits):
    runs.file("d/train.jsonl", tiny.rows(20))
    runs.train(train_path="d", test_path="d/test.jsonl", lr="auto", max_steps=2)


def test_a_glob_passes_over_what_a_run_wrote_and_keeps_the_users_files(runs, tmp_path):
    run = runs.train(train_path=runs.file("rows.jsonl", tiny.rows(8)), test_path=None, test_size=0.5, max_steps=1)
    assert (run.path / "held_out.jsonl").is_file()
    (run.path / "mine.jsonl").write_text(json.dumps(ROWS[0]))
    assert read(run.path) == read(run.path / "**" / "*.json*") == ROWS[:1]
    assert len(read(run.path / "held_out.jsonl")) == len(read(run.path / "held*", split="test")) > 0


def test_the_log_and_check_list_the_files_read_and_passed_over(runs, tmp_path, command, capsys):
    folder = tmp_path / "notes"
    folder.mkdir()
    for name in ("a.txt", "dev.md", "README.md", "slides.pdf", ".hidden.txt"):
        (folder / name).write_text("a cat sat")
    runs.file("notes/license_questions.jsonl", ROWS)
    assert len(encoded(runs, train_path=folder)) == 5
    for output in (capsys.readouterr().err, command("check", *runs.flags(train_path=folder))):
        assert "files read: a.txt, dev.md, license_questions.jsonl" in output
        assert "passed over: README.md, slides.pdf" in output and "also trains on dev.md" in output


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
