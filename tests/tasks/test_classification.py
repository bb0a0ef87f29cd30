"""--task classification, against transformers' own forward, its pipeline and scikit-learn."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import tokenizers
import torch
import transformers
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from tests import tiny
from tests.runs import BACKENDS, LORA, assert_same_run, mostly_slow, planned
from tests.tasks.rows import labelled, set_up, text
from trainloop import UsageError
from trainloop.config.flags import config_from_dict
from trainloop.grading.row_metrics import Answer
from trainloop.models.classifier.logits import Unpadding, attend_side_by_side, unpadded_attention
from trainloop.tasks.classification.objectives import macro_f1
from trainloop.training.plan import make_plan

CLASSES = ["blue", "green", "red"]


@pytest.fixture(autouse=True)
def classify(runs):
    set_up(runs, "classification")


def rows_of(kind, count, seed=0):
    rows, generator = labelled(count, seed), random.Random(seed)
    for index, row in enumerate(rows):
        if kind == "several":
            row["label"] = generator.sample(CLASSES, index % 4)
        if kind == "number":
            row["label"] = generator.random()
    return rows


def use(runs, train, test):
    runs.common |= {"train_path": runs.file("train.jsonl", train), "test_path": runs.file("test.jsonl", test)}


def loaded(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "one"),
        ("bert", "several"),
        ("bert", "number"),
        *(
            pytest.param(family, "one", marks=pytest.mark.slow)
            for family in [*tiny.ENCODERS, "gpt2", "gemma2", "bloom"]
        ),
    ],
)
def test_loss_and_gradient_are_those_of_transformers_row_by_row(runs, model_folder, family, kind):
    rows = rows_of(kind, 6)
    use(runs, rows, rows)
    settings = {"regression": kind == "number", "global_batch_size": 6, "max_grad_norm": 0, "lr": 1e-30}
    run = runs.train(model_name=model_folder(family), **settings)
    packs = family not in ("bloom", "deberta-v2", "modernbert")
    assert run.summary["route"].startswith("packed" if packs else "padded")

    model, tokenizer = loaded(run.model)  # the rate has left it where it started
    losses = []
    for row in rows:
        target = row["label"]
        if kind != "number":
            target = CLASSES.index(target) if kind == "one" else [float(name in target) for name in CLASSES]
        losses.append(model(torch.tensor([tokenizer.encode(row["text"])]), labels=torch.tensor([target])).loss)
    loss = torch.stack(losses).mean()
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], rel=1e-5)
    assert run.summary["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {f"model.{name}": parameter.grad / 10 for name, parameter in model.named_parameters()}
    torch.testing.assert_close(run.tensors(1, "exp_avg"), expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", "one", {"lora_config": LORA}),
        ("bert", "several", {"lora": True}),
        ("bert", "number", {"regression": True}),
        *(pytest.param(name, "one", {"lora": True}, marks=pytest.mark.slow) for name in [*tiny.ENCODERS, "gpt2"]),
        pytest.param("llama", "one", {"unfreeze": ["*.mlp"]}, marks=pytest.mark.slow),
    ],
)
def test_the_pipeline_predict_and_the_metrics_agree(runs, model_folder, command, family, kind, settings):
    test = rows_of(kind, 20, seed=1)
    use(runs, rows_of(kind, 12), test)
    run = runs.train(model_name=model_folder(family), lr=1e-2, **settings)
    summary, texts, expected = run.summary, [row["text"] for row in test], [row["label"] for row in test]
    assert summary["expected_lora_parameters"] in (None, summary["trainable_parameters"])
    unlabelled = runs.file("new.jsonl", [{"text": each} for each in texts])
    printed = list(map(json.loads, command("predict", run.path, "--file", unlabelled).splitlines()))
    assert [line["text"] for line in printed] == texts

    piped = transformers.pipeline("text-classification", model=str(run.model), top_k=None)(texts)
    if kind == "number":
        found = [scores[0]["score"] for scores in piped]
        assert [line["label"] for line in printed] == pytest.approx(found, abs=1e-5)
        reference = {"rmse": metrics.root_mean_squared_error(expected, found), "mean/rmse": np.std(expected)}
        reference |= {"mae": metrics.mean_absolute_error(expected, found)}
        reference |= {"pearson": scipy.stats.pearsonr(expected, found).statistic}
    elif kind == "several":
        found = [[each["label"] for each in scores if each["score"] > 0.5] for scores in piped]
        assert [line["label"] for line in printed] == found and any(found)
        expected, found = (MultiLabelBinarizer(classes=CLASSES).fit_transform(each) for each in (expected, found))
        reference = {f"{mean}_f1": metrics.f1_score(expected, found, average=mean) for mean in ("micro", "macro")}
        reference |= {"accuracy": metrics.accuracy_score(expected, found)}
    else:
        found = [scores[0]["label"] for scores in piped]
        assert [line["label"] for line in printed] == found
        assert [line["score"] for line in printed] == pytest.approx([scores[0]["score"] for scores in piped], abs=1e-5)
        reference = {"accuracy": metrics.accuracy_score(expected, found), "majority/accuracy": 7 / 20}
        reference |= {"macro_f1": metrics.f1_score(expected, found, average="macro")}
        reference |= {"majority/macro_f1": metrics.f1_score(expected, ["red"] * 20, average="macro")}
    assert {name: summary[name] for name in reference} == pytest.approx(reference, abs=1e-4)
    assert summary["headline"] == {"one": "accuracy", "several": "micro_f1", "number": "rmse"}[kind]


def test_a_pair_gets_its_token_types_and_is_cut_as_the_pipeline_cuts_it(runs, tmp_path, command):
    folder = tiny.save(tmp_path / "bert", "bert")
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    tokenizer.save_pretrained(folder)
    generator = random.Random(0)
    rows = [{"A": text(generator, 20), "B": text(generator, 20), "kind": index % 2} for index in range(8)]
    use(runs, rows, rows)
    run = runs.train(model_name=folder, text_field=["A", "B"], label_field="kind", ctx_len=24)

    pipeline = transformers.pipeline("text-classification", model=str(run.model), truncation=True)
    assert 1 in pipeline.tokenizer("a", "b")["token_type_ids"]
    piped = pipeline([{"text": row["A"], "text_pair": row["B"]} for row in rows])
    printed = map(json.loads, command("predict", run.path, "--file", runs.common["test_path"]).splitlines())
    assert [{"label": line["label"], "score": pytest.approx(line["score"], abs=1e-5)} for line in printed] == piped


@pytest.mark.parametrize("family", mostly_slow(["roberta", "llama"], "roberta"))
def test_no_layout_changes_the_run_although_the_model_has_dropout(runs, model_folder, family):
    runs.common["model_name"] = model_folder(family, attention_dropout=0.3)
    plain = runs.train("plain", no_fast_path=True, batch_size_per_device=1, eval_batch_size_per_device=1)
    assert_same_run(runs.train(), plain)
    assert runs.train("dropout", disable_dropout=False).column("grad_norm") != pytest.approx(plain.column("grad_norm"))


def test_class_weights(runs):
    rows = [row | {"label": "rare" if index == 0 else "usual"} for index, row in enumerate(labelled(4))]
    use(runs, rows, rows)
    balanced = runs.train("balanced", class_weights="balanced", lr=1e-30)
    model, tokenizer = loaded(balanced.model)
    logprobs = [model(torch.tensor([tokenizer.encode(row["text"])])).logits[0].log_softmax(0) for row in rows]
    rare, usual = -logprobs[0][0].item(), -sum(each[1].item() for each in logprobs[1:])
    assert balanced.column("train_loss_batch") == pytest.approx([(rare + usual / 3) / 2])
    assert balanced.summary["eval_loss"] == pytest.approx((rare + usual) / 4)
    named = runs.train("named", class_weights={"rare": 5})
    assert named.column("train_loss_batch") == pytest.approx([(5 * rare + usual) / 4])
    with pytest.raises(UsageError, match=r"names 'rar', which is no label\. Did you mean rare"):
        runs.train("typo", class_weights={"rar": 5})


def test_test_size_keeps_the_shares_and_a_row_of_every_class(runs):
    names = ["a"] * 60 + ["b"] * 25 + ["c"] * 10 + ["d"] * 4 + ["e"]
    rows = [row | {"label": name} for row, name in zip(labelled(100), names, strict=True)]
    run = runs.train(train_path=runs.file("all.jsonl", rows), test_path=None, test_size=0.2, max_steps=1)
    held_out = [json.loads(line)["label"] for line in (run.path / "held_out.jsonl").read_text().splitlines()]
    assert Counter(held_out) == {"a": 12, "b": 5, "c": 2, "d": 1}


@pytest.mark.parametrize(
    ("cells", "listing", "warning"),
    [
        (["10", "2.0", "2", "-1"], "3: -1, 2, 10", ""),
        (["TRUE", "false", "True", "FALSE"], "2: false, true", ""),
        (["\"['b', 'a']\"", '"[""c""]"', "[]", "[odd]"], "4: [odd], a, b, c", ""),
        (["0.5", "1.5", "2", "2"], "3: 0.5, 1.5, 2", "add --regression"),
    ],
)
def test_labels_as_tables_hold_them(runs, tmp_path, capsys, cells, listing, warning):
    (tmp_path / "rows.csv").write_text("Text,Label\n" + "".join(f"a cat,{cell}\n" for cell in cells))
    settings = runs.settings(train_path=tmp_path / "rows.csv", test_path=None, warmup_steps=0)
    task, _ = planned(config_from_dict(settings))
    assert task.describe()["Labels"] == listing
    log = capsys.readouterr().err
    assert warning in log and ("warning" in log) == bool(warning)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (["red", "blue"], ["red", "blu"], "test.jsonl:2: the label 'blu' is not among .* Did you mean blue"),
        (["red", "blue"], [["red", "blue"]], "test.jsonl:1: the row has 2 labels"),
        (["red", "red"], ["red"], "only the label red"),
        (["Spam", "spam", "ham"], ["ham"], r"case, spaces or form: 'Spam' \(1 rows\) and 'spam' .*--label-names"),
        (["a b", "a  b", "c"], ["c"], "differ only in case, spaces or form"),
        (["café", "cafe\u0301", "c"], ["c"], r"form: 'cafe\\u0301' .* and 'caf\\xe9'"),
        (["a", "a\u200b", "c"], ["c"], "differ only in"),
        (["1", "1.00", "2"], ["2"], "differ only in"),
    ],
)
def test_labels_that_do_not_fit_are_refused(runs, train, test, message):
    use(runs, *([{"text": f"a {name}", "label": name} for name in names] for names in (train, test)))
    with pytest.raises(UsageError, match=message):
        runs.train()


def test_a_head_is_kept_only_for_the_same_labels(runs):
    first = runs.baseline()
    same = runs.train("same", model_name=str(first.model), lr=1e-30)
    torch.testing.assert_close(same.weights, first.weights)
    other = runs.train("other", model_name=str(first.model), lr=1e-30, label_names=CLASSES[::-1])
    assert not torch.allclose(other.weights["score.weight"], first.weights["score.weight"])
    wider = runs.train("wider", model_name=str(first.model), label_names=[*CLASSES, "pink"], as_test=True)
    assert wider.weights["score.weight"].shape == (4, 32)


@pytest.mark.slow
@pytest.mark.no_shortcuts
def test_the_report_compare_and_a_checkpoint(runs, model_folder, command, tmp_path):
    rows = [{"text": f"{name} {name} {index}", "label": name} for index, name in enumerate(CLASSES * 8)]
    new = [row | {"text": f"{row['text']} a"} for row in rows]
    use(runs, rows, [*new, {"text": "red red <b>", "label": "blue"}])
    run = runs.train(model_name=model_folder("bert"), lora=True, num_epochs=5, lr=1e-2, global_batch_size=8)
    confused, mistakes = run.events("samples")[-1]["tables"]
    assert confused["rows"] == [[1, "blue", "red"]]
    assert mistakes["rows"][0][1:] == [f"{runs.common['test_path']}:25", "red red <b>", "blue", "red"]
    assert "red red &lt;b&gt;" in (run.path / "report.html").read_text()

    table = command("compare", run.path, "--output", tmp_path / "page.html")
    assert table.count("better") == 3 and "no interval" not in table
    last, file = run.path / "checkpoints" / "step-000015", runs.common["test_path"]
    assert command("predict", last, "--file", file) == command("predict", run.path, "--file", file)
    command("merge", last, "--output-dir", tmp_path / "whole")
    assert loaded(tmp_path / "whole")[0].config.id2label == dict(enumerate(CLASSES))
    assert "holds a classifier" in command("generate", run.path, "--prompt", "a", status=2)

    again = {"model_name": model_folder("bert"), "init_adapter": str(run.model / "adapter"), "max_steps": 1}
    assert runs.train("again", lr=1e-30, **again).summary["eval_loss"] == pytest.approx(run.summary["eval_loss"], 1e-4)
    with pytest.raises(UsageError, match="a head for other labels"):
        runs.train("other", label_names=CLASSES[::-1], **again)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_sharded_ranks_replace_a_head_of_another_size(runs, two_ranks, backend):
    runs.common |= {"model_name": str(runs.baseline().model), "label_names": [*CLASSES, "pink"], "lr": 1e-4}
    assert_same_run(two_ranks.train(runs, "run", **BACKENDS[backend]), runs.baseline())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_4bit_base_keeps_its_head_whole(runs, model_folder, family):
    run = runs.train(model_name=model_folder(family, hidden_size=64, intermediate_size=64), load_in_4bit=True)
    assert run.summary["expected_lora_parameters"] == run.summary["trainable_parameters"]
    assert loaded(run.model)[0].config.id2label == dict(enumerate(CLASSES))


def test_the_default_rate_follows_the_width(runs, model_folder):
    def rate(**settings):
        settings = runs.settings(
            model_name=model_folder("bert", hidden_size=384), lora=False, lora_config=None, **settings
        )
        return make_plan(config_from_dict(settings)).config.optim.lr

    assert (rate(lr=None), rate(lr=5e-5)) == (1.4e-4, 5e-5)


def test_the_attention_for_gpus_equals_that_for_cpus():
    unpadding = Unpadding.of(torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]]))
    packed = torch.randn(3, 1, 2, 7, 4).unbind()
    found = attend_side_by_side(torch.nn.functional.scaled_dot_product_attention, unpadding, *packed)
    torch.testing.assert_close(found, unpadded_attention(None, *packed, None, unpadding)[0])


def test_macro_f1_is_a_mean_over_the_classes_of_the_test_rows():
    expected, found = ["red"] * 5 + ["blue"] * 4, ["red"] * 4 + ["rare", "blue", "blue", "blue", "odd"]
    pairs = zip(expected, found, strict=True)
    answers = [Answer(0, "", "", "", "", details={"expected": one, "predicted": other}) for one, other in pairs]
    value = macro_f1({"odd": 0, "red": 1, "blue": 2, "rare": 3}).over_answers(answers)
    assert value == pytest.approx(metrics.f1_score(expected, found, average="macro", labels=["red", "blue"]))
