"""Ranks that share each micro-batch, against one process."""

import json
from contextlib import closing

import pytest

from tests import tiny
from tests.ranks import Ranks
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop.errors import UsageError

SYSTEM = "the cat sat on the mat under a red tree " * 3
SPLIT = {"sequence_parallel": 2}
# Packs of several rows and of odd lengths. Some have all their labels on one rank.
PACKS = {"global_batch_size": 5, "max_steps": 3, "token_budget": 60}


@pytest.mark.parametrize("lora", [pytest.param(None, id="full"), pytest.param(LORA, id="lora", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", mostly_slow(["zero1", *MAIN_BACKENDS], "ddp", "fsdp"))
def test_two_ranks_give_one_ranks_run_with_packing_grouped_keys_and_a_window(
    runs, model_folder, two_ranks, backend, lora
):
    settings = PACKS | {"model_name": model_folder("mistral"), "lora_config": lora}
    run = two_ranks.train(runs, "run", **settings, **SPLIT, **BACKENDS[backend])
    alone = runs.baseline(**settings)
    assert_same_run(run, alone)
    assert run.column("model_flops") == pytest.approx(alone.column("model_flops"))
    assert run.summary["eval_tokens"] == alone.summary["eval_tokens"]
    worst_rows = [[row["source"] for row in each.events("samples")[-1]["worst_rows"]] for each in (run, alone)]
    assert worst_rows[0] == worst_rows[1]


MODELS = {
    "heads that do not divide": ("mistral", {"num_attention_heads": 3, "num_key_value_heads": 1}),
    "fewer keys than ranks": ("llama", {"num_key_value_heads": 1}),
    "capped scores": ("gemma2", {"num_key_value_heads": 1}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}),
    "experts": ("mixtral", {}),
    "learned positions": ("gpt2", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MODELS)
def test_other_models_behind_a_shared_prefix(runs, model_folder, two_ranks, case):
    family, sizes = MODELS[case]
    rows = [row | {"prompt": SYSTEM + row["prompt"]} for row in tiny.rows(7)]
    settings = {"model_name": model_folder(family, **sizes), "train_path": runs.file("rows.jsonl", rows)}
    assert_same_run(two_ranks.train(runs, "run", **settings, **SPLIT), runs.baseline(**settings))


@pytest.mark.parametrize("lora", [None, pytest.param(LORA, marks=pytest.mark.slow)])
def test_a_loss_that_is_no_sum_over_tokens(runs, two_ranks, lora):
    answers = [row["completion"] for row in tiny.rows(12)]
    rows = [{"prompt": "Hello", "chosen": answers[index], "rejected": answers[index + 6]} for index in range(6)]
    path = runs.file("pairs.jsonl", rows)
    settings = {"task": "dpo", "train_path": path, "test_path": path, "lora_config": lora}
    assert_same_run(two_ranks.train(runs, "run", **settings, **SPLIT), runs.baseline(**settings))


@pytest.mark.parametrize(("first", "then"), [(2, 1), pytest.param(1, 2, marks=pytest.mark.slow)])
def test_a_run_resumes_with_another_number(runs, two_ranks, first, then):
    two_ranks.train(runs, "run", {"kind": "stop", "steps": [1]}, sequence_parallel=first, **PACKS)
    assert_same_run(two_ranks.train(runs, "run", sequence_parallel=then, resume=True, **PACKS), runs.baseline(**PACKS))


@pytest.mark.slow
def test_four_ranks_as_two_replicas_or_as_one(runs):
    with closing(Ranks(4)) as ranks:
        for size, backend in [(2, "ddp"), (2, "fsdp"), (2, "zero3"), (4, "zero2")]:
            run = ranks.train(runs, f"{backend}{size}", sequence_parallel=size, **PACKS, **BACKENDS[backend])
            assert_same_run(run, runs.baseline(**PACKS))


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_bf16_follows_fp32(runs, two_ranks, backend):
    run = two_ranks.train(runs, "run", mx="bf16", lora_config=LORA, **PACKS, **SPLIT, **BACKENDS[backend])
    alone = runs.baseline(lora_config=LORA, **PACKS)
    assert run.column("train_loss_batch") == pytest.approx(alone.column("train_loss_batch"), rel=0.01)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=0.03)


@pytest.mark.parametrize(
    ("family", "sizes", "cause"),
    [
        pytest.param("falcon_h1", {}, "recurrent layers", marks=pytest.mark.slow),
        ("mistral", {"num_attention_heads": 1, "num_key_value_heads": 1}, "an attention head for each rank"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(runs, model_folder, two_ranks, family, sizes, cause):
    outcomes = two_ranks.run(runs.settings(model_name=model_folder(family, **sizes), **SPLIT))
    assert all(outcome.startswith("UsageError") and cause in outcome for outcome in outcomes)


def test_the_start_up_check_catches_a_wrong_exchange(runs, two_ranks):
    outcomes = two_ranks.run(runs.settings(**SPLIT), kind="swapped stretches")
    assert all("--sequence-parallel is not exact" in outcome for outcome in outcomes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a multiple of 2 processes, and this run has 1"),
        ({"no_fast_path": True}, "needs packed rows"),
        ({"task": "context-to-lora"}, "--sequence-parallel has no effect with --task context-to-lora"),
    ],
)
def test_settings_that_cannot_work_are_refused(runs, settings, message):
    with pytest.raises(UsageError, match=message):
        runs.train(**SPLIT, **settings)


@pytest.mark.slow
def test_the_plan_counts_each_ranks_share(command, model_folder):
    flags = ["--model-name", model_folder(max_position_embeddings=2**16), "--ctx-len", 2**16, "-nd", 4, "--json"]
    flags += ["--plan-for", "gpu", "--mx", "bf16"]
    whole, split = (json.loads(command("check", *flags, "--sequence-parallel", n))["plan"]["ddp"] for n in (1, 4))
    assert split["tflop"] == pytest.approx(whole["tflop"] / 4, rel=0.05)
    assert split["token_budget"] == 4 * whole["token_budget"]
