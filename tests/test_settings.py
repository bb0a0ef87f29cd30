import json
import re
import shlex
import shutil
from dataclasses import MISSING, FrozenInstanceError, fields
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import trainloop
from tests.runs import PYTHON, ROOT, as_flags, assert_same_run, command
from trainloop import UsageError, cli
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS, TASKS, settings_with
from trainloop.config.trl_names import RULES, TRL_NAMES
from trainloop.data.missing import refuse_missing_files
from trainloop.finetune import main, training_function
from trainloop.training.finish import next_command

FLAGS = settings_with("is_flag")
REQUIRED = ["--model_name", "m", "--train-path", "t", "--output_dir", "o"]


def test_defaults_follow_the_contract():
    config = parse_config(REQUIRED)
    assert (config.batch_size_per_device, config.grad_accum, config.eval_batch_size_per_device) == (16, 1, 64)
    assert (config.warmup_steps, config.seed, config.mx, config.num_epochs) == (10, 42, "auto", 1)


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
            {"lora": False, "lr": 3e-5, "lora_config": None},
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


def test_a_flag_a_file_and_a_keyword_give_the_same_types(tmp_path):
    words = {"lr": "1e-4", "mx": "no", "lora_alpha": "16", "lora_config": "{lora_dropout: 1e-2}"}
    words |= {"train_weights": "2", "compile": "false", "max_steps": "null"}
    (tmp_path / "run.yaml").write_text("".join(f"{name}: {word}\n" for name, word in words.items()))
    values = {"lr": 1e-4, "mx": "no", "lora_alpha": 16, "lora_config": {"lora_dropout": 0.01}}
    values |= {"train_weights": [2.0], "compile": False, "max_steps": None}
    for config in (
        parse_config([*REQUIRED, *as_flags(words)]),
        parse_config([*REQUIRED, "--config", str(tmp_path / "run.yaml")]),
        config_from_dict(values | {"model_name": "m", "train_path": "t"}, required=()),
    ):
        assert repr({name: config.settings()[name] for name in values}) == repr(values)
    with pytest.raises(UsageError, match="--seed is 'True'"):
        parse_config([*REQUIRED, "--seed", "true"])
    weighted = parse_config([*REQUIRED, "--task", "classification", "--class-weights", "{0: 5}"])
    assert repr(weighted.class_weights) == "{0: 5.0}"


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
    assert saved.keys() == set(FLAGS)
    assert (saved["lr"], saved["ctx_len"], saved["global_batch_size"], saved["lora_config"]["r"]) == (1e-3, 256, 3, 16)
    assert main(["--config", str(first.path / "config.yaml"), "--output_dir", str(runs["again"].path)]) == 0
    assert_same_run(runs["again"], first, tolerance=0)


def test_help_and_a_missing_file_import_no_torch():
    code = f"""
import contextlib, sys, trainloop.cli as cli
with contextlib.suppress(SystemExit):
    cli.main(["finetune", "--help-all"])
for name in ("finetune", "check", "prepare"):
    cli.main([name, *{REQUIRED}, "--train-path", "nowhere/rows.jsonl"])
cli.main(["evaluate", "m", "--test-path", "nowhere/rows.jsonl"])
cli.main(["predict", "m", "--file", "nowhere/rows.jsonl"])
print("torch:", "torch" in sys.modules)"""
    output = command(PYTHON, "-c", code)
    assert "--stop-perplexity" in output and "torch: False" in output
    assert output.count("There is no data file at nowhere/rows.jsonl") == 5


@pytest.mark.parametrize(
    "flags",
    [
        "--model-name ./gone",
        "--init-adapter ./gone",
        "--test-path name=gone.csv",
        "--lora-config gone.json",
        "--ds-config gone.json",
        "--special-token-path gone.json",
        "--chat-template gone.jinja",
        "--task gone.py:Task",
        "--task grpo --reward gone.py:score",
    ],
)
def test_a_missing_file_is_refused_before_the_run_begins(runs, command, flags):
    assert "gone" in command("finetune", *runs.flags(), *flags.split(), status=2)
    assert not runs["run"].path.exists()


def test_globs_and_hub_names_are_no_missing_files(tmp_path):
    (tmp_path / "a.jsonl").touch()
    rows = [str(tmp_path / "*.jsonl"), "owner/name:subset@train", "hf:name"]
    refuse_missing_files({"model_name": "owner/model", "train_path": rows, "chat_template": "default"})
    refuse_missing_files({"init_adapter": "./gone", "resume": True})
    with pytest.raises(UsageError, match="got train_data= as a Python object"):
        refuse_missing_files({"train_path": ["<train_data>"]})


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*words):
        with pytest.raises(SystemExit):
            cli.main(words)
        return capsys.readouterr().out

    return run


def listed_in(help):
    """Each flag's entry, on one line."""
    return {entry.split()[0].rstrip(","): " ".join(entry.split()) for entry in re.split(r"\n  (?=-)", help)[1:]}


def test_help_is_short_and_its_example_parses(help_of):
    help = help_of("finetune", "--help")
    assert len(help.splitlines()) <= 100 and 20 <= len(listed_in(help)) <= 30
    example = help.partition("  trainloop finetune")[2].partition("\n\n")[0]
    assert parse_config(example.replace("\\", "").split()).model.lora
    assert set(map(flag, FLAGS)) | {"--learning-rate"} <= listed_in(help_of("finetune", "--help-all")).keys()
    for name in cli.COMMANDS:
        assert not re.search("null|None|0x|<function|<class", help_of(name, "--help")), name


@pytest.mark.parametrize("task", TASKS)
def test_a_tasks_help_has_its_flags_and_the_defaults_that_a_run_gets(help_of, task):
    listed = listed_in(help_of("finetune", "--task", task, "--help"))
    config = parse_config([*REQUIRED, "--task", task])
    assert {
        flag(name) for name in set(names_in(*config.spec.groups)).intersection(FLAGS) - set(config.spec.refuses)
    } <= listed.keys()
    assert ("--num-generations" in listed) == (task == "grpo")
    for name, value in config.settings().items():
        if flag(name) in listed and type(value) in (int, float):
            assert f"Default: {value}." in listed[flag(name)]
    with_lora = parse_config([*REQUIRED, "--task", task, "--lora"]).optim.lr
    assert (f"With --lora: {with_lora}." in listed["--lr"]) == (with_lora != config.optim.lr)


@pytest.mark.parametrize(
    ("words", "pointer"),
    [
        ("train", "mean finetune?"),
        ("finetune --model m", "mean --model-name?"),
        ("finetune --data rows.csv", "mean --train-path?"),
        ("finetune --epochs=2", "mean --num-epochs?"),
        ("finetune --task sft", "mean lm?"),
        ("generate --model m", "Give MODEL without a flag"),
    ],
)
def test_other_programs_words_point_to_ours(command, words, pointer):
    assert pointer in command(*words.split(), status=2)


@pytest.mark.slow
def test_a_run_ends_with_its_report_and_a_command_that_works(runs, command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = runs.train("a run", max_steps=1)
    *_, report, last = capsys.readouterr().err.splitlines()
    assert report == f"trainloop: The report is in {run.path / 'report.html'}."
    assert shlex.split(last) == ["trainloop:", "Next:", "trainloop", "compare", str(run.path)]
    assert "perplexity" in command(*shlex.split(last)[3:], "--max-new-tokens", 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "generate o"),
        ("--task reward", "compare o --test-path FILE"),
        ("--task a.py:B --test-path t", "compare o --task a.py:B"),
        ("--task grpo --test-path t --reward number a.py:b", "compare o --reward number a.py:b"),
    ],
)
def test_the_next_command_names_what_the_export_lacks(flags, expected):
    assert next_command(parse_config([*REQUIRED, *flags.split()]), Path("o")) == ["trainloop", *expected.split()]


def test_every_setting_is_documented():
    pages = ["docs/settings.md", "docs/tools.md", "docs/judge.md"]
    reference = "".join(page.read_text() for page in [*map(ROOT.joinpath, pages), *ROOT.glob("docs/tasks/*.md")])
    assert [name for name in FLAGS if f"`{flag(name)}`" not in reference] == []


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
    for name in ("beta", "pad_token", "use_bnb_nested_quant"):  # these depend on other settings
        del refusable[name]
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(refusable))
    for flags in (as_flags(refusable), ["--config", str(tmp_path / "trl.yaml")]):
        with pytest.raises(UsageError) as error:
            parse_config([*REQUIRED, *flags])
        assert [name for name in refusable if f"TRL's {name} is 'odd', which is not" not in str(error.value)] == []
    advised = set(re.findall(r"--[\w-]+", str(error.value))) - {"--config", "--file", "--to", "--repo"}
    assert advised <= set(map(flag, FLAGS))


@pytest.mark.parametrize("task", ["lm", "dpo", "grpo", "reward"])
def test_trls_own_defaults_are_accepted_unless_they_ask_for_something_else(task):
    defaults = {f.name: f.default for kind in trl_configs()[task] for f in fields(kind) if f.default is not MISSING}
    if defaults.get("shuffle_dataset") is False:
        del defaults["shuffle_dataset"]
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


@pytest.mark.parametrize(
    ("harmless", "changes_the_result"),
    [
        ("--shuffle_dataset true", "--shuffle_dataset false"),
        ("--task grpo --shuffle_dataset", "--task grpo --shuffle_dataset False"),
        ("--group_by_length false", "--group_by_length"),
        ("--train_sampling_strategy random", "--train_sampling_strategy group_by_length"),
        ("--packing_strategy bfd", "--packing_strategy wrapped"),
        ("--pad_token a", "--task reward --pad_token a"),
        ("--use_bnb_nested_quant false", "--load_in_4bit --use_bnb_nested_quant false"),
        ("--task dpo --ld_alpha None", "--task dpo --ld_alpha 0.0"),
        ("--task grpo --delta 2", "--task grpo --delta 0.5"),
        ("--task grpo --cache_implementation static", "--task grpo --cache_implementation quantized"),
        ("--eval_delay 0", "--eval_delay 100"),
    ],
)
def test_a_name_of_trls_that_changes_what_is_learned_is_never_ignored(harmless, changes_the_result):
    parse_config([*REQUIRED, *harmless.split()])
    with pytest.raises(UsageError, match=r"is not followed|--delta has no effect"):
        parse_config([*REQUIRED, *changes_the_result.split()])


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
