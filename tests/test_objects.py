"""`trainloop.train` with a model, a tokenizer, rows and callbacks as Python objects."""

import json
import statistics

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers

import trainloop
from tests import reference, tiny
from tests.runs import LORA, assert_same_run, first_are_quick
from tests.tasks.rows import TASKS, letters, said, set_up
from trainloop import UsageError

WITHOUT_FILES = {"train_path": None, "test_path": None}


def load(runs):
    if runs.common.get("task") in ("classification", "reward"):
        return transformers.AutoModelForSequenceClassification.from_pretrained(runs.common["model_name"])
    return transformers.AutoModelForCausalLM.from_pretrained(runs.common["model_name"])


@pytest.mark.filterwarnings("error:You are trying to modify a model with PEFT")
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_model_is_trained_in_place_as_its_folder_would_be_and_stays_usable(runs, lora):
    model, tokenizer = load(runs), tiny.tokenizer()
    settings = {"lora_config": lora, "memory_limit": 0.001}  # so that activations are recomputed
    trainloop.train(model=model, tokenizer=tokenizer, **runs.settings(model_name=None, **settings))
    assert_same_run(runs["run"], runs.baseline(**settings), tolerance=0)

    batch = tokenizer(["a cat", "the dog ran"], padding=True, return_tensors="pt")
    torch.testing.assert_close(model(**batch).logits, reference.load(runs["run"].model)[0](**batch).logits)
    assert not model.training and not any(layer.gradient_checkpointing for layer in model.model.layers)


def test_a_deep_model_built_in_python_needs_its_tokenizer_and_keeps_what_is_frozen(runs):
    model = tiny.model(num_hidden_layers=5)
    frozen = model.model.embed_tokens.weight.requires_grad_(False).clone()
    with pytest.raises(UsageError, match="tokenizer="):
        runs.train(model=model, model_name=None)
    run = runs.train(model=model, tokenizer=tiny.tokenizer(), model_name=None)
    assert run.summary["route"].startswith("packed") and len(model.model.layers) == 5
    assert torch.equal(run.weights["model.embed_tokens.weight"], frozen)
    assert run.summary["eval_loss"] == pytest.approx(reference.eval_loss(run.model, runs.common["test_path"]), abs=1e-5)


def test_added_tokens_leave_the_users_tokenizer_alone(runs, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    tokenizer = tiny.tokenizer()
    run = runs.train(tokenizer=tokenizer, special_token_path=tmp_path / "tokens.json", as_test=True)
    assert (len(tokenizer), len(reference.load(run.model)[1])) == (tiny.VOCAB, tiny.VOCAB + 1)


@pytest.mark.parametrize("task", first_are_quick(2, TASKS))
def test_every_task_takes_objects(runs, task):
    set_up(runs, task, as_test=True)
    rows = TASKS[task][0]
    objects = {"model": load(runs), "train_data": rows(11), "test_data": pd.DataFrame(rows(9, seed=1))}
    run, from_files = runs.train(model_name=None, **WITHOUT_FILES, **objects), runs.baseline()
    assert_same_run(run, from_files, tolerance=0)


@pytest.mark.parametrize(("family", "lora"), [("bert", None), ("llama", LORA)], ids=["encoder", "decoder-lora"])
def test_a_classifier_is_trained_in_place_and_exported_with_the_users_changes(runs, model_folder, family, lora):
    set_up(runs, "classification", model_name=model_folder(family))
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(runs.common["model_name"], num_labels=3)
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained(runs.folder / "changed")
    transformers.AutoTokenizer.from_pretrained(runs.common["model_name"]).save_pretrained(runs.folder / "changed")

    run = runs.train(model=model, model_name=None, lora_config=lora)
    assert_same_run(run, runs.train("saved", model_name=runs.folder / "changed", lora_config=lora), tolerance=0)
    batch = transformers.AutoTokenizer.from_pretrained(run.model)(["a cat", "the dog ran"], padding=True)
    batch = batch.convert_to_tensors("pt")
    torch.testing.assert_close(model(**batch).logits, classifier.from_pretrained(run.model)(**batch).logits)
    assert model.config.id2label == {0: "blue", 1: "green", 2: "red"}


def test_a_language_model_is_no_classifier(runs):
    model = load(runs)
    set_up(runs, "classification")
    with pytest.raises(UsageError, match=r"not a classifier\. Load it with AutoModelForSequenceClassification"):
        runs.train(model=model, model_name=None)


@pytest.mark.parametrize("container", [list, tuple, datasets.Dataset.from_list, pd.DataFrame])
def test_rows_in_memory_train_as_their_file_does(runs, container):
    """A table fills each row's missing columns with None or NaN."""
    chat = {"messages": said("user", "a cat") + said("assistant", "yes")}
    rows = [{"prompt": "a", "completion": " dog", "text": None, "messages": None}, {"text": "the cat sat"}, chat]
    clean = [{name: value for name, value in row.items() if value is not None} for row in rows]
    given = container(rows if container not in (list, tuple) else clean)
    run = runs.train(train_data=given, test_data=given, **WITHOUT_FILES)
    path = runs.file("rows.jsonl", clean)
    assert_same_run(run, runs.baseline(train_path=path, test_path=path), tolerance=0)


def test_arrays_in_cells_are_lists(runs):
    messages = said("user", "a cat") + said("assistant", "yes")
    frame = pd.DataFrame({"Messages": [np.array(messages)]})
    run = runs.train(train_data=frame, **WITHOUT_FILES)
    assert_same_run(run, runs.train("list", train_data=[{"messages": messages}], **WITHOUT_FILES), tolerance=0)


def test_changed_rows_are_tokenised_again_and_refused_by_a_resume(runs):
    rows = tiny.rows(11)
    runs.train(train_data=rows, train_path=None, max_steps=1)
    rows[3]["completion"] += " no"
    with pytest.raises(UsageError, match="the training data changed"):
        runs.train(train_data=rows, train_path=None, max_steps=2, resume=True)


def test_callbacks_get_every_event_as_the_file_has_it(runs):
    events = []
    run = runs.train(callbacks=[events.append, lambda event: event.clear()], eval_steps=2)
    assert events == [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", ["step", "eval"])
def test_a_callback_stops_the_run_with_an_evaluation_a_checkpoint_and_an_export(runs, kind):
    def stop_at_two(event):
        return "stop" if (event["event"], event["step"]) == (kind, 2) else None

    run = runs.train(callbacks=[stop_at_two], max_steps=9, eval_steps=2 if kind == "eval" else None)
    assert (run.summary["status"], run.summary["steps"], run.checkpoints) == ("early_stopped", 2, [2])
    assert run.summary["eval_loss"] == pytest.approx(reference.eval_loss(run.model, runs.common["test_path"]), abs=1e-5)


def test_a_run_on_objects_resumes_from_fresh_ones_and_its_config_asks_for_them(runs, command):
    def fail_at_three(event):
        assert event["step"] < 3, "a fault on purpose"

    settings = {"model_name": None, "lora_config": LORA, "max_steps": 5, "save_steps": 2}
    with pytest.raises(AssertionError, match="on purpose"):
        runs.train(model=load(runs), callbacks=[fail_at_three], **settings)
    assert runs["run"].summary["status"] == "failed"
    assert "got model= as a Python object" in command(
        "finetune", "--config", runs["run"].path / "config.yaml", "--resume", status=2
    )
    resumed = runs.train(model=load(runs), resume=True, **settings)
    assert_same_run(resumed, runs.baseline(lora_config=LORA, max_steps=5), tolerance=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"callbacks": [print], "num_devices": 2}, "cannot get Python objects: callbacks.*torchrun"),
        ({"train_data": [{"text": "a"}], "train_path": None, "num_devices": 2}, "Python objects: train_data"),
        ({"callbacks": print}, "a list of functions"),
        ({"model": "gpt2", "model_name": None}, "as model_name="),
        ({"model": torch.nn.Linear(1, 1)}, "exclude each other"),
        ({"model": torch.nn.Linear(1, 1), "model_name": None}, "is a Linear. Give a transformers model"),
        ({"tokenizer": "gpt2"}, "tokenizer= is a str"),
        ({"train_data": iter([]), "train_path": None}, "Give a list of dicts"),
        ({"train_data": [], "train_path": None}, "no usable rows"),
        ({"train_data": [{"text": "a cat"}, "a dog"], "train_path": None}, "train_data:2: it is a str"),
        ({"train_data": datasets.DatasetDict({"train": []}), "train_path": None}, "Choose one"),
    ],
)
def test_a_wrong_object_is_explained(runs, given, message):
    with pytest.raises(UsageError, match=message):
        runs.train(**given)


@pytest.mark.parametrize(
    "backend", first_are_quick(1, [{}, {"fsdp": True}, {"ds_config": "zero3"}]), ids=["ddp", "fsdp", "zero3"]
)
def test_under_a_launcher_each_rank_brings_its_own_objects_and_rank_0_can_stop_all(runs, two_ranks, backend):
    settings = {"lora_config": LORA, "max_steps": 9, "eval_steps": 2}
    run = two_ranks.train(runs, "run", objects="same", **settings, **backend)
    assert (run.summary["status"], run.summary["steps"]) == ("early_stopped", 2)
    assert_same_run(run, runs.baseline(stop_perplexity=1e6, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("backend", [{}, {"fsdp": True}, {"ds_config": "zero3"}], ids=["ddp", "fsdp", "zero3"])
def test_each_rank_may_bring_a_classifier(runs, two_ranks, backend, lora):
    set_up(runs, "classification", lora_config=lora)
    run = two_ranks.train(runs, "run", objects="classifier", **backend)
    assert_same_run(run, runs.baseline())


def test_ranks_with_different_rows_are_refused(runs, two_ranks):
    outcomes = two_ranks.run(runs.settings(objects="shuffled by rank"))
    assert all("Ranks 0 and 1 differ in the training data" in outcome for outcome in outcomes)


def test_a_peft_config_is_taken_as_its_options(runs):
    options = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
    run = runs.train(lora_config=peft.LoraConfig(task_type="CAUSAL_LM", **options))
    assert_same_run(run, runs.baseline(lora_config=options), tolerance=0)
    with pytest.raises(UsageError, match=r"Give a peft\.LoraConfig"):
        runs.train("other", lora_config=peft.IA3Config())


def test_metrics_are_functions(runs):
    def length(answer, reference):
        return len(reference)

    run = runs.train(metrics=[length, lambda answer, reference: 1, "f1"], max_new_tokens=2, as_test=True)
    expected = statistics.mean(len(row["completion"]) for row in tiny.rows(5, seed=1))
    assert (run.summary["length"], run.summary["lambda"]) == (pytest.approx(expected, abs=1), 1) and "f1" in run.summary
    with pytest.raises(UsageError, match="got length as a function"):
        trainloop.train(config=run.path / "config.yaml", overwrite=True)
    with pytest.raises(UsageError, match="cannot get Python objects: functions"):
        runs.train("two", metrics=length, num_devices=2)


def test_a_reward_is_a_function(runs):
    by_name = set_up(runs, "grpo").baseline()
    assert_same_run(runs.train(reward=letters), by_name, tolerance=0)
