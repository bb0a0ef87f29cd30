"""The loop against plain PyTorch."""

import math

import pytest
import torch

from tests import reference, tiny
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, first_are_quick, mostly_slow
from trainloop import UsageError
from trainloop.tasks.lm import LanguageModelling

SPLITS = [
    {},
    {"global_batch_size": None, "batch_size_per_device": 1, "grad_accum": 4},
    {"global_batch_size": None, "batch_size_per_device": 2, "grad_accum": 2},
    {"token_budget": 40},
    {"no_fast_path": True},
]


@pytest.mark.parametrize("lora", first_are_quick(1, [None, LORA]), ids=["full", "lora"])
def test_ten_updates_equal_a_plain_loop_under_every_split(runs, lora):
    """11 rows in updates of 4: each epoch's short last update is applied with its own label count."""
    losses, norms, _ = reference.train(
        runs.common["model_name"], runs.common["train_path"], 10, lora=lora, weight_decay=0.1
    )
    for number, split in enumerate(SPLITS):
        run = runs.train(f"run{number}", max_steps=10, lora_config=lora, weight_decay=0.1, **split)
        assert run.column("train_loss_batch") == pytest.approx(losses, abs=1e-4)
        assert run.column("grad_norm") == pytest.approx(norms, abs=1e-4)
        assert run.column("num_iterations", "epoch") == [3, 3, 3, 1]


def test_the_gradient_is_that_of_the_summed_loss_over_the_label_count(runs):
    """Unclipped and before Adam's scaling, either of which would hide a wrong factor."""
    path = runs.file("four.jsonl", tiny.rows(4))
    model, tokenizer = reference.load(runs.common["model_name"])
    examples = reference.encode(tokenizer, path)
    total = sum(model(input_ids=ids, labels=labels).loss * count for ids, labels, count in examples)
    (total / sum(count for *_, count in examples)).backward()
    for rows in (1, 4):
        run = runs.train(f"run{rows}", train_path=path, batch_size_per_device=rows, max_grad_norm=0)
        gradients = {name: 10 * moment for name, moment in run.tensors(1, "exp_avg").items()}
        torch.testing.assert_close(gradients, {f"model.{n}": p.grad for n, p in model.named_parameters()})


@pytest.mark.parametrize("mx", ["no", "bf16"])
def test_small_updates_survive_a_bf16_checkpoint(runs, model_folder, mx):
    run = runs.train(model_name=model_folder(dtype=torch.bfloat16), mx=mx, lr=1e-4, max_steps=6)
    norm = run.weights["model.norm.weight"]
    assert norm.dtype == torch.float32
    assert 0 < (norm - 1).abs().max() < 2**-9  # less than bf16 can tell from 1


def test_the_balancing_loss_is_per_row_and_follows_its_coefficient(runs, model_folder):
    folder = model_folder("mixtral")
    losses, norms, _ = reference.train(folder, runs.common["train_path"], 3, output_router_logits=True)
    router = "model.model.layers.0.mlp.gate.weight"
    gradients = {}
    for name, settings in {"4x1": {}, "1x4": {"batch_size_per_device": 1}, "off": {"router_aux_loss_coef": 0}}.items():
        run = runs.train(name, model_name=folder, save_steps=1, **settings)
        gradients[name] = run.tensors(1, "exp_avg")[router]
        if name != "off":
            assert [e["train_loss_batch"] + e["aux_loss"] for e in run.events("step")] == pytest.approx(
                losses, abs=1e-4
            )
            assert run.column("grad_norm") == pytest.approx(norms, abs=1e-4)
    torch.testing.assert_close(gradients["4x1"], gradients["1x4"])
    assert (gradients["4x1"] - gradients["off"]).norm() > 0.1 * gradients["off"].norm()
    assert runs["4x1"].column("train_loss_batch")[0] == pytest.approx(runs["off"].column("train_loss_batch")[0])


def test_recomputation_changes_no_gradient_and_reaches_every_adapter(runs, monkeypatch):
    lora = LORA | {"lora_dropout": 0.2}
    plain = runs.train("plain", lora_config=lora, as_test=True).tensors(1, "exp_avg")
    monkeypatch.setattr("trainloop.models.memory.model.USABLE_MEMORY", 0)
    checkpointed = []

    class Watched(torch.utils.checkpoint._CheckpointFrame):
        def save_inputs(self, *args):
            checkpointed.extend(1 for value in args if type(value) is torch.Tensor)  # a dry run's are of a subclass
            super().save_inputs(*args)

    monkeypatch.setattr("torch.utils.checkpoint._CheckpointFrame", Watched)
    runs.train("forbidden", lora_config=lora, as_test=True, no_grad_ckpt=True)
    assert not checkpointed
    # Tiles would draw other dropout masks.
    recomputed = runs.train("recomputed", lora_config=lora, as_test=True, without=["tiled_mlp"]).tensors(1, "exp_avg")
    assert checkpointed
    torch.testing.assert_close(recomputed, plain)
    assert all(moment.any() for name, moment in recomputed.items() if "lora_B" in name)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_scheduler": "linear"}, [0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler": "constant"}, [0.5, 1, 1, 1, 1]),
        ({"lr_scheduler": "cosine", "min_lr": 2e-4}, [0.6, 1, 0.882843, 0.6, 0.317157]),
        ({"warmup_steps": 0}, [1, 0.8, 0.6, 0.4, 0.2]),
    ],
)
def test_the_schedule(runs, settings, rates):
    assert runs.train(max_steps=5, **settings).column("learning_rate") == pytest.approx([1e-3 * r for r in rates])


def test_as_test_does_one_of_everything(runs):
    run = runs.train(as_test=True, num_epochs=5, eval_batch_size_per_device=2)
    first_two = runs.file("two.jsonl", tiny.rows(5, seed=1)[:2])
    assert run.column("step") == run.checkpoints == [1]
    assert run.column("eval_loss", "eval") == pytest.approx([reference.eval_loss(run.model, first_two)], abs=1e-5)


@pytest.mark.parametrize(("settings", "steps"), [({"eval_steps": 2, "max_steps": 9}, 2), ({"max_steps": 1}, 1)])
def test_stop_perplexity_stops_saves_and_exports_even_on_the_last_update(runs, settings, steps):
    run = runs.train(stop_perplexity=1e6, **settings)
    assert (run.summary["status"], run.summary["steps"], run.checkpoints) == ("early_stopped", steps, [steps])
    assert math.exp(reference.eval_loss(run.model, runs.common["test_path"])) == pytest.approx(
        run.summary["perplexity"]
    )
    assert runs.train("on", stop_perplexity=1.01, **settings).summary["status"] == "completed"


def test_events_and_summary_follow_the_contract(runs, capsys):
    run = runs.train(lora=True, num_epochs=2, eval_at_start=True)
    _, tokenizer = reference.load(run.model)
    tokens = sum(ids.numel() for ids, *_ in reference.encode(tokenizer, runs.common["train_path"]))
    assert run.column("epoch") == [1, 1, 1, 2, 2, 2]
    assert sum(run.column("tokens")) == 2 * tokens
    assert run.column("step", "eval") == [0, 3, 6]
    for event in run.events("step"):
        phases = [event[f"{phase}_time"] for phase in ("data", "fwd", "bwd", "optim_step")]
        assert min(phases) > 0 and sum(phases) < event["step_time"]
    second = run.events("epoch")[1]
    assert second["avg_fwd_time_per_epoch"] == pytest.approx(sum(run.column("fwd_time")[3:]) / 3)
    assert second["eval_time_per_epoch"] == run.column("eval_time", "eval")[-1]
    summary = run.summary
    assert summary["trainable_parameters"] == summary["expected_lora_parameters"] == 2 * 16 * (2 * 64 + 2 * 48 + 3 * 80)
    assert (summary["status"], summary["steps"], summary["world_size"]) == ("completed", 6, 1)
    assert summary["tokens_per_second"] == pytest.approx(2 * tokens / sum(run.column("step_time")))
    assert summary["perplexity"] == run.column("perplexity", "eval")[-1]
    log = capsys.readouterr().err
    assert "\r" not in log and "step 6/6" in log and "tokens/s" in log and "AutoPeftModelForCausalLM" in log


def test_perplexity_is_infinite_on_overflow(runs, monkeypatch):
    forward = LanguageModelling.forward

    def magnified(self, batch):
        return {name: 1e3 * total for name, total in forward(self, batch).items()}

    monkeypatch.setattr(LanguageModelling, "forward", magnified)
    run = runs.train(as_test=True)
    assert run.summary["perplexity"] == math.inf
    assert "Infinity" not in (run.path / "metrics.jsonl").read_text()


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "ddp", "fsdp"))
def test_ranks_talk_once_in_an_update_also_where_they_have_unequally_many_micro_batches(runs, two_ranks, backend):
    settings = {"train_path": runs.file("rows.jsonl", tiny.rows(20)), "token_budget": 40}
    fault = {"kind": "a second exchange", "steps": [3, 4, 5]}
    assert_same_run(two_ranks.train(runs, "run", fault, **settings, **BACKENDS[backend]), runs.baseline(**settings))


@pytest.mark.slow
def test_a_streams_first_update_may_give_the_ranks_unequally_many_micro_batches(runs, two_ranks):
    settings = {"streaming": True, "max_steps": 2, "global_batch_size": 3, "token_budget": 1, "test_path": None}
    assert_same_run(two_ranks.train(runs, "run", fsdp=True, **settings), runs.baseline(**settings))


def test_deterministic_holds_only_while_training_and_changes_no_result(runs):
    seen = set()
    run = runs.train(deterministic=True, callbacks=[lambda _: seen.add(torch.are_deterministic_algorithms_enabled())])
    assert seen == {True} and not torch.are_deterministic_algorithms_enabled()
    assert_same_run(run, runs.baseline())


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS))
def test_a_trained_weight_that_the_optimiser_lacks_is_noticed(runs, two_ranks, backend):
    """tests/emulated has the case on one process, where torchao replaces the weights."""
    outcomes = two_ranks.run(runs.settings(**BACKENDS[backend]), kind="a replaced weight")
    two_ranks.close()
    assert "norm.weight, and holds 1 others" in outcomes[0]


def test_fp8_is_refused_with_4bit_weights(runs):
    with pytest.raises(UsageError, match="--mx fp8 cannot run the layers of --load-in-4bit"):
        runs.train(mx="fp8", load_in_4bit=True, lora=True)
