"""Any bytes give a result or a clear error: never a traceback, and never a hang.

For each kind of input, some must be accepted, or refusing everything would pass.
"""

import gzip
import json
import shutil
from contextlib import suppress
from dataclasses import fields

import peft
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.data.test_readers import PACKERS, ROWS, table
from tests.data.test_spreadsheets import workbook
from tests.runs import ROOT
from trainloop import DropRow, UsageError
from trainloop.checkpoint.format import Damaged, Ranking, TrainState, read_manifest, verify_checkpoint, write_manifest
from trainloop.config.deepspeed import DeepSpeedFile
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS, TASKS
from trainloop.data.io.readers import Reader
from trainloop.data.io.spreadsheets import shown_text
from trainloop.data.rows import WatchedRow
from trainloop.data.text.formats import COLUMNS
from trainloop.tasks.classes import find_task

seeded = settings(derandomize=True, deadline=5000, max_examples=100, suppress_health_check=list(HealthCheck))
REQUIRED = {"model_name": "m", "train_path": "t", "output_dir": "o"}

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.sampled_from(["auto", "a:b"])
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
splices = st.lists(
    st.tuples(
        st.integers(0, 10**6),
        st.integers(0, 9),
        st.binary(max_size=4) | st.sampled_from([b'"', b"{", b"]", b"\n", b","]),
    ),
    max_size=3,
)


def spliced(content, edits):
    for position, length, inserted in edits:
        start = position % (len(content) + 1)
        content = content[:start] + inserted + content[start + (length or len(inserted)) :]
    return content


def with_one_value_replaced(document, data):
    """Anywhere in it."""
    if not isinstance(document, dict | list) or not document or data.draw(st.integers(0, 5)) == 5:
        return data.draw(values)
    document = document.copy()
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    if data.draw(st.integers(0, 9)) == 9:
        del document[key]
    else:
        document[key] = with_one_value_replaced(document[key], data)
    return document


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), folder / "a.arrow")
    workbook(folder / "a.xlsx", rows=[["text"], ["a"], [(7, "000")]])
    texts = {"a.jsonl": "\n".join(map(json.dumps, ROWS)), "a.json": json.dumps(ROWS, indent=1), "a.txt": "a\nb"}
    texts |= {"a.csv": table(ROWS), "a.tsv": table(ROWS, "\t")}
    files = {name: text.encode() for name, text in texts.items()} | {"b.csv": table(ROWS).encode("utf-16")}
    files |= {f"a.json{ending}": pack(files["a.json"]) for ending, pack in PACKERS.items()}
    files["a.json.gz"] = gzip.compress(files["a.json"], mtime=0)
    return files | {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def test_the_readers(samples, tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content)
        return [record.row for _, record in Reader(str(tmp_path / name), COLUMNS)]

    texts = {"a.txt": [{"text": "a"}, {"text": "b"}], "a.xlsx": [{"text": "a"}, {"text": "007"}]}
    for name, content in samples.items():
        assert read(name, content) == texts.get(name, ROWS), name
    read_despite_edits = set()

    @settings(seeded, max_examples=1000)
    @given(st.sampled_from(list(samples)), splices, st.none() | st.binary(max_size=30))
    def check(name, edits, noise):
        content = spliced(samples[name], edits) if noise is None else noise
        try:
            rows = read(name, content)
        except UsageError as error:
            assert name in str(error)
            return
        assert all(isinstance(row, dict | UsageError) for row in rows)
        if content != samples[name] and any(isinstance(row, dict) for row in rows):
            read_despite_edits.add(name)

    check()
    assert read_despite_edits


@seeded
@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.datetimes(), st.text('0#.,%;"\\[]$eE+-@ymdh:?_ ', max_size=8)
)
def test_a_cells_format(value, number_format):
    assert shown_text(1200, "#,##0.00") == "1,200.00"
    assert isinstance(shown_text(value, number_format), str | None)


CALL = {"id": "a", "function": {"name": "f", "arguments": {"a": 1}}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "b", "tool_calls": [CALL], "reasoning": "c", "weight": 1},
    {"role": "tool", "content": "d"},
    {"role": "assistant", "content": "e", "train_detail": [{"begin_offset": 0, "end_offset": 0, "train": True}]},
]
CONTEXT = {"system": "s", "history": [["a", "b"]], "tools": [{"function": {"name": "f"}}], "chat_template_kwargs": {}}
FULL_ROWS = {
    "lm": {"messages": MESSAGES} | CONTEXT,
    "dpo": {"prompt": MESSAGES[:1], "chosen": MESSAGES[3:], "rejected": "a"} | CONTEXT,
    "grouped-preference": {"prompt": "a", "completions": ["a", MESSAGES[3:]], "rewards": [1, 0]},
}


@pytest.mark.parametrize("name", FULL_ROWS)
def test_the_rows_of_a_task(runs, model_folder, name):
    config = config_from_dict(runs.settings(task=name, model_name=model_folder(chat_template=None)))
    task = find_task(name)(config)
    assert task.encode(FULL_ROWS[name]).units

    @settings(seeded, max_examples=200)
    @given(st.data())
    def check(data):
        row = with_one_value_replaced(FULL_ROWS[name], data)
        with suppress(UsageError, DropRow):
            assert not isinstance(row, dict) or task.encode(WatchedRow(row)).units

    check()


def settle(make_config, surroundings=None):
    try:
        config = resolve(make_config(), surroundings or Surroundings())
    except UsageError as error:
        assert "Union" not in str(error) and "<class" not in str(error)
        return False
    return bool(yaml.safe_dump(config.repeatable_settings()))


@pytest.mark.slow
@settings(seeded, max_examples=150)
@given(st.dictionaries(st.sampled_from(list(SETTINGS)), values, max_size=2), st.sampled_from(list(TASKS)))
def test_settings_as_values_and_as_flags(chosen, task):
    assert settle(lambda: config_from_dict(REQUIRED | {"task": task}))
    chosen = REQUIRED | {"task": task} | chosen
    settle(lambda: config_from_dict(chosen))
    settle(lambda: parse_config([f"{flag(name)}={value}" for name, value in chosen.items()]))


def test_a_valid_config_file_is_accepted():
    assert settle(lambda: config_from_dict(REQUIRED | {"config": ROOT / "examples" / "demo.yaml"}))


@seeded
@given(splices, st.none() | st.binary(max_size=30))
@example([], b"lr: &a [*a]")
@example([], b"a: &a [1, 1]\n" + b"".join(b"%c: &%c [%s]\n" % (n + 1, n + 1, b"*%c," % n * 9) for n in range(97, 120)))
@example([], b"[" * 10**4)
def test_a_config_file(tmp_path, edits, noise):
    (tmp_path / "a.yaml").write_bytes(noise or spliced((ROOT / "examples" / "demo.yaml").read_bytes(), edits))
    settle(lambda: config_from_dict(REQUIRED | {"config": tmp_path / "a.yaml"}))


def test_a_deepspeed_config():
    def accepts(content):
        surroundings = Surroundings(deepspeed_file=DeepSpeedFile("a.json", content))
        return settle(lambda: config_from_dict(REQUIRED), surroundings)

    preset = json.loads((ROOT / "ds_configs" / "zero3_deepspeed_optimizer.json").read_text())
    assert accepts(preset)

    @seeded
    @given(st.data())
    def check(data):
        content = with_one_value_replaced(preset, data)
        if isinstance(content, dict):
            accepts(content)

    check()


def test_a_valid_lora_config_is_accepted(model_folder):
    settings = {"model_name": model_folder(), "lora_config": {"target_modules": ["q_proj"], "r": 4}}
    assert find_task("lm")(resolve(config_from_dict(REQUIRED | settings), Surroundings()))


@settings(seeded, max_examples=100)
@given(st.sampled_from([field.name for field in fields(peft.LoraConfig)]), values)
def test_a_lora_config(model_folder, name, value):
    settings = {"model_name": model_folder(), "lora_config": {"target_modules": ["q_proj"], name: value}}
    with suppress(UsageError):
        find_task("lm")(resolve(config_from_dict(REQUIRED | settings), Surroundings()))


@pytest.mark.parametrize("version", [1, 2])
def test_a_manifest(runs, tmp_path, version):
    source = ROOT / "tests" / "released" / "253f81a" / "lm-lora-dropout" / "interrupted" / "checkpoints" / "step-000002"
    if version == 2:
        source = runs.baseline().path / "checkpoints" / "step-000003"
    folder, whole = shutil.copytree(source, tmp_path / "step"), read_manifest(source)
    assert verify_checkpoint(folder) == whole

    @settings(seeded, max_examples=150)
    @given(st.data(), splices)
    def check(data, edits):
        (folder / "manifest.json").write_bytes(spliced((source / "manifest.json").read_bytes(), edits))
        with suppress(Damaged, UsageError):
            assert verify_checkpoint(folder) == whole
        changed = with_one_value_replaced(whole, data)
        if isinstance(changed, dict):
            write_manifest(folder, changed)  # with a checksum that fits
            with suppress(Damaged, UsageError):
                state = TrainState.from_json(verify_checkpoint(folder)["state"])
                assert isinstance(state.evaluations_since_best(Ranking("eval_loss", False)), int)

    check()
