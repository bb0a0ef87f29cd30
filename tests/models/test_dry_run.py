"""The memory model against real tensors, and its plans for models that no test could load."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from torch.profiler import profile

from tests import large, tiny
from tests.runs import LORA, first_are_quick, mostly_slow
from tests.tasks.rows import set_up
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.config.resolve import Surroundings, resolve
from trainloop.data.example import Tokens
from trainloop.models.check import self_check
from trainloop.models.device_setup import DeviceSetup, Sharding
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.memory.fake import FakeTensor, fake_mode
from trainloop.models.miniature import layers_left_out, miniature_of, probe_rows, shallow_config
from trainloop.tasks.lm import LanguageModelling
from trainloop.tasks.preference.dpo import DirectPreference
from trainloop.training.memory_plan import memory_model_of

H100 = DeviceSetup(torch.device("cuda"), "bf16", memory_limit=80, world_size=8)


def task_for(folder, **settings):
    settings |= {"model_name": folder, "tokenizer": tiny.tokenizer(), "train_path": "unused", "output_dir": "unused"}
    return LanguageModelling(resolve(config_from_dict(settings), Surroundings()))


@pytest.fixture(scope="module")
def large_task(tmp_path_factory):
    tasks = {}

    def make(name, **settings):
        key = repr((name, settings))
        if key not in tasks:
            tasks[key] = task_for(large.save_config(tmp_path_factory.mktemp(name), name), **settings)
        return tasks[key]

    return make


def rows(*lengths):
    return [Tokens([number] * length, [True] * length) for number, length in enumerate(lengths)]


def real_peak(run):
    """From the allocator's own record of each allocation."""
    with profile(profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max())


@pytest.mark.parametrize(
    ("family", "lora", "mx", "recompute"),
    first_are_quick(
        1,
        [
            ("llama", None, "bf16", False),  # autocast's copies of the weights
            ("llama", LORA, "no", True),
            ("gemma2", LORA, "no", False),  # capped scores are kept whole
            ("qwen3_moe", LORA, "no", False),  # two kinds of layer, and experts with their adapter added in
        ],
    ),
)
def test_a_dry_run_of_two_layers_finds_the_peak_of_eight_real_ones(model_folder, family, lora, mx, recompute):
    folder = model_folder(family, num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    task, setup = task_for(folder, lora_config=lora, without=["onednn", "blocked_attention"]), DeviceSetup(precision=mx)
    opening = list(range(100))
    sequences = [Tokens(opening + row.ids, [True] * (100 + len(row))) for row in rows(150, 20, 70)]
    cost = memory_model_of(task, setup, None).dry_run.cost(sequences, recompute)
    model = task.language_model
    model.load(setup, None)
    model.train().recompute_activations(float(recompute))

    def one_pass():
        with setup.autocast():
            scores = model.score(model.score.collate(sequences), summed=True)
        (scores.total if scores.balancing is None else scores.total + scores.balancing.sum()).backward()

    one_pass()
    assert len(layers_left_out(model)) >= 5
    assert cost.peak_bytes == pytest.approx(real_peak(one_pass), rel=0.1)


def test_the_first_dry_run_costs_what_a_later_one_does(model_folder):
    dry_run = task_for(model_folder(num_hidden_layers=4), lora=True).language_model.dry_run(DeviceSetup(), None)
    first, second = (dry_run._measure(rows(3), True, [], None) for _ in range(2))
    assert first == second


def test_a_fake_tensor_cannot_leak_into_real_work():
    with pytest.raises(RuntimeError, match="no values"):
        torch.ones(6) + FakeTensor(torch.empty(6, device="meta"))


def test_a_dry_run_counts_new_storages_while_they_live_and_takes_the_largest_size_that_values_allow():
    with fake_mode(DeviceSetup()) as meter:
        values = torch.empty(10, 100)
        values.T[3:].mul_(2).unsqueeze_(0)
        assert meter.live_bytes == 4000
        assert values[values > 0].shape == (1000,)
        assert (meter.live_bytes, meter.peak_bytes) == (4000, 4000 + 1000 + 4000)
        counts = values.long()
        assert [(counts * factor).dtype for factor in (2, 2.0)] == [torch.long, torch.float32]  # though 2 == 2.0


def test_the_checked_layers_include_every_kind():
    assert shallow_config(tiny.model(num_hidden_layers=8)).num_hidden_layers == 2
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    assert shallow_config(tiny.model("qwen3_5_text", num_hidden_layers=8, layer_types=kinds * 2)).layer_types == kinds


@pytest.mark.slow
def test_the_verdict_is_remembered_until_something_changes(runs, model_folder, monkeypatch, tmp_path, capsys):
    checks, choose = [], self_check.choose_fast_path
    monkeypatch.setattr(self_check, "choose_fast_path", lambda *given: checks.append(1) or choose(*given))
    settings = {
        "model_name": model_folder("bloom"),
        "cache_dir": tmp_path / "cache",
        "as_test": True,
        "overwrite": True,
    }

    def checks_in(**changes):
        checks.clear()
        runs.train(**settings | changes)
        assert "falling back to padded" in capsys.readouterr().err
        return len(checks)

    assert [checks_in(), checks_in(lr=0.5), checks_in(lora=True), checks_in(without="fused_norm")] == [1, 0, 1, 1]
    for file in (tmp_path / "cache" / "models").iterdir():
        file.write_text(file.read_text().replace("padded", "packed"))
    assert checks_in() == 1
    monkeypatch.setattr("trainloop.models.model._versions", lambda: {"torch": "99"})
    assert checks_in() == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_slow(large.MODELS, "gemma3-27b"))
def test_the_check_needs_less_than_the_smallest_training(large_task, name):
    """In full tuning, with two sets of gradients, against the frozen weights alone in 4 bits."""
    real = large_task(name).language_model
    model = miniature_of(real)
    longest = max(probe_rows(model, 2048), key=len)
    needed = 12 * sum(parameter.numel() for parameter in model.parameters())
    scorer = Scorer(model, FastPath("packed", True))
    needed += 2 * real_peak(lambda: scorer(scorer.collate([longest])).total.backward())
    assert needed < min(2e9, 0.5 * sum(parameter.numel() for parameter in real.skeleton.parameters()))


@pytest.mark.slow
def test_the_plan_for_8b_on_eight_gpus_needs_only_a_config(command, tmp_path):
    flags = ["--model-name", large.save_config(tmp_path / "a model", "llama-8b"), "-nd", 8, "--memory-limit", 80]
    found = json.loads(command("check", *flags, "--mx", "bf16", "--json"))
    plan = found["plan"]
    assert plan["zero2"]["token_budget"] >= 4096 and plan["zero2"]["fits"] and 32 < plan["zero2"]["peak_gb"] < 80
    assert plan["zero2"]["tflop"] == pytest.approx(6 * 8.03e-3 * plan["zero2"]["token_budget"], rel=0.1)
    assert not plan["ddp"]["fits"] and plan["ddp"]["peak_gb"] > 16 * 8.03
    assert parse_config(shlex.split(found["command"])[2:]).hardware.ds_config == found["recommended"] == "zero2"
    assert found["command"] in command("check", *flags, "--mx", "bf16")


@pytest.mark.parametrize(("sharding", "ranks", "lora"), [("zero3", 64, False), ("fsdp", 64, False), ("fsdp", 8, True)])
@pytest.mark.slow
def test_70b_recomputes_rather_than_starve_its_gpus(large_task, sharding, ranks, lora):
    setup = replace(H100, sharding=Sharding(sharding), world_size=ranks)
    budget = memory_model_of(large_task("llama-70b", lora=lora), setup, None).budget(None, may_recompute=True)
    assert budget.tokens >= 4096 and 0.5 < budget.share_to_recompute(budget.tokens) <= 1


@pytest.mark.parametrize("family", first_are_quick(1, ["llama", "qwen3_moe"]))
def test_every_micro_batch_within_the_budget_really_fits(model_folder, family):
    """Adapted experts cost each layer the same however few the tokens, so short batches must recompute too."""
    folder = model_folder(family, num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    task = task_for(folder, lora_config=LORA, ctx_len=128, without=["onednn", "blocked_attention"])
    model, setup = task.language_model, DeviceSetup()
    model.load(setup, None)

    def peak_of(tokens, share):
        sequences = rows(*[128] * (tokens // 128))
        model.train().recompute_activations(share)
        return real_peak(lambda: model.score(model.score.collate(sequences), summed=True).total.backward())

    peak_of(128, 0)  # the gradients now exist
    room = (peak_of(512, 0) + peak_of(512, 1)) / 2
    memory = memory_model_of(task, replace(setup, memory_limit=1), None)
    memory.limit = memory._without_activations + memory.fragmentation * room
    budget = memory.budget(512, may_recompute=True)
    assert 0.3 < budget.share_to_recompute(512) < 0.8
    for tokens in (128, 384, 512):
        assert peak_of(tokens, budget.share_to_recompute(tokens)) <= 1.02 * room


def test_a_model_without_a_dry_run_still_trains(runs, command, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        "trainloop.models.memory.dry_run.shallow_skeleton", lambda *_: torch.zeros(1, device="meta").numpy()
    )
    assert runs.train(as_test=True, cache_dir=tmp_path / "cache").summary["token_budget"] == 512
    assert "cannot be worked out in advance" in capsys.readouterr().err
    assert "needs real values" in command("check", *runs.flags(cache_dir=tmp_path / "cache"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "link-prediction"])
def test_other_tasks_have_a_plan_and_a_reference_model_counts_in_it(runs, command, task):
    plan = json.loads(command("check", "--json", *set_up(runs, task).flags()))["plan"]
    assert plan["single"]["fits"]
    if task == "dpo":
        settings = {"model_name": large.save_config(runs.folder / "1b", "llama-1b"), "task": task, "output_dir": "-"}
        model = DirectPreference(config_from_dict(settings | {"train_path": "-", "tokenizer": tiny.tokenizer()}))
        reference = model.reference.planned_parameters(H100, None)
        assert sum(weight.nbytes for weight in reference) == pytest.approx(4 * 1.236e9, rel=0.01)
