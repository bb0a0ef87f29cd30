"""What each task gets from the one loop."""

import json

import pytest

from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_gradients, assert_same_run, mostly_slow
from tests.tasks.rows import TASKS, set_up
from trainloop import UsageError
from trainloop.config.flags import config_from_dict

DISTILLING = {"use_kl_loss": True, "l1_coef": 0.5, "repeat_prob": 0.5, "add_negative_prompt": True, "max_steps": 3}
PRIVATE = {"private": True, "epsilon": 1, "corpus_path": "c"}
CASES = {
    "translation": ("translation", {"lora_config": LORA}),
    "groups": ("grouped-preference", {}),
    "groups-kl-lora": ("grouped-preference", {"kl_beta": 0.5, "lora_config": LORA}),
    "dpo": ("dpo", {}),
    "kto": ("kto", {"lora_config": LORA}),
    "embedding": ("embedding", {}),
    "grpo": ("grpo", {}),
    "grpo-kl-lora": ("grpo", {"kl_beta": 0.5, "lora_config": LORA, "temperature": 0.7}),
    "distill": ("distill", {"label_weight": 0.3}),
    "distill-on-policy": ("distill", {"on_policy": True, "max_completion_length": 12, "lora_config": LORA}),
    "reward": ("reward", {}),
    "reward-lora": ("reward", {"lora_config": LORA}),
    "classes": ("classification", {"class_weights": "balanced"}),
    "classes-encoder": ("classification", {"model_name": "bert"}),
    "classes-encoder-lora": ("classification", {"model_name": "bert", "lora_config": LORA}),
    "links": ("link-prediction", {"pooling": "mean", "batch_size_per_device": 1}),
    "context": ("context-to-lora", DISTILLING),
}


def assert_same_metrics(found, expected, tolerance):
    names = [
        name for name in expected if name not in ("eval_time", "step", "epoch", "event") and "signature" not in name
    ]
    assert len(names) >= 3
    assert {name: found[name] for name in names} == pytest.approx(
        {name: expected[name] for name in names}, abs=tolerance, rel=tolerance
    )


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "ddp"))
@pytest.mark.parametrize("case", mostly_slow(CASES, "kto", "grpo", "embedding"))
def test_two_ranks_give_the_run_of_one(runs, two_ranks, case, backend):
    set_up(runs, CASES[case][0], **CASES[case][1], lr=1e-4)
    if case == "context" and backend in ("zero3", "fsdp"):
        pytest.skip("refused, as the next test shows")
    if (case, backend) == ("translation", "zero3"):  # it gathers every weight for each generated token
        runs.common["max_test_rows"] = 3
    run = two_ranks.train(runs, "run", token_budget=60, eval_batch_size_per_device=2, **BACKENDS[backend])
    alone = runs.baseline(batch_size_per_device=16)
    assert run.summary["world_size"] == 2
    assert_same_run(run, alone)
    assert_same_metrics(run.events("eval")[-1], alone.events("eval")[-1], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_a_hypernetwork_refuses_sharded_weights(runs, two_ranks, backend):
    outcomes = two_ranks.run(set_up(runs, "context-to-lora").settings(**BACKENDS[backend]))
    two_ranks.close()
    assert all("UsageError" in outcome and "Use DDP, zero1 or zero2" in outcome for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "grpo" not in case and "policy" not in case])  # they sample
def test_bf16_under_deepspeed_follows_fp32(runs, two_ranks, case):
    set_up(runs, CASES[case][0], **CASES[case][1], lr=1e-4)
    run = two_ranks.train(runs, "run", mx="bf16", **BACKENDS["zero2"])
    fp32 = runs.baseline(batch_size_per_device=16)
    # A random model's probabilities are so small that, once the KL term is no longer 0, its rounding noise is as large.
    steps = 1 if "kl_beta" in CASES[case][1] else None
    assert run.column("grad_norm")[:steps] == pytest.approx(fp32.column("grad_norm")[:steps], rel=0.05)
    assert run.column("grad_norm") != fp32.column("grad_norm")
    assert run.column("eval_loss", "eval") == pytest.approx(fp32.column("eval_loss", "eval"), rel=0.02, abs=1e-3)
    if steps is None:
        assert_same_gradients(run, fp32, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "mamba", "gemma2"])
@pytest.mark.parametrize("case", ["translation", "groups-kl-lora", "dpo", "context", "grpo-kl-lora", "distill"])
def test_other_families_give_the_plain_paths_run(runs, model_folder, case, family):
    targets = {"mixtral": ["q_proj"], "mamba": ["in_proj"], "gemma2": ["down_proj"]}[family]
    settings = CASES[case][1] | {"lora_config": {"r": 2, "target_modules": targets}, "as_test": True}
    set_up(runs, CASES[case][0], model_name=model_folder(family), **settings)
    assert_same_run(runs.train(), runs.train("plain", no_fast_path=True, batch_size_per_device=1))


@pytest.mark.parametrize("case", mostly_slow(CASES, "kto", "grpo-kl-lora", "classes-encoder"))
def test_a_resume_is_bit_identical_and_evaluate_repeats_its_metrics(runs, command, case):
    task, settings = CASES[case]
    dropout = {"lora_config": LORA | {"lora_dropout": 0.2}} if case in ("translation", "links") else {}
    set_up(runs, task, **settings | dropout | {"max_steps": 5})
    with injected("stop", [2]):
        assert runs.train().summary["status"] == "interrupted"
    run = runs.train(resume=True)
    assert_same_run(run, runs.baseline(), tolerance=0)

    flags = ["evaluate", run.path, "--test-path", runs.common["test_path"], "--max-new-tokens", 5]
    if task == "grpo":  # no export brings code along
        assert "name it again" in command(*flags, status=2)
        flags += ["--reward", *runs.common["reward"]]
    assert_same_metrics(json.loads(command(*flags)), run.events("eval")[-1], 1e-4)


@pytest.mark.parametrize("task", mostly_slow(TASKS, "classification", "embedding"))
@pytest.mark.no_shortcuts
def test_check_the_smoke_run_the_saved_config_and_the_report(runs, command, tmp_path, task):
    set_up(runs, task)
    assert "train.jsonl:1" in command("check", *runs.flags())
    run = runs.train(as_test=True, mx="bf16")
    command("finetune", "--config", run.path / "config.yaml", "--output-dir", runs["again"].path)
    assert_same_run(runs["again"], run, tolerance=0)
    title = {"translation": "Chrf", "link-prediction": "Mrr", "context-to-lora": "Prefix matching"}
    title |= {"grpo": "Reward", "distill": "Kl", "classification": "Macro f1"}
    title |= {"kto": "Label accuracy", "embedding": "Mrr"}
    assert f"<h3>{title.get(task, 'Pair accuracy')}</h3>" in (run.path / "report.html").read_text()
    published = (run.model / "README.md").read_text() + (run.model / "trainloop.json").read_text()
    assert str(tmp_path.parent) not in published


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("translation", {"src_segm": " "}, "'src_segm' is empty"),
        ("translation", {"src_lang": None}, "'src_lang' is null"),
        ("translation", {"tgt_segm": "a<|reserved_special_token_13|>"}, "holds the marker"),
        ("grouped-preference", {"rewards": [1]}, "3 completions and 1 rewards"),
        ("grouped-preference", {"rewards": [1], "completions": ["a"]}, "at least 2"),
        ("grouped-preference", {"rewards": [1, 0, float("inf")]}, "finite"),
        ("grouped-preference", {"rewards": [1, 0, float("nan")]}, "finite"),
        ("grouped-preference", {"rewards": [1, 0, "1"]}, "finite"),
        ("grouped-preference", {"prompt": []}, "must be a list of messages"),
        ("grouped-preference", {"prompt": [{"role": "user", "content": ""}]}, "'prompt' is empty"),
        ("grouped-preference", {"completions": ["a", "b", ""]}, r"'completions.2.' is empty"),
        ("dpo", {"rejected": None}, "'rejected' is null"),
        ("dpo", {"chosen": [{"role": "user", "content": "a"}]}, "the assistant's turn"),
        ("grpo", {"prompt": " "}, "the prompt is empty"),
        ("reward", {"margin": "wide"}, "'margin' is 'wide'"),
        ("classification", {"label": None}, "'label' is null"),
        ("classification", {"label": float("nan")}, "'label' is NaN"),
        ("classification", {"text": " "}, "'text' is empty"),
        ("link-prediction", {"k_text": 7}, "'k_text' is a number"),
        ("context-to-lora", {"responses": ["a"]}, "2 prompts and 1 responses"),
        ("context-to-lora", {"prompts": [], "responses": []}, "'prompts' is empty"),
        ("context-to-lora", {"responses": ["a", ""]}, "item 2 of responses"),
    ],
)
def test_a_bad_row_is_refused_by_file_and_line(runs, task, change, message):
    rows = TASKS[task][0](4)
    rows[1] |= change
    with pytest.raises(UsageError, match=f"bad.jsonl:2: .*{message}"):
        set_up(runs, task).train(train_path=runs.file("bad.jsonl", rows))


def config(task, **settings):
    return config_from_dict({"model_name": "m", "train_path": "t", "output_dir": "o", "task": task} | settings)


@pytest.mark.parametrize(
    ("task", "given", "expected"),
    [
        ("translation", {}, {"global_batch_size": 1024, "batch_size_per_device": 4, "num_beams": 4}),
        ("translation", {"lora": True, "grad_accum": 2}, {"global_batch_size": None}),
        ("grouped-preference", {"test_size": 0.1}, {"kl_beta": 0, "num_samples": 50, "max_new_tokens": 256}),
        ("dpo", {}, {"kl_beta": 0.1}),
        ("link-prediction", {}, {"global_batch_size": 128, "lr": 1e-5, "lr_scheduler": "cosine", "warmup_ratio": 0.1}),
        ("link-prediction", PRIVATE, {"global_batch_size": 64, "lr": 5e-5, "lr_scheduler": "linear"}),
        (
            "link-prediction",
            {"lr_scheduler": "constant", "warmup_steps": 3},
            {"lr_scheduler": "constant", "warmup_ratio": None},
        ),
        ("context-to-lora", {}, {"lr": 4e-5, "warmup_steps": 100, "min_lr": 1e-7, "weight_decay": 0.01}),
    ],
)
def test_a_task_brings_defaults_that_never_overrule_the_user(task, given, expected):
    assert {name: getattr(config(task, **given), name) for name in expected} == expected


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ("lm", {"kl_beta": 1}),
        ("dpo", {"completion_field": "a"}),
        ("translation", {"system_prompt": "Be brief."}),
        ("link-prediction", {"long_rows": "split"}),
        ("link-prediction", {"epsilon": 1}),
        ("lm", {"private": True}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(task, setting):
    with pytest.raises(UsageError, match="has no effect"):
        config(task, **setting)
