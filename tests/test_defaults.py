"""The defaults that follow from the model and the rows, and who keeps them."""

import json
import shutil

import pytest
import yaml

from tests import large, tiny
from tests.runs import Output, assert_same_run, mostly_slow
from tests.tasks.rows import TASKS, set_up
from trainloop.config import defaults
from trainloop.config.flags import config_from_dict
from trainloop.config.resolve import Surroundings
from trainloop.errors import UsageError
from trainloop.tasks.lm import LanguageModelling
from trainloop.training.plan import make_plan

BARE = {"lr": None, "warmup_steps": None, "global_batch_size": None, "num_epochs": None}
USUAL = {"r": 16, "lora_alpha": 32}


@pytest.fixture
def runs(runs):
    runs.common |= BARE
    return runs


def planned_settings(settings, **surroundings):
    return make_plan(config_from_dict(settings), Surroundings(**surroundings)).config.settings()


def stored(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("width", "has_experts", "lora", "updates", "rate"),
    [
        (384, False, USUAL, 100, 1e-3),
        (2000, False, USUAL, 1000, 5e-4),
        (8000, False, USUAL, 100, 2.5e-4),
        (2000, True, USUAL, 100, 3e-4),
        (8000, True, USUAL, 100, 2.5e-4),
        (2000, False, USUAL, 10_000, 2.5e-4),
        (2000, False, {"r": 64, "lora_alpha": 32}, 100, 5e-4),
        (2000, False, {"r": 64, "lora_alpha": 160}, 100, 1e-4),
        (2000, False, {"r": 25, "lora_alpha": 32, "use_rslora": True}, 100, 1e-4),
        (2000, False, {"lora_alpha": 8, "alpha_pattern": {"q_proj": 160}}, 100, 1e-4),
        (2000, False, {"lora_alpha": 1}, 100, 2e-3),
        (2000, False, {"lora_alpha": 0}, 100, 2e-3),
        (2000, False, USUAL | {"modules_to_save": ["lm_head"]}, 100, 2e-4),
        (384, False, None, 100, 1e-4),
        (4000, False, None, 100, 1.5e-5),
        (4000, False, None, 10_000, 7.5e-6),
    ],
)
def test_the_rate_of_supervised_tuning(width, has_experts, lora, updates, rate):
    assert defaults.learning_rate(defaults.SUPERVISED, width, has_experts, lora, updates).value == rate


@pytest.mark.parametrize(
    ("rows", "batch", "epochs"), [(11, 2, 3), (40, 2, 2), (60, 2, 1), (400, 4, 1), (1599, 8, 1), (1600, 16, 1)]
)
def test_few_rows_get_smaller_batches_and_only_a_tiny_set_more_epochs(runs, rows, batch, epochs):
    found = planned_settings(runs.settings(train_path=runs.file("rows.jsonl", tiny.rows(rows)), test_path=None))
    assert (found["global_batch_size"], found["num_epochs"]) == (batch, epochs)


def test_translation_goes_through_a_small_set_once(runs):
    set_up(runs, "translation").common |= BARE | {"train_path": runs.file("rows.jsonl", TASKS["translation"][0](800))}
    found = planned_settings(runs.settings())
    assert (found["global_batch_size"], found["num_epochs"]) == (8, 1)
    assert defaults.epochs(defaults.SUPERVISED, usual=4, rows=25_600, usual_batch=1024).value == 4


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"lr": 3e-3}, {"lr": 3e-3, "adam_betas": None, "global_batch_size": 2}),
        ({"adam_betas": [0.8, 0.9]}, {"lr": 1e-4, "adam_betas": [0.8, 0.9]}),
        ({"batch_size_per_device": 5}, {"global_batch_size": 5, "num_epochs": 1}),
        ({"grad_accum": 2}, {"global_batch_size": 32, "num_epochs": 1}),
        ({"global_batch_size": 16}, {"global_batch_size": 16, "num_epochs": 1}),
        ({"num_epochs": 1}, {"global_batch_size": 2, "num_epochs": 1}),
        ({"max_steps": 500}, {"global_batch_size": 16, "adam_betas": [0.8, 0.999]}),
        ({"max_steps": 10_000}, {"lr": 5e-5, "adam_betas": [0.9, 0.999]}),
        ({"max_steps": 10_000, "as_test": True}, {"lr": 5e-5, "adam_betas": [0.9, 0.999], "warmup_steps": 10}),
        ({"num_epochs": 5000, "global_batch_size": 6, "as_test": True}, {"lr": 5e-5}),
        ({"lora_alpha": 64}, {"lr": 5e-4}),
        ({"lora": True, "min_lr": 8e-4}, {"lr": 1e-3}),
    ],
    ids=str,
)
def test_a_flag_overrules_a_default(runs, given, expected):
    found = planned_settings(runs.settings(**given))
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("task", ["lm", *TASKS])
def test_no_default_follows_the_hardware(runs, task):
    if task != "lm":
        set_up(runs, task).common |= BARE | {"batch_size_per_device": None}
    laptop, cluster = (
        planned_settings(runs.settings(), **place) for place in [{}, {"world_size": 64, "device_type": "cuda"}]
    )
    assert laptop == cluster


@pytest.mark.parametrize(("task", "product"), [("grpo", 5e-5 * 16), ("embedding", 2e-4 * 16), ("classification", 8e-3)])
def test_a_task_whose_rate_is_not_measured_keeps_its_product_with_alpha(runs, task, product):
    set_up(runs, task, lora=True)
    for alpha in (16, 32):
        assert planned_settings(runs.settings(lora_alpha=alpha))["lr"] * alpha == pytest.approx(product)


def test_the_log_gives_each_value_with_its_reason_and_config_yaml_holds_it(runs, capsys):
    run = runs.train(lora=True)
    log, settings = capsys.readouterr().err, stored(run)
    assert "--lr is 0.001, for LoRA, a width of 32, an alpha of 32." in log
    assert "--global-batch-size is 2, for 11 rows" in log and "--num-epochs is 3, for only 11 rows" in log
    assert [settings[name] for name in ("lr", "global_batch_size", "num_epochs")] == [1e-3, 2, 3]
    assert settings["lora_config"]["r"] == 16 and settings["adam_betas"] == [0.5, 0.999]
    assert max(run.column("learning_rate")) == 1e-3 and run.summary["steps"] == 18
    explicit = {"lr": 1e-3, "global_batch_size": 2, "num_epochs": 3, "adam_betas": [0.5, 0.999], "lora_r": 16}
    assert_same_run(run, runs.train("explicit", **explicit), tolerance=0)


@pytest.fixture
def other_rules(monkeypatch):
    """Call it to become a later release."""

    def change():
        monkeypatch.setattr(defaults, "learning_rate", lambda *_: defaults.Default(0.5, "a test"))
        monkeypatch.setattr(defaults, "adam_betas", lambda *_: defaults.Default([0.1, 0.2], "a test"))
        for name in ("batch_size", "epochs"):
            monkeypatch.setattr(defaults, name, lambda *_: defaults.Default(7, "a test"))

    return change


@pytest.mark.parametrize("task", mostly_slow(["lm", "translation", "classification", "kto"], "lm", "translation"))
def test_a_stored_run_keeps_its_own_on_a_resume_a_branch_and_a_repeat(runs, other_rules, task):
    if task != "lm":
        set_up(runs, task).common |= BARE | {"batch_size_per_device": None}
    runs.common |= {"lora": True, "save_steps": 2, "num_checkpoints_to_keep": 100}
    unbroken = runs.train("unbroken")
    shutil.copytree(unbroken.path, runs["run"].path, ignore=shutil.ignore_patterns("model", "summary.json", "step-*"))
    shutil.copytree(*(run.path / "checkpoints" / "step-000002" for run in (unbroken, runs["run"])))
    other_rules()
    assert_same_run(runs.train(resume=True), unbroken, tolerance=0)
    runs.common = {}
    assert_same_run(runs.train("repeat", config=unbroken.path / "config.yaml"), unbroken, tolerance=0)
    assert_same_run(runs.train("branch", start_from=unbroken.path / "checkpoints/step-000002"), unbroken, tolerance=0)


def test_a_rate_from_another_models_config_is_set_beside_the_default_which_null_brings_back(runs, model_folder, capsys):
    settings = {"config": runs.train(lora=True).path / "config.yaml"}
    settings["model_name"] = model_folder(hidden_size=2000, num_hidden_layers=1, intermediate_size=8, head_dim=4)
    assert planned_settings(settings)["lr"] == 1e-3
    assert "This run's --lr is 0.001. The default would be 0.0005" in capsys.readouterr().err
    assert planned_settings(settings | {"lr": None})["lr"] == 5e-4


def test_a_floor_above_the_default_rate_is_refused(runs):
    with pytest.raises(UsageError, match=r"--min-lr 0\.005 is above --lr 0\.001"):
        planned_settings(runs.settings(lora=True, min_lr=5e-3))


class WithItsOwnRate(LanguageModelling):
    def settings_for(self, train, tests):
        return {"lr": 1e-4}


def test_a_task_of_ones_own_may_derive_the_rate_itself(runs):
    for alpha in (16, 32, 64):  # at 32, that is the default too
        assert planned_settings(runs.settings(task=WithItsOwnRate, lora_alpha=alpha))["lr"] == 1e-4


def test_a_sweeps_table_shows_the_defaults_that_differ_between_its_trials(runs, command):
    table = command("sweep", *runs.flags("sweep", max_steps=1), "--vary", "lora_alpha=32,64")
    assert "lora_alpha=32 (so lr=0.001) " in table and "lora_alpha=64 (so lr=0.0005) " in table
    assert "(so" not in command("sweep", *runs.flags("given", max_steps=1, lr=1e-3), "--vary", "lora_alpha=32,64")


def test_a_sweep_of_an_earlier_release_goes_on_at_its_defaults(runs, command):
    """Its first trial has ended, and sweep.json is as that release wrote it: with full tuning's rate, and no batch."""
    flags = runs.flags("sweep")
    earlier = [
        "--lr",
        2e-4,
        "--global-batch-size",
        16,
        "--lora-config",
        '{"lora_alpha": 16, "target_modules": "all-linear"}',
    ]
    command("sweep", *flags, *earlier, "--vary", "lora_r=4,8")
    folder = runs["sweep"].path
    second = shutil.move(folder / "trials" / "2-lora_r=8", runs["expected"].path)
    (folder / "scores" / "2-lora_r=8-100%.json").unlink()
    plan = json.loads((folder / "sweep.json").read_text())
    del plan["derives_defaults"]
    plan |= {"lr": 1.5e-5, "global_batch_size": None, "lora": False, "lora_config": None}
    (folder / "sweep.json").write_text(json.dumps(plan))
    for _ in range(2):
        command("sweep", *flags, "--vary", "lora_r=4,8", "--resume")
        assert_same_run(runs["sweep/trials/2-lora_r=8"], Output(second), tolerance=0)
    (folder / "sweep.json").write_text(json.dumps(plan | {"lora_config": "/gone.json"}))
    command("sweep", *flags, "--vary", "lora_r=4,8", "--max-steps", 1, "--overwrite")


@pytest.mark.slow
def test_an_earlier_search_for_a_classifiers_rate_goes_on_around_the_scaled_default(runs):
    set_up(runs, "classification").common |= {"lr": "auto", "max_steps": 2}
    run = runs.train()
    search = run.path / ".lr-search"
    scores = sorted(search.glob("scores/*"))
    for each in run.path.iterdir():  # as if it had been stopped in its last trial
        if each != search and not each.name.startswith("."):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    plan = json.loads((search / "sweep.json").read_text())
    del plan["derives_defaults"]
    (search / "sweep.json").write_text(json.dumps(plan | {"lr": 5e-5}))
    (search / "trials").mkdir(exist_ok=True)
    runs.train(resume=True)
    assert sorted(search.glob("scores/*")) == scores


def test_check_recommends_lr_auto_as_it_is_written(runs, command):
    assert json.loads(command("check", *runs.flags(lr="auto"), "--json"))["command"].endswith("--lr auto")


def test_experts_get_a_lower_rate_and_many_of_them_a_lower_rank(runs, model_folder):
    for experts, rank in [(4, 16), (64, 4), (256, 2)]:
        found = planned_settings(runs.settings(model_name=model_folder("qwen3_moe", num_experts=experts), lora=True))
        assert (found["lora_config"]["r"], found["lora_config"]["lora_alpha"], found["lr"]) == (rank, 32, 3e-4)
    model = model_folder("qwen3_moe", num_experts=256)
    for given in ({"lora_r": 16}, {"lora_config": "lora"}, {"lora_target_modules": ["q_proj"]}):
        assert planned_settings(runs.settings(model_name=model, **given))["lora_config"]["r"] == 16


def test_a_second_stage_on_experts_gets_the_rate_of_the_first(runs, model_folder):
    runs.common["model_name"] = model_folder("qwen3_moe")
    first = runs.train("first", lora=True, max_steps=1)
    assert json.loads((first.model / "adapter_config.json").read_text())["alpha_pattern"]
    assert planned_settings(runs.settings(init_adapter=first.path))["lr"] == stored(first)["lr"]


@pytest.mark.slow
def test_qwen3_30b_fits_into_24_gb_with_a_bare_load_in_4bit(command, tmp_path):
    flags = ["--model-name", large.save_config(tmp_path, "qwen3-30b"), "--plan-for", "gpu", "--memory-limit", 24]
    assert json.loads(command("check", *flags, "--load-in-4bit", "--json"))["recommended"] == "single"
