"""The public parts, and examples/own_loop.py, which is built from them."""

import re
import runpy

import pytest
import torch
from accelerate import Accelerator

import trainloop
from tests import reference, tiny
from tests.runs import LORA, ROOT, mostly_slow
from tests.runs import command as run_command
from trainloop import UsageError, compat
from trainloop.processes import free_port

OWN_LOOP = ROOT / "examples" / "own_loop.py"
ITS_SETTINGS = {"lora_config": LORA | {"r": 8, "lora_alpha": 16}, "global_batch_size": 8}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    compat.reset_accelerate_state()
    yield
    compat.reset_accelerate_state()


@pytest.mark.parametrize("processes", mostly_slow([1, 2], 1))
def test_the_own_loop_gives_finetunes_curve(runs, tmp_path, monkeypatch, capsys, command, processes):
    # The last update has one row, which leaves the second rank without any.
    train_path = runs.file("rows.jsonl", tiny.rows(33))
    words = [OWN_LOOP, runs.common["model_name"], train_path, runs.common["test_path"], tmp_path / "export"]
    if processes == 1:
        monkeypatch.setattr("sys.argv", list(map(str, words)))
        runpy.run_path(str(OWN_LOOP))
        printed = capsys.readouterr().out
    else:
        printed = run_on_two_processes(words)

    expected = runs.baseline(train_path=train_path, **ITS_SETTINGS)
    losses = list(map(float, re.findall(r"step \d+: loss ([\d.]+)", printed)))
    assert losses == pytest.approx(expected.column("train_loss_batch"), abs=1e-5)
    assert float(re.search(r"perplexity ([\d.]+)", printed)[1]) == pytest.approx(expected.summary["perplexity"], 1e-5)
    exported = reference.eval_loss(tmp_path / "export", runs.common["test_path"])
    assert exported == pytest.approx(expected.summary["eval_loss"], abs=1e-5)
    prompt = ["--prompt", "a cat", "--max-new-tokens", 4]
    assert command("generate", tmp_path / "export", *prompt) == command("generate", expected.path, *prompt)


def run_on_two_processes(words):
    return run_command(
        "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *words
    )


def test_the_summed_loss_of_any_packing_is_the_models_own(model_folder, data_files):
    folder = model_folder("mixtral")
    plain, tokenizer = reference.load(folder)
    expected = sum(
        plain(input_ids=ids, labels=labels, output_router_logits=True).loss * count
        for ids, labels, count in reference.encode(tokenizer, data_files["train_path"])
    )
    model, accelerator = trainloop.load_model(folder), Accelerator(cpu=True)
    examples = trainloop.encode_rows(model, tiny.rows(11)).fetch(range(11))
    for token_budget, least in [(None, 1), (40, 5)]:
        micro_batches = trainloop.pack_rows(model, examples, accelerator, token_budget)
        assert len(micro_batches) >= least
        torch.testing.assert_close(sum(trainloop.summed_loss(model, each) for each in micro_batches), expected)


def test_mistakes_are_explained(model_folder):
    with pytest.raises(UsageError, match=r"takes no lora_confg\. Did you mean lora_config"):
        trainloop.load_model(model_folder(), lora_confg=LORA)
    with pytest.raises(UsageError, match="'q_prj' matches nothing"):
        trainloop.load_model(model_folder(), lora_config={"target_modules": ["q_prj"]})
    with pytest.raises(UsageError, match=r"Give what trainloop\.load_model returned"):
        trainloop.encode_rows(tiny.model(), tiny.rows(1))
