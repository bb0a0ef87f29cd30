"""What `trainloop.train` returns, and the commands as functions."""

import json
import os
import pickle
import signal
import threading
import xml.etree.ElementTree as ET
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import trainloop
from tests import reference, tiny
from tests.runs import LORA, assert_same_run, first_are_quick
from tests.tasks.rows import letters, said, set_up
from tests.test_in_place import IDS, assert_same_logits
from tests.test_objects import WITHOUT_FILES
from trainloop import UsageError
from trainloop.parallel.world import wait_until


def train(runs, name="run", **settings):
    return trainloop.train(**runs.settings(name, **settings))


@pytest.mark.parametrize("lora", first_are_quick(1, [LORA, None]), ids=["lora", "full"])
def test_it_is_the_summary_with_the_exported_model_and_the_events(runs, lora):
    result, run = train(runs, lora_config=lora), runs["run"]
    assert json.loads(json.dumps(result)) == pickle.loads(pickle.dumps(result)) == run.summary
    assert isinstance(result.model, peft.PeftModel if lora else transformers.LlamaForCausalLM)
    model, tokenizer = reference.load(run.model)
    assert_same_logits(result.model, model)
    assert result.tokenizer.get_vocab() == tokenizer.get_vocab()
    assert list(result.history.query("event == 'step'").train_loss_batch) == run.column("train_loss_batch")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_a_classifier_and_an_encoder_are_models_too(runs, lora):
    result = train(set_up(runs, "classification"), lora_config=lora)
    assert_same_logits(result.model, transformers.AutoModelForSequenceClassification.from_pretrained(runs["run"].model))
    with pytest.raises(UsageError, match="holds a classifier"):
        result.generate("a cat")
    runs.common = {name: value for name, value in runs.common.items() if name != "batch_size_per_device"}
    result = train(set_up(runs, "embedding"), "encoder", lora_config=lora)
    expected = transformers.AutoModel.from_pretrained(runs["encoder"].model)
    torch.testing.assert_close(result.model(IDS).last_hidden_state, expected(IDS).last_hidden_state)


def test_it_answers_as_the_model_does_on_the_prompt_of_training(runs):
    rows = [{"animal": row["prompt"], "sound": row["completion"]} for row in tiny.rows(11)]
    how = {
        "prompt_template": "the {animal} says",
        "completion_field": "sound",
        "chat": True,
        "system_prompt": "be a dog",
    }
    result = train(runs, train_data=rows, **WITHOUT_FILES, **how, lora_config=LORA)
    messages = said("system", "be a dog") + said("user", "the cat says")
    ids = result.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = result.model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    for prompt in ("cat", {"Animal": "cat"}, messages[1:]):
        assert result.generate(prompt, max_new_tokens=6) == result.tokenizer.decode(expected)
    assert result.generate("cat", max_new_tokens=2) == result.tokenizer.decode(expected[:2])
    with pytest.raises(UsageError, match=r"takes no max_tokens.*max_new_tokens"):
        result.generate("cat", max_tokens=2)


def test_its_curves_are_small_and_keep_names_as_text(runs):
    sets = [runs.file("<i>.jsonl", tiny.rows(3, seed=8)), runs.common["test_path"]]
    result = train(runs, "a<i>", test_path=sets, eval_steps=1)
    page = ET.fromstring(result._repr_html_())
    lines = page.findall(".//{*}svg")[0].findall("{*}polyline")
    heights = [float(point.split(",")[1]) for point in lines[0].get("points").split()]
    losses = runs["a<i>"].column("train_loss_batch")
    assert torch.tensor(heights).argsort().tolist() == torch.tensor(losses).argsort(descending=True).tolist()
    assert len(lines) == 4 and "a<i>/report.html" in page.itertext() and not page.findall(".//{*}i")


def test_a_result_whose_folder_was_taken_over_says_so(runs):
    first = train(runs, as_test=True)
    train(runs, as_test=True, lr=0.1, overwrite=True)
    for use in (lambda: first.model, lambda: first.history, lambda: trainloop.evaluate(first)):
        with pytest.raises(UsageError, match="no longer holds this run"):
            use()


def test_an_interrupted_result_does_not_serve_an_earlier_export(runs):
    train(runs, max_steps=1)
    result = train(runs, max_steps=9, resume=True, callbacks=[lambda event: (runs["run"].path / "STOP").touch()])
    assert result["status"] == "interrupted" and len(result.history)
    for use in (lambda: result.model, lambda: result.generate("a"), lambda: trainloop.evaluate(result)):
        with pytest.raises(UsageError, match="has no export"):
            use()


def test_its_model_can_be_asked_for_while_it_trains(runs):
    first, seen = train(runs, "first", as_test=True), []
    model = first.model
    train(runs, model=model, model_name=None, as_test=True, callbacks=[lambda event: seen.append(first.model)])
    assert seen[0] is model


@pytest.mark.slow
def test_its_model_keeps_the_dropout_of_an_adapter_beside_experts(runs, model_folder):
    options = {"target_modules": ["q_proj"], "lora_dropout": 0.1}
    result = train(runs, model_name=model_folder("mixtral"), lora_config=options, as_test=True)
    assert result.model.peft_config["default"].lora_dropout == 0.1


@pytest.mark.slow
def test_rows_in_memory_are_scored_as_those_of_a_file(runs):
    plain = runs.common["test_path"]
    result = train(set_up(runs, "dpo"), as_test=True)
    assert trainloop.evaluate(result, test_data=tiny.rows(5, seed=1)) == trainloop.evaluate(result, test_path=plain)


@pytest.mark.slow
def test_a_baseline_gives_its_rows_if_no_run_has_any(runs):
    rows = {"train_data": tiny.rows(11), "test_data": tiny.rows(6, seed=1)} | WITHOUT_FILES
    baseline, other = train(runs, "baseline", **rows), runs.train(lr=0.1, **rows)
    found, _ = trainloop.compare(other.path, baseline=baseline, max_new_tokens=1).values()
    assert found["perplexity"] == pytest.approx(baseline["perplexity"], rel=1e-5)


def test_a_result_and_its_model_each_start_a_next_stage(runs):
    first = train(runs, "first", lora_config=LORA)
    expected = runs.train("by path", init_adapter=runs["first"].path)
    assert_same_run(runs.train("by result", init_adapter=first), expected, tolerance=0)
    assert_same_run(runs.train("by model", model=first.model, model_name=None), expected, tolerance=0)
    assert json.loads((runs["by model"].model / "trainloop.json").read_text())["stages"][0]["task"] == "lm"
    assert_same_logits(first.model, reference.load(runs["first"].model)[0])


def test_the_functions_return_what_the_commands_print(runs, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, path = train(runs, lora_config=LORA, metrics=["f1"], max_new_tokens=2), str(runs["run"].path)
    assert trainloop.evaluate(result) == json.loads(command("evaluate", path))
    found = trainloop.compare(result)
    assert not Path("compare.html").exists() and found[path]["perplexity"] == pytest.approx(
        result["perplexity"], rel=1e-5
    )
    assert found == json.loads(command("compare", path, "--json")) and f"{found}\n" == command("compare", path)
    assert trainloop.check(result)["updates"] == trainloop.check(path)["updates"] == result["steps"]
    assert trainloop.check(result, global_batch_size=1, train_data=tiny.rows(5), num_epochs=1)["updates"] == 5
    assert "== Sample rows" in str(trainloop.check(**runs.settings()))


def test_a_result_keeps_its_rows_and_functions_for_scoring(runs):
    def length(answer, reference):
        return len(reference)

    rows = {"train_data": tiny.rows(11), "test_data": datasets.Dataset.from_list(tiny.rows(6, seed=1))}
    result = train(runs, **rows, **WITHOUT_FILES, metrics=length, max_new_tokens=2, max_test_rows=4)
    for found in (trainloop.evaluate(result), trainloop.compare(result)[os.fspath(result)]):
        assert (found["perplexity"], found["length"]) == pytest.approx(
            (result["perplexity"], result["length"]), rel=1e-5
        )
    other = runs.file("other.jsonl", tiny.rows(3, seed=9))
    expected = reference.eval_loss(runs["run"].model, other)
    assert trainloop.evaluate(result, test_path=Path(other))["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert trainloop.evaluate(runs["run"].path, test_data=tiny.rows(3, seed=9))["eval_loss"] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.slow
def test_a_result_keeps_its_reward_and_its_own_task(runs):
    from tests.test_own_loss import Focal

    result = train(runs, "own", task=Focal)
    assert trainloop.evaluate(result)["perplexity"] == pytest.approx(result["perplexity"])
    result = train(set_up(runs, "grpo"), reward=letters)
    assert trainloop.evaluate(result)["reward"] == pytest.approx(result["reward"])


def test_export_takes_a_result(runs, tmp_path):
    found = trainloop.export(train(runs, as_test=True), to="gguf", output_dir=tmp_path / "gguf", no_verify=True)
    assert Path(found["folder"], "model.gguf").is_file() and "llama-server" in str(found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: trainloop.evaluate(run, lr=1), "only matters in training"),
        (lambda run: trainloop.evaluate(run, max_test_row=1), "max.test.rows"),
        (lambda run: trainloop.compare(run, num_devices=2), "starts no other processes"),
        (lambda run: trainloop.export(run, to="vllm"), "takes gguf, ollama, hub"),
        (lambda run: trainloop.check(run, plan_for="tpu"), "'cpu' or 'gpu'"),
    ],
)
def test_a_wrong_keyword_is_explained(runs, call, message):
    with pytest.raises(UsageError, match=message):
        call(runs.baseline().path)


@pytest.mark.slow
def test_ctrl_c_is_raised_with_several_processes_too(runs):
    def press():
        metrics = runs["run"].path / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and '"step"' in metrics.read_text(), 200)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        train(runs, num_devices=2, max_steps=10_000)
    assert runs["run"].summary["status"] == "interrupted" and runs["run"].checkpoints
