"""Checkpoints that come quantised, 4-bit bases, and precisions that only GPUs have."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.models.test_dry_run import H100, task_for
from tests.runs import LORA, assert_same_run
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.language_model import LanguageModel

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantised_as(folder, method):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_an_mxfp4_checkpoint_trains_as_the_values_that_it_encodes(runs, tmp_path, lora):
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    plain = Path(tiny.save(tmp_path / "plain-model", "gpt_oss", torch.bfloat16, **sizes))
    packed = shutil.copytree(plain, tmp_path / "packed-model")
    unpacked, stored = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).unflatten(-1, (-1, 16))
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 5, dtype=torch.uint8)
        unpacked[name] = (FP4[codes] / 32).mT.contiguous().bfloat16()
    save_file(unpacked, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    quantised_as(packed, "mxfp4")
    run = runs.train(model_name=packed, lora_config=lora)
    assert_same_run(run, runs.train("plain", model_name=plain, lora_config=lora))
    assert_same_run(runs.train("sharded", model_name=packed, lora_config=lora, fsdp=True), run)
    if not lora:
        assert "quantization_config" not in json.loads((run.model / "config.json").read_text())
    with pytest.raises(UsageError, match="already quantised"):
        runs.train("refused", model_name=packed, load_in_4bit=True)


def test_full_tuning_of_other_quantised_checkpoints_is_refused(runs, tmp_path):
    quantised_as(shutil.copytree(runs.common["model_name"], tmp_path / "gptq"), "gptq")
    with pytest.raises(UsageError, match=r"quantised with gptq.*--lora"):
        runs.train(model_name=tmp_path / "gptq")


@pytest.mark.slow
def test_generate_loads_the_base_as_it_was_trained_on(runs, command, monkeypatch):
    run, kinds, generate = runs.train(load_in_4bit=True, as_test=True), [], LanguageModel.answer_ids

    def noting(model, *arguments, **options):
        kinds.append({type(module).__name__ for module in model.modules()})
        return generate(model, *arguments, **options)

    monkeypatch.setattr(LanguageModel, "answer_ids", noting)
    for flags in ([], ["--load-in-4bit", "false"]):
        command("generate", run.path, "--prompt", "a cat", "--max-new-tokens", 2, *flags)
    assert ["Linear4bit" in each for each in kinds] == [True, False]


def test_4_bits_warn_of_the_experts_that_they_leave_whole(model_folder, capsys):
    task_for(model_folder("mixtral"), load_in_4bit=True, quantize_experts=False)
    assert "fused experts stay in 16 bits" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_frozen_experts_have_no_fp32_copy_unless_that_would_round_them(runs, model_folder, stored):
    settings = {"model_name": model_folder("mixtral", dtype=stored), "unfreeze": ["*.q_proj"], "mx": "bf16"}
    model = task_for(settings["model_name"], unfreeze=settings["unfreeze"]).language_model
    model.load(DeviceSetup(precision="bf16"), None)
    assert model.model.model.layers[0].mlp.experts.down_proj.dtype == stored
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model.layers[0].mlp.experts
        for folder in (settings["model_name"], runs.train(as_test=True, **settings).model)
    )
    assert torch.equal(before.down_proj, after.down_proj)


def test_in_fp8_no_layer_is_folded_past_its_fp8_product(model_folder):
    model = task_for(model_folder(), lora_config=LORA).language_model
    for precision, is_folded in [("bf16", True), ("fp8", False)]:
        model.memory_model(DeviceSetup(H100.device, precision, memory_limit=80), None)
        assert ("folded_lora" in model.fast_path.extras) == is_folded
