"""Adapters for experts as earlier libraries wrote them, against a model to which each was added by hand."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import trainloop
from tests import reference
from trainloop import UsageError

RANK, SCALE, EXPERTS = 2, 3, 4
PER_EXPERT = {"qwen3_moe": ["q_proj", "gate_proj", "up_proj", "down_proj"], "mixtral": ["gate", "w1", "w2", "w3"]}


def random_factors(outputs, inputs):
    return torch.randn(RANK, inputs) * 0.2, torch.randn(outputs, RANK) * 0.2


def per_expert(base, targets):
    """The factors and the changes of the weights. A model's file still has a matrix for each expert."""
    torch.manual_seed(0)
    factors, changes = {}, {}
    for name, weight in load_file(f"{base}/model.safetensors").items():
        if name.split(".")[-2] in targets:
            module = name.removesuffix(".weight")
            a, b = factors[module] = random_factors(*weight.shape)
            changes[name] = SCALE * b @ a
    return factors, changes


@pytest.fixture
def write(tmp_path):
    def adapter_and_sum(base, factors, changes, **options):
        adapter, added = tmp_path / "adapter", shutil.copytree(base, tmp_path / "added")
        adapter.mkdir()
        weights = {
            f"base_model.model.{module}.lora_{letter}.weight": factor
            for module, pair in factors.items()
            for letter, factor in zip("AB", pair, strict=True)
        }
        save_file(weights, adapter / "adapter_model.safetensors")
        options |= {"peft_type": "LORA", "base_model_name_or_path": base, "r": RANK, "lora_alpha": SCALE * RANK}
        (adapter / "adapter_config.json").write_text(json.dumps(options))
        weights = load_file(added / "model.safetensors")
        weights |= {name: weights[name] + change for name, change in changes.items()}
        save_file(weights, added / "model.safetensors", {"format": "pt"})
        return str(adapter), added

    return adapter_and_sum


def assert_is_the_sum(runs, base, adapter, added):
    """In training, and in the export as plain peft loads it."""
    test_path = runs.common["test_path"]
    expected = pytest.approx(reference.eval_loss(added, test_path), abs=1e-5)
    assert reference.eval_loss(base, test_path) != expected
    run = runs.train(model_name=base, init_adapter=adapter, lr=1e-30, max_steps=1)
    assert run.summary["eval_loss"] == expected
    assert reference.eval_loss(run.model, test_path) == expected
    return run


def assert_merges_to(command, adapter, added):
    merged = added.with_name("merged")
    command("merge", adapter, "--output-dir", merged)
    torch.testing.assert_close(*(reference.load(folder)[0].state_dict() for folder in (merged, added)))
    shutil.rmtree(merged)


@pytest.mark.parametrize("family", PER_EXPERT)
def test_a_layer_for_each_expert_merges(model_folder, write, command, family):
    base, targets = model_folder(family), PER_EXPERT[family]
    assert_merges_to(command, *write(base, *per_expert(base, targets), target_modules=targets))


@pytest.mark.parametrize("family", PER_EXPERT)
def test_a_layer_for_each_expert_trains_on_without_its_dropout_and_resumes(runs, model_folder, write, family):
    base, targets = model_folder(family), PER_EXPERT[family]
    adapter, added = write(base, *per_expert(base, targets), target_modules=targets, lora_dropout=0.05)
    run = assert_is_the_sum(runs, base, adapter, added)
    assert trainloop.train(config=run.path / "config.yaml", resume=True, max_steps=2)["status"] == "completed"


@pytest.mark.parametrize(
    ("options", "left_out", "message"),
    [
        ({"use_rslora": True}, None, "sets use_rslora"),
        ({"alpha_pattern": {"up_proj": 1}}, None, "sets alpha_pattern"),
        ({}, "experts.3.up_proj", "cannot stack the experts"),
        ({}, "experts.3.", "has another shape"),
        ({}, "q_proj", "is missing"),
    ],
)
def test_experts_that_would_not_come_out_as_trained_are_refused(runs, model_folder, write, options, left_out, message):
    base, targets = model_folder("qwen3_moe"), PER_EXPERT["qwen3_moe"]
    factors, changes = per_expert(base, targets)
    factors = {module: pair for module, pair in factors.items() if not (left_out and left_out in module)}
    adapter, _ = write(base, factors, changes, target_modules=targets, **options)
    with pytest.raises(UsageError, match=message):
        runs.train(model_name=base, init_adapter=adapter)


def fused(base, is_transposed):
    """For the last layer's experts. gate_up_proj is square, so its shape does not tell which way round it is."""
    torch.manual_seed(0)
    experts, weights = "model.layers.1.mlp.experts", load_file(f"{base}/model.safetensors")
    factors, changes = {}, {}
    for module, parts in {f"{experts}.base_layer": ["gate_proj", "up_proj"], experts: ["down_proj"]}.items():
        pairs = []
        for expert in range(EXPERTS):
            names = [f"{experts}.{expert}.{part}.weight" for part in parts]
            whole = torch.cat([weights[name] for name in names])
            a, b = random_factors(*(whole.T if is_transposed else whole).shape)
            change = SCALE * b @ a
            changes |= zip(names, (change.T if is_transposed else change).chunk(len(names)), strict=True)
            pairs.append((a, b))
        factors[module] = torch.cat([a for a, _ in pairs]), torch.stack([b for _, b in pairs], dim=2).flatten(1)
    return factors, changes


FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("version", "is_transposed"),
    [(None, True), ("0.18.1", True), ("0.18.2.dev0@UNKNOWN", True), ("0.19.0", True), ("0.19.1", False)],
)
def test_fused_experts_merge_as_their_peft_added_them(model_folder, write, command, version, is_transposed):
    base = model_folder("qwen3_moe")
    assert_merges_to(command, *write(base, *fused(base, is_transposed), **FUSED, peft_version=version))


@pytest.mark.parametrize(("version", "is_transposed"), [("0.18.1", True), ("0.19.0", False), ("0.19.1", True)])
def test_experts_with_their_inputs_first_differ_only_in_one_version(
    model_folder, write, command, version, is_transposed
):
    base, experts = model_folder("gpt_oss", num_local_experts=EXPERTS, intermediate_size=32), "layers.1.mlp.experts"
    a, b = zip(*(random_factors(32, 32) for _ in range(EXPERTS)), strict=True)
    change = SCALE * torch.stack(b) @ torch.stack(a)
    factors = {f"model.{experts}": (torch.cat(a), torch.stack(b, dim=2).flatten(1))}
    changes = {f"model.{experts}.down_proj": change.mT if is_transposed else change}
    options = {"target_modules": [], "target_parameters": [f"{experts}.down_proj"], "peft_version": version}
    assert_merges_to(command, *write(base, factors, changes, **options))


def test_transposed_experts_train_on_and_their_export_is_not_transposed_again(runs, model_folder, write, command):
    base = model_folder("qwen3_moe")
    adapter, added = write(base, *fused(base, is_transposed=True), **FUSED, peft_version="0.18.1")
    run = assert_is_the_sum(runs, base, adapter, added)
    file = run.model / "adapter_config.json"
    options = json.loads(file.read_text())
    assert options["peft_version"] == peft.__version__
    file.write_text(json.dumps(options | {"peft_version": "0.18.1"}))  # as an earlier trainloop left it
    assert_merges_to(command, run.model, added)
