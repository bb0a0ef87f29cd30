"""Every task and command on a device that is not the CPU. It shows tensors left behind, and each wait of the host."""

import json
from importlib import import_module

import pytest

from tests import tiny_vision
from tests.faults import injected
from tests.runs import LORA, assert_same_run, mostly_slow
from tests.tasks import rows, test_images
from trainloop.training.loop import Trainer

# Where a task reads the device during an update, besides the loop's one read at its end.
FURTHER_READS = {
    "grpo": ["models/sampling/sampler.py:_read"],  # every few sampled tokens
    "link-prediction": ["tasks/links/encoder.py:_embed"],  # transformers looks at a mask for padding
    "embedding": ["tasks/links/encoder.py:_embed"],
    "context-to-lora": ["tasks/context/encoder.py:_features"],  # the cache of contexts is on the host
    "images": ["models/fast/backbone.py:__call__"],  # transformers counts the image tokens
}


@pytest.fixture
def on_device(monkeypatch):
    """Call it to move all later runs there. It returns a list of each update's reads."""
    stand_in, train_step, by_update = import_module("tests.emulated.stand_in"), Trainer.train_step, []

    def counting(self, step):
        assert next(self.task.parameters()).device == stand_in.DEVICE
        stand_in.reads.clear()
        train_step(self, step)
        by_update.append(stand_in.reads[:])

    def move():
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(stand_in.DEVICE))
        monkeypatch.setattr(Trainer, "train_step", counting)
        return by_update

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    return move


def set_up(runs, case):
    if case == "images":
        test_images.use(runs, tiny_vision.save(runs.folder / "vision", "idefics3"))
    elif case in ("link-prediction", "encoder"):
        rows.set_up(runs, "classification" if case == "encoder" else case, model_name="bert")
    elif case == "lm":
        (runs.folder / "tokens.json").write_text('{"tokens": ["<A>"]}')
        runs.common["special_token_path"] = str(runs.folder / "tokens.json")
    else:
        rows.set_up(runs, case)
    if case not in ("context-to-lora", "encoder"):
        runs.common["lora_config"] = LORA
    runs.common |= {"max_steps": 2, "num_epochs": None}


@pytest.mark.parametrize(
    "case", mostly_slow(["lm", *rows.TASKS, "encoder", "images"], "lm", "dpo", "embedding", "encoder")
)
def test_a_task_gives_the_cpus_run_and_reads_the_device_once_for_each_update(runs, on_device, case):
    set_up(runs, case)
    on_cpu = runs.train("cpu")
    by_update = on_device()
    run = runs.train()
    assert run.summary.get("route") == on_cpu.summary.get("route") and len(by_update) == 2
    assert run.column("train_loss_batch") == pytest.approx(on_cpu.column("train_loss_batch"), abs=1e-4)
    sums = ["parallel/world.py:_read"] * (2 if case == "kto" else 1)  # KTO first sums its baseline
    for reads in by_update:
        assert [read for read in reads if read not in FURTHER_READS.get(case, [])] == sums


def test_a_gradient_that_is_not_finite_changes_nothing_and_a_resume_goes_on(runs, on_device):
    with injected("nan", [2]):
        on_cpu = runs.train("cpu", max_steps=4)
    by_update = on_device()
    with injected("nan", [2]), injected("stop", [2]):
        runs.train(max_steps=4)
    assert_same_run(runs.train(max_steps=4, resume=True), on_cpu)
    assert on_cpu.summary["skipped_updates"] == 1 and list(map(len, by_update)) == [1] * 4


def test_a_private_run(runs, on_device):
    corpus = runs.folder / "corpus.tsv"
    corpus.write_text("0\tthe red tree\n")
    rows.set_up(runs, "link-prediction", model_name="bert", private=True, corpus_path=corpus, noise_multiplier=1.0)
    on_device()
    assert runs.train(lora=True, max_steps=2).summary["privacy"]["noisy_steps"] == 2


@pytest.mark.slow
def test_the_commands_give_what_they_give_on_the_cpu(runs, on_device, command):
    folder, test_path = runs.folder, runs.common["test_path"]
    model = runs.train(lora_config=LORA, num_samples=1, max_new_tokens=4).path
    flags = runs.flags("checked")
    classifier = rows.set_up(runs, "classification").train("classifier").path

    def outputs(name):
        command("check", *flags)
        command("compare", model, "--test-path", test_path, "--max-new-tokens", 4, "--output", folder / f"{name}.html")
        command("merge", model, "--output-dir", folder / name)
        predictions = command("predict", classifier, "--file", runs.common["test_path"])
        labels = [json.loads(line)["label"] for line in predictions.splitlines()]
        evaluation = json.loads(command("evaluate", model, "--test-path", test_path))
        answer = command("generate", model, "--prompt", "the cat", "--max-new-tokens", 5)
        return labels, answer, evaluation["eval_loss"]

    labels, answer, loss = outputs("cpu")
    on_device()
    assert outputs("device") == (labels, answer, pytest.approx(loss, abs=1e-4))
