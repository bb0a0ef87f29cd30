"""Training options, the Python call, and tasks of the user's own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainloop
from tests import reference, tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop import UsageError
from trainloop.tasks.lm import LanguageModelling


def test_several_test_sets_each_get_a_loss_without_their_leaked_rows(runs, capsys):
    leaky = runs.file("leaky.jsonl", [*tiny.rows(2, seed=9), tiny.rows(11)[4]])
    run = runs.train(test_path=[runs.common["test_path"], f"mine={leaky}"])
    summary = run.summary
    for name, path in {"test": runs.common["test_path"], "mine": runs.file("new.jsonl", tiny.rows(2, seed=9))}.items():
        assert summary[f"{name}/eval_loss"] == pytest.approx(reference.eval_loss(run.model, path), abs=1e-5)
    pooled = sum(summary[f"{name}/eval_loss"] * summary[f"{name}/eval_tokens"] for name in ("test", "mine"))
    assert summary["eval_loss"] == pytest.approx(pooled / summary["eval_tokens"])
    log = capsys.readouterr().err
    assert summary["mine/training_rows_left_out"] == 1 and "leaky.jsonl:3" in log


def test_a_weighted_mix_resumes_exactly(runs):
    settings = {
        "train_path": [runs.common["train_path"], runs.file("b.jsonl", [{"text": "a cat"}])],
        "train_weights": [1, 3],
        "num_epochs": 2,
    }
    with injected("SIGTERM", [4]):
        runs.train(**settings)
    unbroken = runs.baseline(**settings)
    assert_same_run(runs.train(resume=True, **settings), unbroken, tolerance=0)
    assert (
        sum(unbroken.column("tokens"))
        < sum(runs.train("by size", **settings | {"train_weights": None}).column("tokens")) / 2
    )


def test_patience_stops_and_the_best_step_is_exported(runs, monkeypatch):
    second = runs.train("plain", max_steps=9, save_steps=2).tensors(2, "weight")
    perplexities = iter([9, 5, 6, 5, 7])
    monkeypatch.setattr(LanguageModelling, "metrics", lambda *_: {"perplexity": next(perplexities)})
    run = runs.train(max_steps=9, eval_steps=1, patience=3, export_best=True, num_checkpoints_to_keep=1)
    assert [run.summary[name] for name in ("status", "steps", "exported_step")] == ["early_stopped", 5, 2]
    torch.testing.assert_close(
        {f"model.{name}": weight for name, weight in run.weights.items()}, second, atol=0, rtol=0
    )


@pytest.mark.parametrize("backend", mostly_slow([None, "zero3", "fsdp"], None, "fsdp"))
def test_unfreezing_trains_only_what_is_named(runs, two_ranks, backend, capsys):
    settings = {"unfreeze": ["*.1.mlp.up_proj", "model.norm"]}
    run = two_ranks.train(runs, "run", **settings, **BACKENDS[backend]) if backend else runs.train(**settings)
    before = tiny.model().state_dict()
    changed = {name for name, weight in run.weights.items() if not torch.equal(weight, before[name])}
    assert changed == {"model.layers.1.mlp.up_proj.weight", "model.norm.weight"} and run.weights.keys() == before.keys()
    assert "50.0%  model.layers.X.mlp.up_proj.weight" in (two_ranks.log if backend else capsys.readouterr().err)


def test_a_pattern_that_matches_nothing_is_an_error(runs):
    with pytest.raises(UsageError, match=r"up_proj matches nothing.*model.layers.\*.mlp.up_proj"):
        runs.train(unfreeze="up_proj")


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_samples_and_worst_rows_are_the_same_on_every_backend_and_leave_training_alone(runs, two_ranks, backend):
    settings = {"num_samples": 2, "max_new_tokens": 4, "eval_steps": 2, "lora_config": LORA}
    run, alone = two_ranks.train(runs, "run", **settings, **BACKENDS[backend]), runs.baseline(**settings)
    assert_same_run(run, runs.train("without", **settings | {"num_samples": 0}))
    assert run.column("generations", "samples") == alone.column("generations", "samples")
    model, tokenizer = reference.load(run.model)
    sample = run.events("samples")[-1]["generations"][0]
    whole = model.generate(**tokenizer(sample["prompt"], return_tensors="pt"), max_new_tokens=4)[0]
    assert tokenizer.decode(whole) == sample["prompt"] + sample["generated"]
    rows = tiny.rows(5, seed=1)
    losses = [reference.eval_loss(run.model, runs.file("row.jsonl", [row])) for row in rows]
    worst = run.events("samples")[-1]["worst_rows"]
    assert [row["loss"] for row in worst] == pytest.approx(sorted(losses, reverse=True), abs=1e-4)
    assert worst[0]["source"].endswith(f":{losses.index(max(losses)) + 1}")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_training_starts_from_an_adapter_with_its_tokens(runs, model_folder, two_ranks, tmp_path, family):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    common = {"model_name": model_folder(family), "test_path": runs.file("t.jsonl", [{"text": "a <A> cat <A>"}])}
    first = runs.train("first", lora=True, lr=0.05, special_token_path=tmp_path / "tokens.json", **common)
    common |= {"init_adapter": first.path, "eval_at_start": True, "max_steps": 1}
    for run in (runs.train(**common), two_ranks.train(runs, "zero3", ds_config="zero3", **common)):
        assert run.column("eval_loss", "eval")[0] == pytest.approx(first.summary["eval_loss"], abs=1e-5)
    broken = shutil.copytree(first.model, tmp_path / "broken")
    (broken / "trainloop.json").unlink()  # as from another tool, with no checksums
    weights = load_file(broken / "adapter_model.safetensors")
    save_file(
        {name.replace("0.self_attn.q", "0.self_attn.x"): w for name, w in weights.items()},
        broken / "adapter_model.safetensors",
    )
    with pytest.raises(UsageError, match=r"q_proj.* is missing"):
        runs.train("refused", **common | {"init_adapter": broken})


def test_qlora_learns_on_a_4_bit_base_with_the_guard_right(runs, model_folder):
    settings = {
        "model_name": model_folder(hidden_size=64, intermediate_size=128),
        "lora_config": LORA,
        "lr": 0.02,
        "num_epochs": 3,
    }
    quantised, plain = runs.train(load_in_4bit=True, **settings), runs.train("plain", **settings)
    summary = quantised.summary
    assert (
        summary["trainable_parameters"] == summary["expected_lora_parameters"] == plain.summary["trainable_parameters"]
    )
    first, *_, last = quantised.column("avg_train_loss_epoch", "epoch")
    assert last < first - 0.5
    assert 1e-4 < abs(quantised.column("train_loss_batch")[0] - plain.column("train_loss_batch")[0]) < 0.1
    assert quantised.column("eval_loss", "eval") == pytest.approx(plain.column("eval_loss", "eval"), rel=0.05)


def test_qlora_is_unchanged_by_evaluating_and_by_ddp(runs, model_folder, two_ranks):
    settings = {
        "model_name": model_folder(hidden_size=64, intermediate_size=128),
        "lora_config": LORA,
        "load_in_4bit": True,
    }
    evaluated = two_ranks.train(runs, "run", eval_at_start=True, eval_steps=1, **settings)
    assert evaluated.column("grad_norm") == pytest.approx(runs.baseline(**settings).column("grad_norm"), abs=1e-4)


def test_tensorboard_gets_the_metrics(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = runs.train(report_to="tensorboard")
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/train_loss_batch")] == pytest.approx(
        run.column("train_loss_batch")
    )
    assert [point.step for point in board.Scalars("eval/perplexity")] == [3]


def test_profile_names_the_phases_and_the_costliest_operators(runs):
    run = runs.train(profile=True, max_steps=6)
    names = [event.get("name") for event in json.loads((run.path / "profile.json").read_text())["traceEvents"]]
    assert names.count("optim_step_time") == 3 and {"data_time", "fwd_time", "bwd_time"} <= set(names)
    seconds = [operator["seconds"] for operator in run.summary["costliest_operators"]]
    assert seconds == sorted(seconds, reverse=True) and seconds[0] > 0


def test_the_python_call_returns_the_summary_and_can_be_repeated(runs):
    first, second = (trainloop.train(**runs.settings(name, lora=True)) for name in ("first", "second"))
    assert first == runs["first"].summary and first["perplexity"] == second["perplexity"]


@pytest.mark.slow
def test_the_python_call_starts_its_own_ranks(runs):
    assert trainloop.train(**runs.settings(num_devices=2))["world_size"] == 2
    assert_same_run(runs["run"], runs.baseline())
