"""A classifier with one output, against torch's binary cross-entropy, transformers and sentence-transformers."""

import json
import random

import datasets
import pytest
import torch
import transformers
from sklearn import metrics
from torch.nn.functional import binary_cross_entropy_with_logits

import trainloop
from tests import tiny
from tests.faults import injected
from tests.runs import LORA, assert_same_run, first_are_quick
from tests.tasks.rows import set_up, text
from trainloop import UsageError

UNCHANGED = 1e-30  # as a rate


def pairs(labels, seed=0, words=5):
    generator = random.Random(seed)
    return [{"query": text(generator, 3), "passage": text(generator, words), "label": label} for label in labels]


def use(runs, train, test=None):
    runs.common |= {"train_path": runs.file("train.jsonl", train), "test_path": runs.file("test.jsonl", test or train)}


def save_reranker(folder, family="bert", **overrides):
    config = tiny.model(family, num_labels=1, pad_token_id=1, initializer_range=0.3, **overrides).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer(chat_template=None).save_pretrained(folder)
    return str(folder)


def cross_encoder(folder, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), **options)


def texts_of(rows):
    return [(row["query"], row["passage"]) for row in rows]


def plain_forward(folder, rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model, torch.cat([model(torch.tensor([tokenizer.encode(*pair)])).logits[0] for pair in texts_of(rows)])


def predicted(command, model, file):
    printed = command("predict", model, "--file", file, "--text-field", "query", "passage")
    return list(map(json.loads, printed.splitlines()))


@pytest.fixture(autouse=True)
def base(runs, tmp_path):
    set_up(runs, "classification")
    runs.common |= {"model_name": save_reranker(tmp_path / "base"), "text_field": ["query", "passage"]}
    use(runs, pairs([0, 1, 1, 0, 1, 1]))
    return runs.common["model_name"]


@pytest.mark.parametrize(("family", "weight"), first_are_quick(1, [("bert", 3), ("llama", 1), ("roberta", 1)]))
def test_loss_and_gradient_are_those_of_binary_cross_entropy(runs, tmp_path, family, weight):
    folder, rows = save_reranker(tmp_path / family, family), pairs([0, 1, 1, 0, 1, 1])
    run = runs.train(model_name=folder, global_batch_size=6, max_grad_norm=0, lr=UNCHANGED, class_weights={"1": weight})
    model, logits = plain_forward(folder, rows)
    targets = torch.tensor([float(row["label"]) for row in rows])
    loss = binary_cross_entropy_with_logits(logits, targets, pos_weight=torch.tensor(weight))
    loss.backward()
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], rel=1e-5)
    assert run.summary["eval_loss"] == pytest.approx(binary_cross_entropy_with_logits(logits, targets).item(), rel=1e-5)
    expected = {f"model.{name}": parameter.grad / 10 for name, parameter in model.named_parameters()}
    torch.testing.assert_close(run.tensors(1, "exp_avg"), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora_config", [None, LORA])
@pytest.mark.parametrize("saved_by", ["transformers", "an early CrossEncoder", "CrossEncoder"])
def test_with_unchanged_weights_the_export_scores_as_its_base(runs, tmp_path, command, saved_by, lora_config):
    early = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    overrides = early if saved_by == "an early CrossEncoder" else {}
    folder = save_reranker(tmp_path / "long", max_position_embeddings=600, **overrides)
    if saved_by == "CrossEncoder":
        options = {"prompts": {"search": "find a "}, "default_prompt_name": "search", "max_length": 40}
        cross_encoder(folder, activation_fn=torch.nn.Tanh(), **options).save(str(folder := tmp_path / "saved"))
    rows = pairs([0, 1, 1, 0])
    rows[0]["passage"] = "a cat " * 400  # beyond the task's own --ctx-len, and beyond the model's positions
    use(runs, rows)
    run = runs.train(model_name=str(folder), lr=UNCHANGED, lora_config=lora_config)

    before, after = cross_encoder(folder), cross_encoder(run.model)
    assert after.predict(texts_of(rows)) == pytest.approx(before.predict(texts_of(rows)), abs=1e-5)
    torch.testing.assert_close(plain_forward(run.model, rows[1:])[1], plain_forward(folder, rows[1:])[1])
    probabilities = before.predict(texts_of(rows), activation_fn=torch.nn.Sigmoid())
    for model in (folder, run.path, run.path / "checkpoints" / "step-000001"):
        scores = [line["score"] for line in predicted(command, model, runs.common["test_path"])]
        assert scores == pytest.approx(probabilities, abs=1e-5)


@pytest.mark.parametrize("lora_config", first_are_quick(1, [None, LORA]))
def test_predict_and_the_metrics_follow_the_trained_model(runs, base, command, lora_config):
    rows = pairs([0, 1] * 10, seed=1)
    use(runs, pairs([0, 1] * 4), rows)
    run = runs.train(lora_config=lora_config)
    logits = plain_forward(run.model, rows)[1].detach()
    found, expected = (logits > 0).int().tolist(), [row["label"] for row in rows]
    assert set(found) == {0, 1} and not torch.allclose(logits, plain_forward(base, rows)[1], atol=1e-3)
    printed = predicted(command, run.path, runs.common["test_path"])
    assert [line["score"] for line in printed] == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)
    assert [line["label"] for line in printed] == list(map(str, found))
    assert run.summary["accuracy"] == pytest.approx(metrics.accuracy_score(expected, found))
    assert run.summary["macro_f1"] == pytest.approx(metrics.f1_score(expected, found, average="macro"))


@pytest.mark.slow
def test_it_is_its_own_baseline(runs, base, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `compare` writes its page there
    rows = pairs([0] * 60, seed=1)
    logits = plain_forward(base, rows)[1]
    rows = [row | {"label": int(logit > 0)} for row, logit in zip(rows, logits, strict=True)]
    use(runs, [row | {"label": 1 - row["label"]} for row in pairs([0, 1] * 4)], rows)
    flags = ["--task", "classification", "--text-field", "query", "passage", "--test-path", runs.common["test_path"]]
    assert json.loads(command("evaluate", base, *flags))["accuracy"] == 1
    same, wrecked = runs.train("same", lr=UNCHANGED), runs.train("wrecked", lr=0.1)
    found = json.loads(command("compare", same.path, "--json"))
    assert found["base"]["accuracy"] == found[str(same.path)]["accuracy"] == 1
    assert "worse" in command("compare", wrecked.path)


@pytest.mark.parametrize(
    ("low", "high", "names"),
    first_are_quick(2, [(False, True, None), ("other", "match", ["other", "match"]), ("0.0", "TRUE", None)]),
)
def test_two_labels_stand_for_zero_and_one(runs, low, high, names):
    reference = runs.train("numbers")
    use(runs, pairs([low, high, high, low, high, high]))
    assert_same_run(runs.train(label_names=names), reference, tolerance=0)


def test_a_class_label_gives_its_numbers(runs, tmp_path):
    rows = datasets.Dataset.from_list(pairs([0, 1, 1, 0, 1, 1]))
    rows.cast_column("label", datasets.ClassLabel(names=["other", "match"])).to_parquet(file := tmp_path / "a.parquet")
    assert_same_run(runs.train(train_path=str(file), test_path=str(file)), runs.train("numbers"), tolerance=0)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([0, 1, 2], {"skip_bad_rows": True}, "train.jsonl:3: the label is '2', and the model has one output"),
        ([1, 0.8], {}, "the label is '0.8'.* add --regression"),
        (["match", "other"], {}, "that of a low score and then that of a high one as --label-names"),
        ([1, 1], {}, "only the label 1"),
        ([[0], [1], []], {}, "the row has 0 labels"),
        (["a", "b", "c"], {"label_names": ["a", "b", "c"]}, "add --output-per-class"),
        (["a", "b"], {"multi_label": True}, "add --output-per-class"),
    ],
)
def test_labels_that_one_output_cannot_learn_are_refused(runs, labels, settings, message):
    use(runs, pairs(labels))
    with pytest.raises(UsageError, match=message):
        runs.train(**settings)


@pytest.mark.slow
def test_a_cross_encoder_that_reads_or_scores_in_another_way_is_refused(runs, base, tmp_path, model_folder):
    cross_encoder(model_folder("llama")).save(str(tmp_path / "causal"))
    with pytest.raises(UsageError, match="a LogitScore module"):
        runs.train(model_name=str(tmp_path / "causal"))
    model = cross_encoder(base)
    model[0].processing_kwargs = {"text": {"truncation": "only_second"}}
    model.save(str(tmp_path / "other"))
    with pytest.raises(UsageError, match="processing_kwargs"):
        runs.train(model_name=str(tmp_path / "other"))
    run = runs.train(model_name=str(tmp_path / "other"), output_per_class=True)
    assert cross_encoder(run.model).predict([("a", "cat")]).shape == (1, 2)


def test_predict_gives_the_number_of_a_regression_model(runs, tmp_path, command):
    folder = save_reranker(tmp_path / "number", problem_type="regression")
    scores = [line["score"] for line in predicted(command, folder, runs.common["test_path"])]
    assert scores == pytest.approx(plain_forward(folder, pairs(range(6)))[1].tolist(), abs=1e-5)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_resumes_with_the_head_that_it_began_with(runs, is_released):
    """A released version had no --output-per-class, and gave every class an output."""
    runs.common |= {"max_steps": 3}
    whole = runs.train("whole", output_per_class=is_released)
    assert len(whole.weights["classifier.weight"]) == (2 if is_released else 1)
    with injected("stop", [1]):
        run = runs.train(output_per_class=is_released)
    if is_released:
        run.remove_from_manifests("settings", "output_per_class")
    assert_same_run(runs.train(resume=True), whole, tolerance=0)


def test_a_released_run_is_not_compared_with_a_head_that_it_never_had(runs):
    """Its classes are in the order of the alphabet, so the base's low score would stand for a match."""
    use(runs, pairs(["match", "other", "other", "other"]), pairs(["match", *["other"] * 9], seed=1))
    run = runs.train(output_per_class=True)
    record = json.loads((run.model / "trainloop.json").read_text())
    del record["settings"]["output_per_class"]
    (run.model / "trainloop.json").write_text(json.dumps(record))
    assert trainloop.compare(run.path)["base"]["accuracy"] == 0.9  # that of the majority's label


@pytest.mark.slow
def test_a_cross_encoder_puts_no_sigmoid_on_a_regression(runs, base):
    rows = pairs([0.5, 1.5, 3.0, 2.5])
    use(runs, rows)
    folder = runs.train(regression=True, as_test=True).model
    _, values = plain_forward(folder, rows)
    torch.testing.assert_close(torch.tensor(cross_encoder(folder).predict(texts_of(rows))), values)


@pytest.mark.slow
def test_a_base_that_is_marked_as_a_regression_keeps_its_activation(runs, tmp_path):
    folder, texts = save_reranker(tmp_path / "marked", problem_type="regression"), texts_of(pairs([0, 1]))
    run = runs.train(model_name=folder, lr=UNCHANGED)
    assert cross_encoder(run.model).predict(texts) == pytest.approx(cross_encoder(folder).predict(texts), abs=1e-5)


@pytest.mark.slow
def test_a_regression_starts_from_the_scores_of_its_base(runs, base, tmp_path):
    options = {"prompts": {"search": "find a "}, "default_prompt_name": "search", "max_length": 12}
    cross_encoder(base, **options).save(folder := str(tmp_path / "saved"))
    rows = pairs([0.5, 1.5, 3.0, 2.5], words=9)
    use(runs, rows)
    run = runs.train(model_name=folder, regression=True, lr=UNCHANGED)
    values = cross_encoder(folder).predict(texts_of(rows), activation_fn=torch.nn.Identity())
    assert cross_encoder(run.model).predict(texts_of(rows)) == pytest.approx(values, abs=1e-5)
    assert run.summary["mae"] == pytest.approx(metrics.mean_absolute_error([0.5, 1.5, 3.0, 2.5], values), abs=1e-5)
    assert "# A fine-tuned model" in (run.model / "README.md").read_text()
