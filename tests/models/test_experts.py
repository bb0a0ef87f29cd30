"""LoRA on fused experts without merging, and 4 bits on the fast path."""

import json

import peft
import pytest
import torch
import transformers
from torch.nn.functional import grouped_mm

from tests import tiny
from tests.faults import injected
from tests.models.test_fast_path import FAST, gradients, own_logprobs, rows, score
from tests.models.test_quantised import task_for
from tests.runs import BACKENDS, LORA, assert_same_run, first_are_quick, mostly_slow
from trainloop import UsageError
from trainloop.compat import adapter_switched_off
from trainloop.models.check.compare import problem_in
from trainloop.models.check.kernels import check_grouped_kernel
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast import experts

WIDE = {"hidden_size": 64, "intermediate_size": 128}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}  # transposed, and with biases


def adapted(family, stacks, rank=3):
    model = tiny.model(family, **GPT_OSS if family == "gpt_oss" else {})
    options = {"r": rank, "lora_alpha": 7, "init_lora_weights": False, "target_modules": ["q_proj"]}
    peft.get_peft_model(model, peft.LoraConfig(**options, target_parameters=[f"experts.{each}" for each in stacks]))
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("stacks", [["gate_up_proj", "down_proj"], ["down_proj"]], ids=["both", "one"])
def test_loss_and_gradients_are_pefts_and_nothing_is_merged(family, stacks, monkeypatch):
    model, sequences = adapted(family, stacks), rows(70, 2, 9)
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected.mean())
    with adapter_switched_off(model):
        without = own_logprobs(model, sequences)
    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", None)
    found = score(model, FAST.adding("expert_lora"), sequences).logprobs
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, found.mean()), expected_gradients, atol=1e-5, rtol=1e-3)
    with adapter_switched_off(model):
        torch.testing.assert_close(score(model, FAST.adding("expert_lora"), sequences).logprobs, without)


@pytest.mark.parametrize(("rank", "groups"), [(1, [1, 1]), (8, [2, 3]), (40, [12, 12])])
def test_masked_products_give_pefts_loss_and_gradients(rank, groups, monkeypatch):
    model = tiny.model("qwen3_moe", hidden_size=192, moe_intermediate_size=192 if rank == 1 else 48, num_experts=12)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"r": rank, "init_lora_weights": False, "target_modules": ["q_proj"], "target_parameters": stacks}
    peft.get_peft_model(model, peft.LoraConfig(**options))
    sequences = rows(4, 3)  # so few that some experts get no token
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected.mean())
    looped = []
    monkeypatch.setattr(
        experts, "grouped_mm", lambda *given, offs: looped.append(len(offs)) or grouped_mm(*given, offs=offs)
    )
    found = score(model, FAST.adding("expert_lora", "masked_lora"), sequences).logprobs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(gradients(model, found.mean()), expected_gradients, atol=1e-4, rtol=1e-3)
    assert looped[:6] == [12, groups[0], groups[0], 12, groups[1], groups[1]]


def test_the_check_of_the_grouped_kernel_notices_a_gradient_for_an_expert_without_tokens(monkeypatch):
    def faulty(rows, stack, offs):
        is_empty = offs.diff(prepend=offs.new_zeros(1)) == 0
        stack.register_hook(lambda gradient: gradient.masked_fill(is_empty[:, None, None], 1))
        return grouped_mm(rows, stack, offs=offs)

    assert problem_in(check_grouped_kernel, torch.device("cpu")) is None
    monkeypatch.setattr("trainloop.models.check.kernels.grouped_mm", faulty)
    assert "off by" in problem_in(check_grouped_kernel, torch.device("cpu"))


@pytest.mark.parametrize("backend", mostly_slow(["ddp", "fsdp", "zero2"], "fsdp"))
def test_two_ranks_train_experts_as_peft_does_on_one(runs, two_ranks, model_folder, backend):
    settings = {"model_name": model_folder("qwen3_moe"), "lora_config": LORA}
    run = two_ranks.train(runs, "run", **settings, **BACKENDS[backend])
    assert "expert_lora" in run.summary["route"] and any("experts" in name for name in run.weights)
    assert_same_run(run, runs.baseline(**settings, no_fast_path=True))


def rounded_to_4_bits(family, **shape):
    """An ordinary model with the weights that bitsandbytes would give back."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = tiny.model(family, **shape)
    for name, weight in model.model.layers.named_parameters():
        if weight.dim() > 1 and "gate.weight" not in name:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    return model


@pytest.mark.no_shortcuts
@pytest.mark.parametrize("family", first_are_quick(1, ["qwen2", "qwen3_moe"]))
def test_qlora_is_lora_on_the_rounded_weights(runs, model_folder, tmp_path, family):
    rounded_to_4_bits(family, **WIDE).save_pretrained(tmp_path / "rounded")
    tiny.tokenizer().save_pretrained(tmp_path / "rounded")
    settings = {"lora_config": LORA, "lr": 0.01}
    run = runs.train(model_name=model_folder(family, **WIDE), load_in_4bit=True, **settings)
    assert "folded_lora" in run.summary["route"]
    assert_same_run(run, runs.train("plain", model_name=tmp_path / "rounded", no_fast_path=True, **settings))
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rounded")
    assert peft.PeftModel.from_pretrained(base, run.model).peft_config["default"].r == 4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_unpacked_matrix_is_kept_for_the_backward_pass(model_folder, family):
    model = task_for(model_folder(family, **WIDE), lora_config=LORA, load_in_4bit=True).language_model.train()
    model.load(DeviceSetup(), None)
    frozen = [each for each in model.transformer.model.layers.parameters() if not each.requires_grad]
    assert sum(each.numel() for each in frozen if each.is_floating_point()) < 0.05 * sum(map(torch.numel, frozen))
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(sorted(x.shape)) or x, lambda x: x):
        model.score(model.score.collate(rows(7)))
    assert not {(64, 128), (4, 32, 64), (4, 16, 64)} & set(map(tuple, shapes))


@pytest.mark.slow
def test_qlora_compiles(runs, model_folder, traced):
    settings = {"model_name": model_folder(**WIDE), "lora_config": LORA, "load_in_4bit": True}
    run = runs.train(compile=True, **settings)
    assert "compile" in run.summary["route"] and traced
    assert_same_run(run, runs.baseline(**settings, no_fast_path=True))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        pytest.param("qwen3_moe", {"quantize_experts": False}, marks=pytest.mark.slow),
        pytest.param("llama", {}, marks=pytest.mark.slow),
        pytest.param("llama", {"no_fast_path": True}, marks=pytest.mark.slow),
    ],
)
def test_qlora_under_fsdp_is_the_same_run_and_resumes_on_one_rank(runs, two_ranks, model_folder, family, settings):
    settings = settings | {"model_name": model_folder(family, **WIDE), "lora_config": LORA, "load_in_4bit": True}
    assert_same_run(two_ranks.train(runs, "run", fsdp=True, **settings), runs.baseline(**settings))
    with injected("stop", [1]):
        runs.train("moved", **settings)
    assert_same_run(two_ranks.train(runs, "moved", fsdp=True, resume=True, **settings), runs.baseline(**settings))


QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_experts": 128}
QWEN3_30B |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "num_attention_heads": 32, "head_dim": 128}
QWEN3_30B |= {"num_key_value_heads": 4, "vocab_size": 151936}
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "num_hidden_layers": 80, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "rank", "cards", "gb", "backend"), [(QWEN3_30B, 2, 1, 24, "single"), (LLAMA_70B, 8, 2, 48, "fsdp")]
)
def test_large_models_plan_in_4_bits(command, tmp_path, shape, rank, cards, gb, backend):
    (tmp_path / "config.json").write_text(json.dumps(shape | {"dtype": "bfloat16", "max_position_embeddings": 8192}))
    flags = ["--model-name", tmp_path, "--load-in-4bit", "--lora-r", rank, "--num-devices", cards, "--memory-limit", gb]
    plan = json.loads(command("check", *flags, "--plan-for", "gpu", "--json"))["plan"][backend]
    assert plan["fits"] and plan["peak_gb"] > 0.6 * gb


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude_modules": ["experts"]}, "do not apply to fused experts"),
        ({"exclude_modules": ["gate"]}, "do not apply to fused experts"),
        ({"target_modules": ["q_proj", "w2"], "layers_to_transform": [1]}, r"would adapt model.layers.0"),
        ({"rank_pattern": {"w1": 1}}, "'w1' matches no target"),
        ({"target_modules": ["gate_up_proj"]}, "Name it in target_parameters"),
    ],
)
def test_what_peft_would_pass_over_is_refused(runs, model_folder, options, message):
    with pytest.raises(UsageError, match=message):
        runs.train(model_name=model_folder("mixtral"), lora_config=LORA | options)


def test_the_experts_of_one_layer_can_be_named(runs, model_folder):
    options = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["layers.1.mlp.experts.down_proj"]}
    run = runs.train(model_name=model_folder("mixtral"), lora_config=options, max_steps=1)
    assert {name.split(".")[4] for name in run.weights if "experts" in name} == {"1"}


def test_a_router_that_peft_cannot_adapt_is_left_out(runs, model_folder):
    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 8}
    run = runs.train(model_name=model_folder("llama4_text", **sizes), lora=True, max_steps=1)
    assert any("q_proj" in name for name in run.weights) and not any("router" in name for name in run.weights)


def test_layers_that_read_their_weights_unpacked_refuse_4_bits(runs, model_folder):
    with pytest.raises(UsageError, match="read their weights unpacked"):
        runs.train(model_name=model_folder("mamba"), load_in_4bit=True, lora=True)
