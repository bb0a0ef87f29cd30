"""The plan, and what `trainloop check` says of methods, host memory and checkpoints. See also tests/null_cuda."""

import json
import shlex

import numpy as np
import pytest
import yaml

from tests import large
from tests.runs import LORA, first_are_quick, planned
from tests.tasks.rows import TASKS, set_up
from trainloop import Task
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS, settings_with
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.dry_run import DryRun
from trainloop.training.measured_budget import Heaviest, HeavyUpdates
from trainloop.training.plan import make_plan


@pytest.mark.parametrize("task", ["lm", *TASKS])
def test_a_plan_builds_its_task_once_without_weights_and_is_the_same_from_its_own_settings(runs, monkeypatch, task):
    built, constructor = [], Task.__init__
    monkeypatch.setattr(Task, "__init__", lambda self, config: built.append(self) or constructor(self, config))
    if task != "lm":
        set_up(runs, task)
    plan = make_plan(config_from_dict(runs.settings()))
    assert built == [plan.task] and not list(plan.task.parameters())
    assert not any((runs.folder / "run").glob("*"))
    assert make_plan(config_from_dict(plan.config.repeatable_settings())).to_json() == plan.to_json()


# A resume compares none of these by name. A new setting belongs in one of the three lists, or it shapes the run.
SEEN_IN_TOKENS_OR_LENGTH = """train_path test_path prompt_field completion_field prompt_template ctx_len chat
system_prompt chat_template chat_template_kwargs chat_date train_on text_rows sheet encoding skip_bad_rows
image_folder num_epochs max_steps as_test"""
SEEN_IN_ANOTHER_SETTING_OR_THE_IDENTITY = """model_name revision task lora_r lora_alpha lora_dropout lora_target_modules
loss init_adapter special_token_path batch_size_per_device grad_accum find_lr adam_betas adam_eps reference_model reward
tools environment teacher corpus_path init_hypernetwork encoder_model judge judge_prompt judge_options"""
FREE_TO_CHANGE = """allow_other_base trust_remote_code max_test_rows cache_dir eval_batch_size_per_device token_budget
max_skipped_updates num_devices ds_config fsdp sequence_parallel no_grad_ckpt memory_limit no_fast_path without compile
deterministic collective_timeout output_dir start_from run_name eval_steps eval_at_start save_steps save_minutes
num_checkpoints_to_keep patience export_best num_samples max_new_tokens report_to profile max_time resume allow_changes
overwrite stop_perplexity metrics tool_timeout parallel_tools test_corpus_path train_pools measure_forgetting
code_timeout keep_rollouts judge_url judge_concurrency"""


def test_a_resume_compares_every_setting_that_is_not_known_to_be_covered_or_harmless():
    exempt = f"{SEEN_IN_TOKENS_OR_LENGTH} {SEEN_IN_ANOTHER_SETTING_OR_THE_IDENTITY} {FREE_TO_CHANGE}".split()
    assert set(settings_with("shapes_run")) == SETTINGS.keys() - exempt


def test_check_prints_the_settings_that_the_run_then_stores(runs, command):
    set_up(runs, "classification").common.pop("lr")
    section = command("check", *runs.flags()).split("== Settings that follow from the others\n")[1].split("\n\n")[0]
    printed = {line.split()[0]: json.loads(line.split(maxsplit=1)[1]) for line in section.splitlines()}
    stored = yaml.safe_load((runs.train(as_test=True).path / "config.yaml").read_text())
    assert printed["--label-names"] == ["blue", "green", "red"] and "--lr" in printed
    assert printed == {flag(name): value for name, value in stored.items() if flag(name) in printed}


def settings_of(command_line):
    return parse_config(shlex.split(command_line)[2:])


@pytest.mark.slow
def test_8b_on_24_gb_names_the_host_memory_of_offloading_and_the_method_that_fits(command, tmp_path):
    flags = ["--model-name", large.save_config(tmp_path / "8b", "llama-8b"), "--plan-for", "gpu", "--memory-limit", 24]
    found, shown = json.loads(command("check", *flags, "--json")), command("check", *flags)
    full, lora, qlora = found["methods"].values()
    assert found["method"] == "full" and found["recommended"] == full["backend"] == "zero3_offload"
    assert full["host_gb"] == pytest.approx((18 + 4) * 8.03, rel=0.01)  # all the state, and the export beside it
    assert qlora["host_gb"] < 4 and lora["host_gb"] == pytest.approx(2 * 8.03, rel=0.02)
    assert not settings_of(found["command"]).model.lora
    assert settings_of(lora["command"]).model.lora and settings_of(qlora["command"]).model.load_in_4bit
    assert f"{full['host_gb']:.1f} GB of host memory:\n  {found['command']}" in shown
    assert lora["command"] in shown and qlora["command"] not in shown


def test_a_run_that_does_not_fit_is_not_given_another_method_in_silence(command, tmp_path):
    flags = ["--model-name", large.save_config(tmp_path / "8b", "llama-8b"), "--plan-for", "gpu", "--memory-limit", 12]
    flags += ["--lora-r", 16, "--optimizer", "muon"]  # which DeepSpeed cannot offload
    found, shown = json.loads(command("check", *flags, "--json")), command("check", *flags)
    assert found["command"] is found["recommended"] is found["methods"]["full"]["command"] is None
    qlora = found["methods"]["qlora"]["command"]
    assert settings_of(qlora).model.lora_r == 16
    assert "does not fit as asked" in shown and "With QLoRA instead" in shown and qlora in shown


@pytest.mark.parametrize(
    "settings", first_are_quick(1, [{}, {"lora_config": LORA | {"r": 64}}, {"optimizer": "muon"}]), ids=str
)
def test_the_size_of_a_checkpoint_is_that_of_a_real_one(runs, command, model_folder, settings):
    settings = settings | {"model_name": model_folder("llama", hidden_size=256, intermediate_size=512), "as_test": True}
    planned = json.loads(command("check", *runs.flags(**settings), "--json"))["plan"]["single"]["checkpoint_gb"]
    (checkpoint,) = (runs.train(**settings).model.parent / "checkpoints").glob("step*")
    assert 1e9 * planned == pytest.approx(sum(file.stat().st_size for file in checkpoint.rglob("*")), rel=0.02)


@pytest.mark.parametrize("task", first_are_quick(1, ["distill", *sorted(TASKS.keys() - {"distill"})]))
def test_each_built_in_task_is_planned_through_its_own_loss(runs, command, monkeypatch, task):
    costs, cost = [], DryRun.cost

    def recording(self, *arguments, **options):
        costs.append((self.owner, cost(self, *arguments, **options)))
        return costs[-1][1]

    monkeypatch.setattr(DryRun, "cost", recording)
    found = json.loads(command("check", *set_up(runs, task).flags(), "--plan-for", "gpu", "--json"))
    fewer = {"context-to-lora": ["lora"], "embedding": ["full", "lora"], "link-prediction": ["full", "lora"]}
    assert list(found["methods"]) == fewer.get(task, ["full", "lora", "qlora"])
    assert len({owner for owner, _ in costs if owner is not None}) == len(found["methods"])


@pytest.mark.parametrize("tokens", [150, 400, 10_000])
def test_the_heaviest_micro_batch_is_found_without_cutting_every_update(runs, tokens):
    lengths = np.random.RandomState(0).lognormal(3, 0.6, 2000).astype(int).clip(2, 100)
    rows = [{"text": "cat " * length} for length in lengths]
    flags = runs.flags(train_path=runs.file("rows.jsonl", rows), test_path=None, ctx_len=128, without="shared_prefixes")
    config = resolve(parse_config([*map(str, flags), "--global-batch-size", "16", "-bs", "16"]), Surroundings())
    task, data = planned(config)
    task.language_model.plan_fast_path(DeviceSetup(), data)
    schedule, budget = task.make_schedule(data), Budget(tokens, tokens)

    shares = HeavyUpdates(data.train, schedule, replicas=1).shares(budget, config)
    updates = [data.train.fetch(schedule.rows(step)) for step in range(1, schedule.total_steps + 1)]
    sizes = [sum(row.tokens for row in batch) for update in updates for batch in task.split(update, budget, 16)]
    assert len(shares) < len(updates) / 5
    assert Heaviest.of(task, shares, budget).tokens == pytest.approx(max(sizes), rel=0.01)
