"""Labels are read as their owner means them, and `predict` keeps what its rows hold."""

import json

import datasets
import pytest
import transformers

from tests.data.test_spreadsheets import workbook
from tests.runs import planned
from tests.tasks.rows import set_up
from trainloop import UsageError
from trainloop.commands import predict
from trainloop.config.flags import config_from_dict
from trainloop.data.io.label_columns import ClassColumn
from trainloop.data.io.readers import InMemoryReader
from trainloop.data.splits import held_out_lines

MOODS = datasets.ClassLabel(names=["calm", "angry", "sad"])


@pytest.fixture(autouse=True)
def classify(runs):
    set_up(runs, "classification")


def file_of(runs, labels, name="rows.jsonl"):
    return runs.file(name, [{"text": f"{name} cat {index}", "label": label} for index, label in enumerate(labels)])


def with_features(labels, feature=MOODS):
    features = datasets.Features({"text": datasets.Value("string"), "Label": feature})
    return datasets.Dataset.from_dict({"text": [f"a {label}" for label in labels], "Label": labels}, features)


def parquet_of(path, labels, feature=MOODS):
    with_features(labels, feature).to_parquet(path)
    return path


def prepared(runs, path, **settings):
    task, data = planned(config_from_dict(runs.settings(**{"train_path": path, "test_path": None} | settings)))
    task.grader(data.tests)
    return task, data


def labels_of(examples):
    return [example.extra["label"] for example in examples.fetch(range(len(examples)))]


@pytest.mark.parametrize(
    ("written", "settings", "meant", "classes"),
    [
        ([[1, 0], [0, 1]], {}, ["0", "1"], "0 1"),
        ([[1.0, 0.0, 0.0], "[0. 1. 0.]"], {"label_names": ["z", "y", "x"]}, ["z", "y"], "z y x"),
        ([[1, 1, 0], [0, 0, 0], [False, True, False]], {}, [["0", "1"], [], ["1"]], "0 1 2"),
        ([[0, 1], [1], [2, 0]], {}, [["0", "1"], ["1"], ["0", "2"]], "0 1 2"),
        (["['b' 'a']", "['a']"], {}, [["a", "b"], ["a"]], "a b"),
        (["b, a", "a;c", "a"], {"multi_label": True}, [["a", "b"], ["a", "c"], "a"], "a b c"),
        (["a,b", "c,d"], {}, ["a,b", "c,d"], "a,b c,d"),
        (["250.00", "250.0", "250", "3.1"], {}, ["250.00", "250.0", "250", "3.1"], "3.1 250 250.0 250.00"),
        ([-1, 0, 1], {}, ["-1", "0", "1"], "-1 0 1"),
        ([-1, 0, 1], {"label_names": ["0", "1"]}, ["0", "1"], "0 1"),
        (["nan", "eng"], {"label_names": ["nan", "eng"]}, ["nan", "eng"], "nan eng"),
    ],
)
def test_training_and_test_labels_are_read_as_meant(runs, written, settings, meant, classes):
    test_path = file_of(runs, written[1:], "test.jsonl")
    task, data = prepared(runs, file_of(runs, written), test_path=test_path, **settings)
    assert labels_of(data.train) == meant
    assert labels_of(data.tests["test"]) == meant[1 - len(written) :]
    assert task.objective.outputs == classes.split()
    assert task.multi_label == any(isinstance(label, list) for label in meant)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ([[1, 0, 0], [0, 1]], "2: .* for each of 3 classes"),
        ([[1, 0], [0.2, 0.8]], "2: .* probabilities"),
        ([0, 1, "#N/A"], "3: .* missing value"),
        ([0, 1, "NA"], "3: .* may stand for no label"),
        ([0, -1, 1, 2], "2: .* may stand for no label"),
        (["good", "bad", -1], "3: .* may stand for no label"),
        (["delay", "delay, damage"], "2: .* add --multi-label"),
    ],
)
def test_doubtful_labels_are_refused_by_line(runs, written, message):
    with pytest.raises(UsageError, match=f"rows.jsonl:{message}"):
        prepared(runs, file_of(runs, written))


def test_test_size_keeps_the_shares_of_one_hot_labels(runs):
    _, data = prepared(runs, file_of(runs, [[1, 0]] * 8 + [[0, 1]] * 4), test_size=0.25)
    assert sorted(labels_of(data.tests["rows"])) == ["0", "0", "1"]


def test_a_column_for_each_class(runs, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("text,Toxic,spam\na,1,0\nb,1,1\nc,0,0\n")
    with pytest.raises(UsageError, match="--label-columns toxic spam"):
        prepared(runs, path)
    task, data = prepared(runs, path, label_columns=["spam", "Toxic"])
    assert labels_of(data.train) == [["Toxic"], ["Toxic", "spam"], []] and task.objective.outputs == ["spam", "Toxic"]


def test_a_class_label_gives_its_names_in_their_order_and_minus_one_is_none(runs, tmp_path, capsys):
    path = parquet_of(tmp_path / "rows.parquet", [1, -1, 0])
    task, data = prepared(runs, path)
    assert labels_of(data.train) == ["angry", "calm"] and task.objective.outputs == MOODS.names
    assert "1 dropped because the label is -1" in capsys.readouterr().err
    assert labels_of(prepared(runs, path, label_names=["0", "1"])[1].train) == ["1", "0"]


def test_lists_of_class_labels_in_memory_and_on_disk(runs, tmp_path):
    rows = with_features([[0, 1], [2]], datasets.Sequence(MOODS))
    reader = InMemoryReader("rows", rows, ["text", ClassColumn("label")])
    assert [record.row["label"] for _, record in reader] == [["calm", "angry"], ["sad"]]
    rows.save_to_disk(tmp_path / "saved")
    assert labels_of(prepared(runs, tmp_path / "saved")[1].train) == [["angry", "calm"], ["sad"]]


def test_a_test_set_without_labels_is_sent_to_predict(runs, tmp_path):
    for test_path in (parquet_of(tmp_path / "test.parquet", [-1, -1]), file_of(runs, [-1, -1], "test.jsonl")):
        with pytest.raises(UsageError, match=r"has no labels.*trainloop predict"):
            prepared(runs, file_of(runs, [0, 1]), test_path=test_path)


def test_regression_learns_and_holds_out_the_values_of_rounded_cells(runs, tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["text", "label"], ["a", (0.49, "0")], ["b", (0.49, "0%")]])
    _, data = prepared(runs, path, regression=True, test_size=0.5)
    assert labels_of(data.train) == [json.loads(line)["label"] for line in held_out_lines(data)] == [0.49]


def test_predict_keeps_columns_and_lines_and_counts_cuts(model_folder, tmp_path, capsys):
    folder = tmp_path / "classifier"
    transformers.AutoModelForSequenceClassification.from_pretrained(model_folder("bert")).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model_folder("bert")).save_pretrained(folder)
    long = "the cat " * 600
    (tmp_path / "rows.csv").write_text(f"Our ID,Text,label\n007,a cat,old\n,,\nOur ID,Text,label\n9,{long},\n")
    capsys.readouterr()
    assert predict.main([str(folder), "--file", str(tmp_path / "rows.csv")]) == 0
    printed = capsys.readouterr()
    lines = list(map(json.loads, printed.out.splitlines()))
    assert all(line.pop("label").startswith("LABEL_") and line.pop("score") >= 0.5 for line in lines)
    assert lines == [
        {"Our ID": "007", "text": "a cat", "input_label": "old", "line": 2, "cut": False},
        {"Our ID": "9", "text": long, "input_label": "", "line": 5, "cut": True},
    ]
    assert "1 of 2 rows are cut" in printed.err
