"""The CUDA paths: `make test-gpu`. Needs no network."""

import json
import os

import pytest
import torch

from tests import reference, tiny
from tests.faults import injected
from tests.models.test_kernels import SYSTEM
from tests.runs import LORA, assert_same_run
from tests.tasks.rows import TASKS, set_up
from trainloop.models.memory.model import DEVICE_KINDS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = [pytest.mark.cuda, pytest.mark.no_shortcuts]
if os.environ.get("TRAINLOOP_TEST_CUDA") != "on-cpu":  # the GPU kit's --cpu runs all that can run without one
    pytestmark.append(needs_gpu)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("backend", [{}, {"fsdp": True}, {"ds_config": "zero3"}], ids=["single", "fsdp", "zero3"])
def test_fp32_equals_the_plain_loop_on_the_cpu(runs, lora, backend):
    losses, norms, _ = reference.train(runs.common["model_name"], runs.common["train_path"], 6, lora=lora)
    run = runs.train(max_steps=6, lora_config=lora, **backend)
    assert run.column("train_loss_batch") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-3)
    assert min(run.column("fwd_time")) > 0


@needs_gpu
@pytest.mark.parametrize("mx", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_variable_length_kernel_follows_fp32_with_windows_and_shared_prefixes(runs, model_folder, family, mx):
    path = runs.file("rows.jsonl", [row | {"prompt": SYSTEM + row["prompt"]} for row in tiny.rows(11)])
    settings = {"model_name": model_folder(family), "train_path": path, "lora_config": LORA, "lr": 1e-4}
    run, plain = runs.train(mx=mx, **settings), runs.train("plain", no_fast_path=True, **settings)
    assert "varlen" in run.summary["route"] and "shared_prefixes" in run.summary["route"]
    assert run.column("train_loss_batch") == pytest.approx(plain.column("train_loss_batch"), rel=0.01)


@needs_gpu
@pytest.mark.parametrize("technique", ["varlen", "grouped_attention", "fused_softmax", "liger"])
def test_a_gpu_technique_is_on_until_it_is_switched_off(runs, technique):
    if technique == "liger":
        pytest.importorskip("liger_kernel")
    assert technique in runs.train("on", mx="bf16", as_test=True).summary["route"]
    assert technique not in runs.train("off", mx="bf16", as_test=True, without=technique).summary["route"]


def test_tiles_and_offloading_give_the_plain_run(runs):
    run = runs.train(lora_config=LORA, memory_limit=0.001)
    assert "offloading" in run.summary["route"] and "tiled_mlp" in run.summary["route"]
    assert_same_run(run, runs.train("plain", lora_config=LORA, no_fast_path=True))


@pytest.mark.parametrize("task", TASKS)
def test_every_task_at_the_default_precision_follows_fp32(runs, task):
    set_up(runs, task, **{"model_name": "bert"} if task == "link-prediction" else {})
    run, plain = runs.train(mx="auto"), runs.train("plain")
    assert run.summary["skipped_updates"] == 0
    if task != "grpo":  # rounding changes what it samples
        assert run.column("train_loss_batch")[0] == pytest.approx(plain.column("train_loss_batch")[0], rel=0.03)


@needs_gpu
@pytest.mark.parametrize("mx", ["bf16", "fp16"])
@pytest.mark.parametrize("prefix", ["", SYSTEM], ids=["plain", "shared prefix"])
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_compiled_and_captured_run_follows_the_plain_one(runs, lora, prefix, mx, capsys):
    path = runs.file("rows.jsonl", [row | {"prompt": prefix + row["prompt"]} for row in tiny.rows(40)])
    settings = {"train_path": path, "lora_config": lora, "lr": 1e-4, "token_budget": 200}
    run, plain = runs.train(mx=mx, compile=True, **settings), runs.train("plain", no_fast_path=True, **settings)
    assert "cuda_graph" in run.summary["route"] and "Going on without" not in capsys.readouterr().err
    assert run.column("train_loss_batch") == pytest.approx(plain.column("train_loss_batch"), rel=0.01)
    assert run.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.05)
    assert min(run.column("fwd_time") + run.column("bwd_time")) > 0


@needs_gpu
@pytest.mark.parametrize("compile", [False, True])
def test_a_deterministic_resume_is_bit_for_bit(runs, compile):
    path = runs.file("long.jsonl", [{"text": f"{number} " + "the cat sat " * 80} for number in range(20)])
    runs.common |= {"train_path": path, "mx": "bf16", "deterministic": True, "compile": compile}
    with injected("SIGTERM", [2]):
        runs.train()
    assert_same_run(runs.train(resume=True), runs.train("unbroken"), tolerance=0)


@needs_gpu
def test_the_measured_budget_holds_a_memory_limit(runs, model_folder):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 8}
    path = runs.file("long.jsonl", [{"text": f"{number} " + "the cat sat " * 80} for number in range(128)])
    settings = {"model_name": model_folder(**sizes), "train_path": path, "mx": "bf16", "lora_config": LORA}
    run = runs.train(global_batch_size=64, batch_size_per_device=64, memory_limit=8, **settings)
    assert 4e9 < run.summary["peak_memory_bytes"] + DEVICE_KINDS["cuda"].runtime_bytes < 8e9


def test_a_resume_follows_the_unbroken_run(runs):
    with injected("SIGTERM", [2]):
        runs.train(lora=True, max_steps=5)
    assert_same_run(runs.train(lora=True, max_steps=5, resume=True), runs.train("unbroken", lora=True, max_steps=5))


@needs_gpu
def test_ligers_kernels_give_the_plain_run(runs):
    pytest.importorskip("liger_kernel")
    run = runs.train(lora_config=LORA)
    assert "liger" in run.summary["route"]
    assert_same_run(run, runs.train("plain", lora_config=LORA, no_fast_path=True))


@needs_gpu
@pytest.mark.parametrize("backend", [{}, {"ds_config": "zero2"}], ids=["single", "zero2"])
def test_a_smoke_run_in_fp16_applies_its_update(runs, backend):
    run, plain = runs.train(mx="fp16", as_test=True, **backend), runs.train("plain", as_test=True)
    assert run.summary["skipped_updates"] == 0
    assert run.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.02)


@needs_gpu
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_the_plan_foresees_the_peak(runs, model_folder, command, lora):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 8}
    path = runs.file("long.jsonl", [{"text": f"{number} " + "the cat sat " * 80} for number in range(64)])
    settings = {"model_name": model_folder(**sizes), "train_path": path, "global_batch_size": 32, "mx": "bf16"}
    plan = json.loads(command("check", "--json", *runs.flags(lora_config=lora, **settings)))["plan"]["single"]
    torch.cuda.reset_peak_memory_stats()
    allocated = runs.train(lora_config=lora, **settings).summary["peak_memory_bytes"]
    assert plan["peak_gb"] * 1e9 - DEVICE_KINDS["cuda"].runtime_bytes == pytest.approx(allocated, rel=0.15)


@needs_gpu
@pytest.mark.parametrize("task", ["grpo", "distill"])
def test_the_tasks_that_sample_or_distil_give_the_plain_paths_run(runs, task):
    set_up(runs, task, lora_config=LORA)
    assert_same_run(runs.train(), runs.train("plain", no_fast_path=True))
