import json
import re
import shutil
from dataclasses import MISSING, FrozenInstanceError, fields

import pytest
import torch
import yaml
from safetensors.torch import load_file

import trainloop
from tests.runs import PYTHON, ROOT, as_flags, assert_same_run, command
from trainloop import UsageError, cli
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS
from trainloop.config.trl_advice import RULES
from trainloop.config.trl_names import TRL_NAMES
from trainloop.finetune import main, training_function

REQUIRED = ["--model_name", "m", "--train-path", "t", "--output_dir", "o"]


def test_defaults_follow_the_contract():
    config = parse_config(REQUIRED)
    assert (config.batch_size_per_device, config.grad_accum, config.eval_batch_size_per_device) == (16, 1, 64)
    assert (config.lr, config.warmup_steps, config.seed, config.mx, config.num_epochs) == (1.5e-5, 10, 42, "auto", 1)
    assert parse_config([*REQUIRED, "--lora"]).lr == 2e-4


def test_flags_take_both_spellings_and_win_over_the_file(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_bytes("lr: 1e-3\r\nmx: no\r\nlora: true\r\nmax-steps: 3\r\nseed: 1\r\n".encode("utf-8-sig"))
    config = parse_config(
        [*REQUIRED, "--seed=7", "--config", str(file), "--lora", "false", "-bs", "2", "--grad_accum", "3"]
    )
    assert (config.lr, config.mx, config.lora, config.max_steps, config.seed) == (1e-3, "no", False, 3, 7)
    assert (config.batch_size_per_device, config.grad_accum) == (2, 3)


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        (
            {"lora_config": {"r": 2}, "load_in_4bit": True},
            "--lora false",
            {"lora": False, "lr": 1.5e-5, "lora_config": None},
        ),
        ({"lora_config": {"r": 2}}, "--lora", {"lora_config": {"r": 2}}),
        ({"lora_config": {"r": 2}}, "--unfreeze a", {"lora": False}),
        ({"unfreeze": ["a"]}, "--lora-config lora", {"lora": True, "unfreeze": None}),
        ({"global_batch_size": 64, "grad_accum": 3}, "-bs 2", {"global_batch_size": 6}),
        ({"global_batch_size": 64, "task": "translation"}, "-bs 2", {"global_batch_size": 2}),
        ({"batch_size_per_device": 2}, "--global-batch-size 8", {"global_batch_size": 8, "batch_size_per_device": 2}),
        ({"warmup_ratio": 0.5}, "--warmup-steps 0", {"warmup_ratio": None, "warmup_steps": 0}),
        ({"max_steps": 5}, "--num-epochs 2", {"max_steps": None}),
        ({"test_path": "a"}, "--test-size 0.1", {"test_path": None}),
        ({"overwrite": True}, "--resume", {"overwrite": False}),
        ({"ds_config": "zero2"}, "--fsdp", {"ds_config": None}),
        ({"system_prompt": "a"}, "--chat false", {"chat": False, "system_prompt": None}),
        ({"prompt_template": "{a}"}, "--prompt-field b", {"prompt_template": None}),
    ],
)
def test_a_flag_beats_the_files_other_ways_of_saying_the_same_thing(tmp_path, capsys, in_file, flags, expected):
    (tmp_path / "run.json").write_text(json.dumps(in_file))
    config = resolve(parse_config([*REQUIRED, "--config", str(tmp_path / "run.json"), *flags.split()]), Surroundings())
    assert {name: getattr(config, name) for name in expected} == expected
    lost = [name for name, value in in_file.items() if getattr(config, name) not in (value, [value])]
    announced = capsys.readouterr().err
    assert all(name in announced for name in lost) and bool(announced) == bool(lost)


def test_one_error_lists_every_mistake_in_plain_words(tmp_path, command):
    (tmp_path / "run.yaml").write_text("epochs: 1\nmax_step: 3\nseed: many\nlora: 2\ntrain_weights: [a]")
    error = command("finetune", *REQUIRED, "--config", tmp_path / "run.yaml", status=2)
    for part in (
        "run.yaml",
        "setting epochs",
        "mean max_steps",
        "--seed is 'many'. Give a whole",
        "true or false",
    ):
        assert part in error
    error += command("finetune", "--epochs", 1, "--lora-rank", 2, status=2)
    assert "flag --epochs" in error and "flag --lora-rank" in error
    error += command("finetune", "--lr", "fast", status=2) + command("generate", "m", "--num-beams", "a", status=2)
    assert "--lr is 'fast'. Give a number or auto." in error and "--num-beams is 'a'" in error
    assert not re.search("Union|Parser key|class '", error)


def test_a_warm_up_longer_than_the_run_gets_a_warning(runs, capsys):
    for warmup_steps in (3, 4):
        assert cli.main(["check", *runs.flags(warmup_steps=warmup_steps)]) == 0
        assert ("longer than the run of 3" in capsys.readouterr().err) == (warmup_steps == 4)


@pytest.mark.parametrize("text", ["1", "no", "a: b", "[x]", "a_b"])
def test_text_stays_text(text):
    assert parse_config([*REQUIRED, f"--prompt_field={text}"]).prompt_field == text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-stesp", "3"], "Did you mean --max-steps"),
        (["-bs", "0"], "at least 1"),
        (["-bs", "many"], "many"),
        (["--train-weights", "1", "2"], "one number above 0 for each"),
        (["--unfreeze", "*", "--lora"], "exclude each other"),
        (["--report-to", "tensorbord"], "Did you mean tensorboard"),
        (["--lr", "-1"], "above 0"),
        (["--lr", "inf"], "inf"),
        (["--mx", "fp4"], "bf16"),
        (["--task", "lmm"], "Did you mean lm"),
        (["--test-size", "10"], "between 0 and 1"),
        (["--test-size", "0.1", "--test-path", "x"], "exclude each other"),
        (["--resume", "--overwrite"], "exclude each other"),
        (["--stop-perplexity", "3"], "--test-path"),
        (["--max-time", "soon"], "HH:MM:SS"),
        (["--config", "missing.yaml"], "missing.yaml"),
    ],
)
def test_a_bad_setting_exits_2_with_a_message(flags, message, capsys):
    assert main([*REQUIRED, *flags]) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error


def test_an_unknown_name_in_a_dict_or_an_unknown_command_gets_a_suggestion(capsys):
    with pytest.raises(UsageError, match="Did you mean max_steps"):
        training_function({"max_step": 1})
    assert cli.main(["fintune"]) == 2
    assert "Did you mean finetune" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_path": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"model_name": "/no/such/model"}, "neither a folder nor a hub name"),
        ({"ctx_len": 1000}, "beyond the 256 positions"),
        ({"lora_config": {"target_modules": ["q_prj"]}}, "q_proj"),
        ({"lora_config": {"rank": 4}}, "unknown option 'rank'"),
        ({"prompt_field": "question"}, "train.jsonl:1: there is no column 'question'"),
        ({"mx": "fp16"}, "needs a CUDA GPU"),
    ],
)
def test_mistakes_are_found_before_the_weights_load(runs, tmp_path, settings, message):
    without_weights = shutil.copytree(
        runs.common["model_name"], tmp_path / "model", ignore=lambda *_: ["model.safetensors"]
    )
    with pytest.raises(UsageError, match=message):
        runs.train(**{"model_name": without_weights} | settings)
    assert runs["run"].summary["status"] == "failed"
    assert runs.train(as_test=True).summary["status"] == "completed"  # the folder still counts as unused


def test_remote_code_runs_only_when_asked_for(runs, tmp_path):
    folder = shutil.copytree(runs.common["model_name"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UsageError, match="--trust-remote-code"):
        runs.train(model_name=folder)
    assert not (tmp_path / "ran").exists()


def test_the_saved_config_repeats_the_run(runs):
    first = runs.train(lora=True, global_batch_size=None, batch_size_per_device=3, lr=None)
    saved = yaml.safe_load((first.path / "config.yaml").read_text())
    assert saved.keys() == SETTINGS.keys()
    assert (saved["lr"], saved["ctx_len"], saved["global_batch_size"], saved["lora_config"]["r"]) == (2e-4, 256, 3, 8)
    assert main(["--config", str(first.path / "config.yaml"), "--output_dir", str(runs["again"].path)]) == 0
    assert_same_run(runs["again"], first, tolerance=0)


def test_help_imports_no_torch():
    code = "import sys, trainloop.cli as c\ntry: c.main(['finetune', '--help'])\nfinally: print('torch' in sys.modules)"
    output = command(PYTHON, "-c", code)
    assert "--stop-perplexity" in output and output.endswith("False\n")


def test_every_setting_is_documented():
    pages = ["docs/settings.md", "docs/tools.md"]
    reference = "".join(page.read_text() for page in [*map(ROOT.joinpath, pages), *ROOT.glob("docs/tasks/*.md")])
    assert [name for name in SETTINGS if f"`{flag(name)}`" not in reference] == []


def test_resolving_is_pure_and_the_groups_are_frozen(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    config = parse_config([*REQUIRED, "-bs", "3"])
    before = config.settings()
    fresh = resolve(config, Surroundings(world_size=2, fastest_precision="bf16"))
    resumed = resolve(config, Surroundings(2, fastest_precision="bf16"), {"mx": "no", "global_batch_size": 5})
    assert [(each.hardware.mx, each.batch.global_batch_size) for each in (fresh, resumed)] == [("bf16", 6), ("no", 5)]
    assert config.settings() == before
    with pytest.raises(FrozenInstanceError):
        fresh.optim.lr = 1


def test_a_flag_without_effect_gets_a_warning(runs, capsys):
    assert cli.main(["prepare", *runs.flags(task_options={"a": 1})]) == 0
    assert "--task-options has no effect with --task lm" in capsys.readouterr().err


def test_every_public_name_is_documented_and_every_link_leads_somewhere():
    api = (ROOT / "docs" / "python.md").read_text().partition("## The public API")[2]
    assert [name for name in trainloop.__all__ if not re.search(rf"[`.]{name}\b", api)] == []
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == [], page


def test_trls_names_work_as_flags_and_in_files(tmp_path):
    theirs = {"model_name_or_path": "m", "dataset_name": "a/b", "learning_rate": 2e-5, "num_train_epochs": 3.0}
    theirs |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "max_length": 99, "bf16": True}
    theirs |= {"lr_scheduler_type": "constant_with_warmup", "use_peft": True, "output_dir": "o", "max_steps": -1}
    ours = "--model-name m --train-path a/b --lr 2e-5 --num-epochs 3 -bs 2 --grad-accum 8 --ctx-len 99 --mx bf16"
    expected = parse_config([*ours.split(), "--lr-scheduler", "constant", "--lora", "--output-dir", "o"]).settings()
    file = tmp_path / "trl.yaml"
    file.write_text(yaml.safe_dump(theirs | {"report_to": "none"}))
    assert parse_config(as_flags(theirs)).settings() == parse_config(["--config", str(file)]).settings() == expected
    assert parse_config(["--config", str(file), "--lr", "1"]).lr == 1
    assert not parse_config([*REQUIRED, "--use_peft", "False", "--lora_r", "4"]).lora
    for flags, message in {
        "--lr 1 --learning_rate 2": "the two differ",
        "--num_train_epochs 0.5": "--max-steps",
    }.items():
        with pytest.raises(UsageError, match=message):
            parse_config([*REQUIRED, *flags.split()])


def trl_configs():
    import trl

    shared = [trl.ModelConfig, trl.ScriptArguments]
    own = {"lm": trl.SFTConfig, "dpo": trl.DPOConfig, "grpo": trl.GRPOConfig, "reward": trl.RewardConfig}
    return {task: [kind, *shared] for task, kind in (own | {"distill": trl.DistillationConfig}).items()}


def test_every_name_of_trls_is_followed_or_explained(tmp_path):
    names = {field.name for kinds in trl_configs().values() for kind in kinds for field in fields(kind) if field.init}
    assert names - SETTINGS.keys() - TRL_NAMES == set()
    refusable = dict.fromkeys((name for name, (accepted, _) in RULES.items() if accepted is not None), "odd")
    del refusable["beta"]
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(refusable))
    for flags in (as_flags(refusable), ["--config", str(tmp_path / "trl.yaml")]):
        with pytest.raises(UsageError) as error:
            parse_config([*REQUIRED, *flags])
        assert [name for name in refusable if f"TRL's {name} is 'odd', which is not" not in str(error.value)] == []
    advised = set(re.findall(r"--[\w-]+", str(error.value))) - {"--config", "--file", "--to", "--repo"}
    assert advised <= set(map(flag, SETTINGS))


@pytest.mark.parametrize("task", ["lm", "dpo", "grpo", "reward"])
def test_trls_own_defaults_are_accepted_unless_they_ask_for_something_else(task):
    defaults = {f.name: f.default for kind in trl_configs()[task] for f in fields(kind) if f.default is not MISSING}
    # TRL would score a chat's questions too, evaluate on a split that nobody named, and correct its KL term.
    for name in ("assistant_only_loss", "dataset_test_split", "use_bias_correction_kl", "do_train", "output_dir"):
        defaults.pop(name, None)
    config = config_from_dict(defaults | {"task": task, "model_name": "m", "train_path": "t", "output_dir": "o"})
    assert (config.lr, config.num_epochs, config.lora) == (defaults["learning_rate"], 3, False)


def test_names_that_ask_for_what_happens_anyway_change_nothing_and_the_others_are_mapped():
    same = "--packing --gradient_checkpointing true --logging_steps 5 --optim adamw_torch --top_p 1.0 --fp16 False"
    assert parse_config([*REQUIRED, *same.split()]).settings() == parse_config(REQUIRED).settings()
    for theirs, ours in {
        "--warmup_steps 0.1": "--warmup-ratio 0.1",
        "--fp16 --bf16 false": "--mx fp16",
        "--gradient_checkpointing False": "--no-grad-ckpt",
        "--adam_beta2 0.95": "--adam-betas 0.9 0.95",
        "--max_length None": "--ctx-len 0",
        "--test-path t --metric_for_best_model wer --greater_is_better no": "--test-path t --best-metric min:wer",
        "--test-path t --metric_for_best_model loss": "--test-path t --best-metric eval_loss",
        "--resume_from_checkpoint true": "--resume",
        "--task dpo --beta 0.3 --loss_type sigmoid": "--task dpo --kl-beta 0.3",
        "--task distill --beta 1.0": "--task distill --reverse-kl",
        "--task grpo --epsilon 0.2 --scale_rewards none": "--task grpo --scale-rewards false",
    }.items():
        found, expected = (parse_config([*REQUIRED, *flags.split()]).settings() for flags in (theirs, ours))
        assert found == expected
    for flags in (
        "--optim adafactor",
        "--overwrite_output_dir",
        "--task distill --beta 0.5",
    ):
        with pytest.raises(UsageError, match="which is not followed"):
            parse_config([*REQUIRED, *flags.split()])


def test_trls_batch_for_grpo_counts_answers(tmp_path):
    (tmp_path / "trl.yaml").write_text("per_device_train_batch_size: 8\ngradient_accumulation_steps: 4\n")

    def prompts(flags, world_size=1):
        config = parse_config([*REQUIRED, "--config", str(tmp_path / "trl.yaml"), *flags.split()])
        return resolve(config, Surroundings(world_size)).global_batch_size

    assert (prompts("--task grpo"), prompts("--task grpo --num_generations 4", world_size=2)) == (4, 16)
    assert prompts("--task grpo --gradient_accumulation_steps 2") == 2
    assert (prompts("--task dpo"), prompts("--task grpo -bs 3"), prompts("--task grpo --global-batch-size 5")) == (
        32,
        12,
        5,
    )
    with pytest.raises(UsageError, match="--global-batch-size"):
        prompts("--task grpo --num_generations 5")


def test_max_length_null_cuts_nothing(runs, model_folder, tmp_path):
    (tmp_path / "trl.yaml").write_text("max_length: null\n")
    rows = runs.file("long.jsonl", [{"text": " the cat" * 1100}])
    settings = {"model_name": model_folder(max_position_embeddings=4096), "train_path": rows, "test_path": None}
    assert runs.train(config=tmp_path / "trl.yaml", **settings).column("tokens") == [2201]


@pytest.mark.parametrize("name", ["base_model", "max_samples", "sequence_len", "micro_batch_size", "val_set_size"])
def test_another_programs_name_gets_no_look_alike(name):
    for parse in (lambda: parse_config([*REQUIRED, f"--{name}", "1"]), lambda: config_from_dict({name: 1})):
        with pytest.raises(UsageError, match="Unknown") as error:
            parse()
        assert "Did you mean" not in str(error.value)


def test_single_lora_flags_change_the_config(runs, tmp_path, command):
    (tmp_path / "trl.yaml").write_text("lora_r: 2\nlora_alpha: 6\nlora_target_modules: [q_proj, v_proj]\n")
    command("finetune", *runs.flags(as_test=True, lora_r=3, lora_dropout=0.1), "--config", tmp_path / "trl.yaml")
    saved = json.loads((runs["run"].model / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["lora_dropout"]) == (3, 6, 0.1)
    assert sorted(saved["target_modules"]) == ["q_proj", "v_proj"]
    assert parse_config([*REQUIRED, "--lora_target_modules", "all-linear"]).model.lora_overrides == {
        "target_modules": "all-linear"
    }


@pytest.mark.parametrize("backend", [None, "zero3_deepspeed_optimizer"])
def test_adams_constants_reach_the_optimiser_and_a_resume_compares_them(runs, backend):
    settings = {"adam_betas": [0.5, 0.75], "adam_eps": 1.0, "max_steps": 1, "warmup_steps": 1, "ds_config": backend}
    run, start = runs.train(lr=0.1, **settings), load_file(f"{runs.common['model_name']}/model.safetensors")
    gradient = 10 * runs.baseline(max_steps=1).tensors(1, "exp_avg")["model.lm_head.weight"]
    torch.testing.assert_close(run.tensors(1, "exp_avg")["model.lm_head.weight"], 0.5 * gradient)
    torch.testing.assert_close(run.tensors(1, "exp_avg_sq")["model.lm_head.weight"], 0.25 * gradient**2)
    torch.testing.assert_close(
        start["lm_head.weight"] - run.weights["lm_head.weight"],
        run.column("learning_rate")[0] * gradient / (gradient.abs() + 1),
    )
    with pytest.raises(UsageError, match="adam constants changed"):
        runs.train(lr=0.1, resume=True, **settings | {"adam_eps": 0.5, "max_steps": 2})
    with pytest.raises(UsageError, match="two numbers"):
        runs.train(adam_betas=[0.9])


def test_a_home_that_does_not_exist_is_explained(runs, command):
    message = command("finetune", *runs.flags(train_path="~nobody-here/rows.jsonl"), status=1)
    assert "name of no user" in message and "Traceback" not in message


def test_only_a_batch_flag_makes_the_batch_depend_on_the_devices(runs):
    def rows(devices, **settings):
        config = config_from_dict(runs.settings(global_batch_size=None, **settings))
        return resolve(config, Surroundings(devices)).batch.global_batch_size

    assert (rows(1), rows(8), rows(8, batch_size_per_device=16), rows(8, grad_accum=2)) == (16, 16, 128, 256)


def test_the_default_warm_up_fits_the_run_and_stays_when_that_grows(runs):
    def peak(run):
        rates = run.column("learning_rate")
        return rates.index(1e-3) + 1

    runs.common |= {"warmup_steps": None, "test_path": None, "global_batch_size": 11, "num_checkpoints_to_keep": 1}
    assert peak(runs.train("short", max_steps=3)) == 1
    assert peak(runs.train(max_steps=10)) == 2
    longer = runs.train(max_steps=15, resume=True)
    assert longer.column("learning_rate")[10] == pytest.approx(1e-3 * 5 / 14)
