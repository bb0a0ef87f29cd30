"""Every backend, on two real processes, against one process."""

import json

import pytest
import torch

from tests import reference, tiny
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, first_are_quick, mostly_slow

# 11 unequal rows in updates of 5, 5 and 1: the last leaves a rank without any. Small micro-batches make several each.
UNEVEN = {"global_batch_size": 5, "max_steps": 4, "token_budget": 40, "weight_decay": 0.1}


# The presets beyond the main ones differ only in where the optimiser's state lives.
@pytest.mark.parametrize(
    ("backend", "lora"),
    [
        *((name, None) for name in MAIN_BACKENDS),
        *(pytest.param(name, None, marks=pytest.mark.slow) for name in BACKENDS if name not in MAIN_BACKENDS),
        *(
            (name, LORA) if name in ("fsdp", "zero3") else pytest.param(name, LORA, marks=pytest.mark.slow)
            for name in BACKENDS
        ),
    ],
)
def test_every_backend_gives_the_one_process_run(runs, two_ranks, backend, lora):
    alone = runs.baseline(lora_config=lora, **UNEVEN)
    run = two_ranks.train(runs, backend, lora_config=lora, **UNEVEN, **BACKENDS[backend])
    assert_same_run(run, alone)
    assert run.summary["world_size"] == 2 and backend[:5] in run.summary["backend"]
    for name in ("trainable_parameters", "expected_lora_parameters", "eval_tokens"):
        assert run.summary[name] == alone.summary[name]
    assert all(weight.any() for weight in run.weights.values())
    assert min(run.column("optim_step_time")) > 0
    torch.testing.assert_close(run.tensors(4, "exp_avg"), alone.tensors(4, "exp_avg"), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("backend", mostly_slow(["zero1", *MAIN_BACKENDS], "zero2"))
def test_bf16_follows_fp32_with_fp32_master_weights(runs, model_folder, two_ranks, backend, lora):
    settings = UNEVEN | {"model_name": model_folder(dtype=torch.bfloat16), "lora_config": lora, "lr": 1e-4}
    alone = runs.baseline(**settings)
    run = two_ranks.train(runs, backend, mx="bf16", **settings, **BACKENDS[backend])
    assert run.column("train_loss_batch") == pytest.approx(alone.column("train_loss_batch"), rel=0.01)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=0.03)
    assert run.summary["eval_loss"] == pytest.approx(alone.summary["eval_loss"], rel=0.01)
    assert run.column("train_loss_batch") != alone.column("train_loss_batch")
    for weight in run.weights.values():
        assert weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())


@pytest.mark.parametrize("backend", first_are_quick(3, BACKENDS))
def test_the_clipping_limit_reaches_every_backend(runs, two_ranks, backend):
    run = two_ranks.train(runs, backend, max_grad_norm=0.01, max_steps=1, **BACKENDS[backend])
    clipped = 10 * torch.cat([moment.flatten() for moment in run.tensors(1, "exp_avg").values()])
    assert clipped.norm() == pytest.approx(0.01, rel=1e-4)
    assert run.column("grad_norm")[0] > 1


@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_a_single_test_row_counts_once(runs, two_ranks, backend):
    path = runs.file("one.jsonl", tiny.rows(3)[2:])
    run = two_ranks.train(runs, backend, test_path=path, max_steps=1, eval_at_start=True, **BACKENDS[backend])
    expected = [reference.eval_loss(folder, path) for folder in (runs.common["model_name"], run.model)]
    assert run.column("eval_loss", "eval") == pytest.approx(expected, abs=1e-5)
    assert run.summary["eval_tokens"] == reference.encode(tiny.tokenizer(), path)[0][2]


VARIANTS = {
    "added tokens, tied": ("qwen3", LORA),
    "added tokens, untied": ("llama", LORA),
    "added tokens, full": ("qwen3", None),
    "saved embeddings": ("qwen3", "qv_embeddings"),
    "adapted head and DoRA": ("llama", LORA | {"target_modules": ["lm_head", "v_proj"], "use_dora": True}),
    "experts": ("mixtral", LORA),
    "experts, full": ("mixtral", None),
    "conv1d": ("gpt2", LORA),
    "recurrent": ("falcon_h1", None),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("backend", ["zero3", "fsdp", "ddp"])
def test_sharding_keeps_added_tokens_adapters_and_other_families_right(runs, model_folder, two_ranks, backend, variant):
    family, lora = VARIANTS[variant]
    lora = json.loads(json.dumps(lora)) if lora != "qv_embeddings" else LORA | {"modules_to_save": ["lm_head"]}
    (runs.folder / "tokens.json").write_text('{"tokens": ["<A>", "<B>", "<C>"]}')
    rows = [{"prompt": "<A>" + row["prompt"], "completion": row["completion"] + "<B>"} for row in tiny.rows(11)]
    settings = UNEVEN | {
        "model_name": model_folder(family),
        "lora_config": lora,
        "train_path": runs.file("t.jsonl", rows),
    }
    settings["special_token_path"] = runs.folder / "tokens.json"
    run = two_ranks.train(runs, backend, **settings, **BACKENDS[backend])
    assert_same_run(run, runs.baseline(**settings), tolerance=2e-4)
    assert reference.eval_loss(run.model, runs.common["test_path"]) == pytest.approx(run.summary["eval_loss"], abs=1e-4)


@pytest.mark.slow
def test_waiting_for_the_tokenising_rank_is_not_bound_by_the_collective_timeout(runs):
    from contextlib import closing

    from tests.ranks import Ranks

    settings = {"collective_timeout": 5, "cache_dir": runs.folder / "cache", "max_steps": 1}
    with closing(Ranks(2)) as ranks:
        run = ranks.train(runs, "run", fault={"seconds": 8}, **settings)
    assert run.summary["status"] == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3", "zero2_offload"])
def test_zero_adds_up_many_small_gradients_in_fp32(runs, two_ranks, backend):
    """In bf16, a sum of equal terms stops growing at 256 of them, and is percents off well before."""
    settings = {"mx": "bf16", "max_steps": 1, "max_grad_norm": 0, "test_path": None, "batch_size_per_device": 1}
    row, norms = tiny.rows(1), []
    for count in (2, 150):
        settings |= {"train_path": runs.file(f"{count}.jsonl", row * count), "global_batch_size": count}
        run = two_ranks.train(runs, f"run{count}", ds_config=backend, **settings)
        norms.append(run.tensors(1, "exp_avg"))
    error = torch.nn.utils.get_total_norm([norms[1][name] - norms[0][name] for name in norms[0]])
    assert error < 0.015 * torch.nn.utils.get_total_norm(norms[0].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "lora",
    [LORA | {"use_dora": True}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}],
    ids=["dora", "copies"],
)
def test_fsdp_gives_peft_the_whole_of_each_weight_that_it_reads(runs, two_ranks, lora):
    assert_same_run(two_ranks.train(runs, "run", fsdp=True, lora_config=lora), runs.baseline(lora_config=lora))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3", "zero2_offload"])
def test_zero_in_bf16_skips_and_resumes_bit_for_bit(runs, two_ranks, backend):
    """With fp32 gradients, stage 1 has an optimiser class of its own."""
    settings = {"mx": "bf16", "ds_config": backend, "weight_decay": 0.1, "max_steps": 4}
    unbroken = two_ranks.train(runs, "unbroken", {"kind": "nan", "steps": [3]}, **settings)
    two_ranks.train(runs, "run", {"kind": "stop", "steps": [2]}, **settings)
    run = two_ranks.train(runs, "run", {"kind": "nan", "steps": [3]}, resume=True, **settings)
    assert run.column("skipped") == [False, False, True, False]
    assert_same_run(run, unbroken, tolerance=0)
