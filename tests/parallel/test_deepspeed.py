import json
from dataclasses import replace

import pytest

from tests.runs import ROOT, assert_same_run, first_are_quick
from trainloop import UsageError
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import resolve
from trainloop.parallel.engines.deepspeed_config import complete_deepspeed_config
from trainloop.parallel.launch_settings import read_launch_settings

BOTH = json.loads((ROOT / "ds_configs" / "zero3_deepspeed_optimizer.json").read_text())
ZERO2 = {"zero_optimization": {"stage": 2}}


def resolved(runs, ds, **settings):
    config = config_from_dict(runs.settings(ds_config=ds, **settings))
    config = resolve(config, replace(read_launch_settings(config.hardware), world_size=2))
    return config, complete_deepspeed_config(config, world_size=2, total_steps=7, hidden_size=32, on_gpu=False)


@pytest.mark.parametrize("blocks", first_are_quick(2, [[], ["optimizer"], ["scheduler"], ["optimizer", "scheduler"]]))
def test_all_four_hand_offs_give_the_same_run(runs, two_ranks, blocks):
    run = two_ranks.train(
        runs, "ds", ds_config=ZERO2 | {block: BOTH[block] for block in blocks}, max_steps=10, min_lr=1e-4
    )
    owners = ["DeepSpeed" if block in blocks else "trainloop" for block in ("optimizer", "scheduler")]
    assert "The optimiser is {}'s, and the schedule is {}'s.".format(*owners) in two_ranks.log
    assert_same_run(run, runs.baseline(max_steps=10, min_lr=1e-4))
    assert '"auto"' not in (run.path / "ds_config.json").read_text()


def test_the_logged_rate_is_the_one_applied_by_deepspeeds_own_schedule(runs, two_ranks):
    scheduler = {"type": "WarmupLR", "params": {"warmup_type": "log", "warmup_num_steps": 4}}
    run = two_ranks.train(runs, "ds", ds_config=ZERO2 | {"scheduler": scheduler}, warmup_steps=None, max_steps=1)
    before = runs.train("start", lr=1e-12, max_steps=1).weights
    assert run.column("learning_rate") == pytest.approx([0.5e-3])  # log 2 / log 4
    # Adam's first step moves every weight by the rate.
    assert (run.weights["lm_head.weight"] - before["lm_head.weight"]).abs().max() == pytest.approx(0.5e-3, rel=1e-3)


def test_every_auto_is_filled_from_the_settings_and_the_model(runs):
    _, ds = resolved(runs, BOTH, weight_decay=0.2, max_grad_norm=0.5, mx="bf16", batch_size_per_device=1)
    assert ds["optimizer"]["params"] == {
        "lr": 1e-3,
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "weight_decay": 0.2,
        "torch_adam": True,
    }
    schedule = {"warmup_min_lr": 0, "warmup_max_lr": 1e-3, "warmup_num_steps": 2, "total_num_steps": 8}
    assert ds["scheduler"]["params"] == schedule | {"warmup_type": "linear"}
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    assert [ds[name] for name in sizes] == [1, 2, 4]
    assert (ds["gradient_clipping"], ds["bf16"], ds["fp16"]) == (0.5, {"enabled": True}, {"enabled": False})
    assert ds["zero_optimization"]["reduce_bucket_size"] == 32 * 32


def test_values_in_the_file_become_the_runs_settings(runs):
    fixed = {"gradient_clipping": 0.3, "train_batch_size": 6, "bf16": {"enabled": True}}
    fixed["optimizer"] = {"type": "AdamW", "params": {"lr": 0.5}}
    config, _ = resolved(runs, ZERO2 | fixed, lr=None, mx=None, global_batch_size=None)
    assert (config.max_grad_norm, config.global_batch_size, config.mx, config.lr) == (0.3, 6, "bf16", 0.5)


@pytest.mark.parametrize(
    ("ds", "settings", "message"),
    [
        ({"gradient_clipping": 0.3}, {"max_grad_norm": 1}, "gradient_clipping = 0.3 .* --max-grad-norm 1"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, {}, "optimizer.params.lr = 0.5 .* --lr 0.001"),
        ({"train_batch_size": 8}, {}, "train_batch_size = 8 .* --global-batch-size 4"),
        ({"bf16": {"enabled": True}}, {}, "bf16.enabled = true .* --mx no"),
        ({"bf16": {"enabled": False}}, {"mx": "bf16"}, "bf16.enabled = false .* --mx bf16"),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler": "cosine"}, "WarmupLR .* --lr-scheduler cosine"),
        ({"optimizer": {"type": "Lamb"}}, {}, "Use AdamW"),
        ({"zero_optimization": {"stage": 4}}, {}, "0, 1, 2 or 3"),
        ({"zero_optimization": [2]}, {}, "as a JSON object"),
        (ZERO2 | {"tensor_parallel": {"autotp_size": 2}}, {}, "autotp_size .* the same rows"),
        (ZERO2 | {"gradient_accumulation_steps": 1.5}, {}, "a whole number"),
        (
            {"zero_optimization": {}, "optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}}},
            {},
            "cannot follow optimizer.params.adam_w_mode",
        ),
        ({"steps_per_print": "auto"}, {}, "steps_per_print"),
    ],
)
def test_a_contradiction_names_both_sides(runs, ds, settings, message):
    with pytest.raises(UsageError, match=message):
        resolved(runs, ZERO2 | ds, **settings)


def test_an_unknown_preset_and_a_missing_deepspeed_are_explained(runs, monkeypatch):
    with pytest.raises(UsageError, match="Did you mean zero3"):
        resolved(runs, "zero_3")
    from trainloop.parallel.engines import choice

    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install 'deepspeed"):
        choice.choose_engine(resolved(runs, "zero3")[0].hardware, 2)


@pytest.mark.slow
def test_deepspeeds_compiled_adam_gives_the_same_run_through_a_resume(runs, two_ranks):
    ds = ZERO2 | {"optimizer": {"type": "AdamW"}}
    two_ranks.train(runs, "ds", fault={"kind": "SIGTERM", "steps": [2]}, ds_config=ds, max_steps=5)
    assert_same_run(two_ranks.train(runs, "ds", ds_config=ds, max_steps=5, resume=True), runs.baseline(max_steps=5))


def test_stage_0_is_the_plain_run_with_the_files_values(runs):
    run = runs.train(
        ds_config={"zero_optimization": {"stage": 0}, "gradient_clipping": 0.5, "train_batch_size": "auto"}
    )
    assert run.summary["backend"] == "single"
    assert_same_run(run, runs.baseline(max_grad_norm=0.5), tolerance=0)
