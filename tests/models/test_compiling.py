"""Packs in a few sizes, and compiled blocks. Most tests trace the blocks as the compiler does, but make no kernels."""

import os
import random
import re
from pathlib import Path

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference, tiny
from tests.faults import injected
from tests.models.test_fast_path import gradients, own_logprobs, rows
from tests.models.test_kernels import SYSTEM, nested_prefixes
from tests.runs import BACKENDS, LORA, PYTHON, assert_same_run, command, first_are_quick, mostly_slow
from tests.tasks.rows import set_up
from trainloop.config import groups
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings
from trainloop.errors import UsageError
from trainloop.models.fast import attention, compiling
from trainloop.models.fast.batch import packed_batch, padded_to_size
from trainloop.models.fast.path import TECHNIQUES, FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.training.plan import make_plan, should_compile
from trainloop.training.resume import Checkpoint

COMPILED = FastPath("packed", True, frozenset({"compile", "folded_lora", "fused_norm"}))
GEMMA_3 = {"sliding_window": 8, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}


def adapted(family="llama", **overrides):
    model = tiny.model(family, **overrides)
    peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))
    return model.train()


def test_every_technique_that_can_be_switched_off_has_a_row():
    assert set(groups.TECHNIQUES) == set(TECHNIQUES) - {"compile"}


@pytest.mark.parametrize(("shortest", "longest", "count"), [(90, 300, 16), (150, 1200, 16), (90, 300, 96)])
def test_packs_come_in_few_sizes_with_little_padding(shortest, longest, count):
    generator, sizes, real, padded = random.Random(0), set(), 0, 0
    for _ in range(40):
        inputs = packed_batch(rows(*(generator.randint(shortest, longest) for _ in range(count)))).inputs
        fixed = padded_to_size(inputs, shares_prefixes=False)
        sizes.add(tuple(tensor.shape for tensor in [fixed["input_ids"], *fixed["row_bounds"]] if tensor is not None))
        real, padded = real + inputs["input_ids"].numel(), padded + fixed["input_ids"].numel()
    assert len(sizes) <= 12 and padded < 1.07 * real


@pytest.mark.parametrize(
    ("family", "overrides", "kinds"),
    first_are_quick(1, [("llama", {"num_hidden_layers": 3}, 1), ("qwen3", {}, 1), ("gemma3_text", GEMMA_3, 2)]),
)
def test_each_kind_of_block_is_one_graph_for_all_packs_and_gives_the_models_own_gradients(
    traced, family, overrides, kinds
):
    model = adapted(family, **overrides)
    packs = [rows(9, 30, 2), rows(200, 40, 100), nested_prefixes(), rows(*[5] * 40)]
    expected = [own_logprobs(model, sequences) for sequences in packs]
    expected_gradients = [gradients(model, logprobs.mean()) for logprobs in expected]
    scorer = Scorer(model, COMPILED.adding("shared_prefixes"))
    for sequences, logprobs, right in zip(packs, expected, expected_gradients, strict=True):
        found = scorer(scorer.collate(sequences)).logprobs
        torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)
        torch.testing.assert_close(gradients(model, found.mean()), right, atol=1e-5, rtol=1e-3)
    assert len(traced) == kinds


def test_two_packs_of_one_size_run_the_same_operators_on_the_same_shapes():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, repr(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.size, args))))
            return operator(*args, **kwargs or {})

    model, calls, by_pack = adapted(), [], []
    scorer = Scorer(model, COMPILED.adding("shared_prefixes"))
    for sequences in (rows(9, 30, 2), rows(50, 3, 3, 4)):
        (batch,) = scorer.collate(sequences)
        with Log():
            gradients(model, model.model(**batch.inputs, use_cache=False).last_hidden_state.sum())
        by_pack.append(calls[:])
        calls.clear()
    assert by_pack[0] == by_pack[1] and len(by_pack[0]) > 100
    assert torch.ops.aten._local_scalar_dense.default not in dict(by_pack[0])


@pytest.mark.slow
def test_a_hook_that_comes_after_compiling_is_still_called(traced):
    model, calls = adapted(), []
    scorer = Scorer(model, COMPILED)
    scorer(scorer.collate(rows(9, 5)))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    scorer(scorer.collate(rows(9, 5)))
    assert calls == [1] and len(traced) == 1


def test_a_compiled_run_is_the_plain_loops_and_compiles_once_also_where_it_recomputes(runs, traced, monkeypatch):
    path = runs.file("rows.jsonl", [row | {"prompt": SYSTEM + row["prompt"]} for row in tiny.rows(11)])
    monkeypatch.setattr("trainloop.models.memory.budget.Budget.share_to_recompute", lambda *_: 0.5)
    run = runs.train(train_path=path, lora_config=LORA, compile=True, max_steps=6)
    losses, norms, _ = reference.train(runs.common["model_name"], path, 6, lora=LORA)
    assert run.column("train_loss_batch") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    assert "compile" in run.summary["route"] and "shared_prefixes" in run.summary["route"] and len(traced) == 1


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "grpo", "distill", "reward", "classification"])
def test_other_tasks_compile_and_give_the_same_run(runs, traced, task):
    # With the default epsilon, Adam turns the rounding error of a gradient near 1e-9 into a step of 1e-3.
    run = set_up(runs, task, lora_config=LORA, adam_eps=1e-5).train(compile=True)
    assert_same_run(run, runs.baseline())
    assert "compile" in run.summary["route"] and traced


def bounds_of_the_first_pack(attend):
    """As compiled code would be that had taken the bounds for constants."""
    first = []

    def wrong(query, key, value, bounds, options):
        if torch.compiler.is_compiling():
            bounds = bounds._replace(cu_seqlens_q=first[0], cu_seqlens_k=first[1])
        return attend(query, key, value, bounds, options)

    def noting(inputs, shares_prefixes):
        padded = padded_to_size(inputs, shares_prefixes)
        first.extend(padded["row_bounds"][:2])
        return padded

    return wrong, noting


@pytest.mark.parametrize("mx", mostly_slow(["no", "bf16"], "bf16"))
def test_the_check_catches_bounds_that_were_compiled_in(runs, traced, monkeypatch, capsys, mx):
    wrong, noting = bounds_of_the_first_pack(attention.attend_in_one_kernel)
    monkeypatch.setattr(attention, "attend_in_one_kernel", wrong)
    monkeypatch.setattr("trainloop.models.fast.scoring.padded_to_size", noting)
    run = runs.train(compile=True, mx=mx)
    assert "going on without compiling. Mismatch: output 1 is off" in capsys.readouterr().err
    assert_same_run(run, runs.baseline(mx=mx), tolerance=0)


def test_a_compiler_that_fails_costs_one_line(runs, monkeypatch, capsys):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(compiling, "_compiled", lambda kind: torch.compile(lambda block, x, **_: x + 1, backend=broken))
    run = runs.train(compile=True)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "without compiling" in line and "compile" not in run.summary["route"]
    assert_same_run(run, runs.baseline(), tolerance=0)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"no_fast_path": True}, "packed rows"),
        ("mixtral", {}, "balancing loss"),
        pytest.param("gemma2", {}, "has no capped scores", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_compiled_says_why(runs, model_folder, capsys, family, settings, reason):
    run = runs.train(model_name=model_folder(family), compile=True, as_test=True, **settings)
    assert reason in capsys.readouterr().err and "compile" not in run.summary["route"]


def test_the_flag_takes_auto_true_and_false():
    required = ["--model-name", "m", "--train-path", "t", "--output-dir", "o"]
    flags = [[], ["--compile"], ["--compile", "false"], ["--compile", "auto"], ["--compile=true"]]
    assert [parse_config(required + more).hardware.compile for more in flags] == ["auto", True, False, "auto", True]
    with pytest.raises(UsageError, match="true or false or auto"):
        parse_config([*required, "--compile", "sometimes"])


def test_auto_compiles_long_runs_on_a_gpu():
    def choice(device="cuda", steps=5000, row_tokens=200, **settings):
        required = {"model_name": "m", "train_path": "t", "output_dir": "o", "global_batch_size": 16}
        config = config_from_dict(required | settings)
        return should_compile(config, Surroundings(device_type=device), steps, row_tokens)

    assert choice() and not choice(device="cpu") and choice(device="cpu", compile=True) and not choice(compile=False)
    assert not choice(steps=100) and choice(steps=100, row_tokens=4000) and choice(steps=100, global_batch_size=256)


@pytest.mark.parametrize(("saved", "compiles"), [({"compile": True}, True), ({"compile": False}, False), ({}, False)])
def test_a_resume_keeps_the_choice_to_compile(runs, saved, compiles):
    config = config_from_dict(runs.settings(max_steps=5000))
    gpu = Surroundings(device_type="cuda")
    assert make_plan(config, gpu, Checkpoint(Path(), {"settings": saved})).compiles == compiles


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA | {"lora_dropout": 0.1}], ids=["full", "lora with dropout"])
def test_real_kernels_resume_bit_for_bit_in_a_process_with_a_cold_cache(runs, tmp_path, lora):
    runs.common |= {"lora_config": lora, "max_steps": 5}
    with injected("stop", [2]):
        runs.train(compile=True)
    command(PYTHON, "-m", "trainloop.finetune", *runs.flags(resume=True), TORCHINDUCTOR_CACHE_DIR=tmp_path / "cold")
    assert "compile" in runs["run"].summary["route"]
    assert_same_run(runs["run"], runs.train("unbroken", compile=True), tolerance=0)
    if lora is None:
        assert_same_run(runs["run"], runs.baseline())


@pytest.mark.slow
def test_real_kernels_take_onednns_products(runs, monkeypatch):
    monkeypatch.setattr("trainloop.models.fast.path.onednn_is_faster", lambda: True)
    run = runs.train(lora_config=LORA, compile=True)
    assert "compile" in run.summary["route"] and "onednn" in run.summary["route"]
    assert_same_run(run, runs.train("plain", lora_config=LORA, no_fast_path=True))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_real_kernels_give_the_same_run_on_two_ranks(runs, two_ranks, backend):
    run = two_ranks.train(runs, "run", lora_config=LORA, compile=True, **BACKENDS[backend])
    assert_same_run(run, runs.baseline(lora_config=LORA))
    assert ("compile" in run.summary["route"]) == (backend != "zero3")


@pytest.mark.slow
def test_an_adapter_with_dropout_compiles_and_the_compiler_is_left_as_it_was(runs, traced, tmp_path):
    torch._dynamo.config.optimize_ddp = True
    settings = {"lora_config": LORA | {"lora_dropout": 0.1}, "cache_dir": tmp_path / "cache"}
    with injected("stop", [1]):
        run = runs.train(compile=True, deterministic=True, **settings)
    assert "compile" in run.summary["route"] and any("rand_like" in graph.print_readable(False) for graph in traced)
    assert torch._dynamo.config.optimize_ddp and str(tmp_path) not in os.environ["TORCHINDUCTOR_CACHE_DIR"]
    stored = (runs.train(resume=True, **settings).path / "config.yaml").read_text()
    assert "compile: true" in stored and "deterministic: true" in stored


@pytest.mark.parametrize(
    ("family", "lora", "reason"), [("gemma2", None, "capped"), ("llama", {"use_dora": True}, "DoRA")]
)
def test_what_cannot_be_compiled_is_said_in_words(runs, model_folder, capsys, family, lora, reason):
    run = runs.train(model_name=model_folder(family), lora_config=lora and LORA | lora, compile=True, as_test=True)
    assert (
        re.search(f"is not compiled, as .*{reason}", capsys.readouterr().err) and "compile" not in run.summary["route"]
    )
