"""Each patch of another library, against the installed version of that library."""

import sys

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from tests import tiny, tiny_vision
from tests.models.test_attention import flash_stand_in
from tests.runs import LORA, PYTHON, assert_same_run, command
from tests.tasks.rows import set_up
from tests.tasks.test_images import use
from trainloop import compat


def test_every_patch_has_a_test():
    patches = [name for name, value in vars(compat).items() if getattr(value, "__module__", "") == compat.__name__]
    assert [name for name in patches if not name.startswith("_") and f"test_{name}" not in globals()] == []


@pytest.fixture
def group():
    """A second one, as DeepSpeed makes."""
    is_new = not dist.is_initialized()
    if is_new:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.new_group()
    if is_new:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("error")
def test_set_collective_timeout(group):
    compat.set_collective_timeout(77)
    for each in (group, dist.group.WORLD):
        assert each._get_backend(torch.device("cpu")).options._timeout.total_seconds() == 77


def test_count_collectives(group):
    before = compat.count_collectives()
    dist.all_reduce(torch.ones(1), group=group)
    assert compat.count_collectives() == before | {group.group_name: before[group.group_name] + 1}


def test_varlen_attention():
    """On the meta device, torch checks the arguments and gives the shape."""
    query, key = torch.empty(10, 4, 8, device="meta"), torch.empty(10, 2, 8, device="meta")
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    attended = compat.varlen_attention(query, key, key, bounds, bounds, 6, 6, scale=0.5, window_size=(-1, 0))
    assert attended.shape == (10, 4, 8)


@pytest.mark.parametrize("window", [-1, 3])
def test_register_varlen_attention_on_cpu(window):
    """The second row has no queries, and the third has keys before its own."""
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, heads, 8, requires_grad=True) for tokens, heads in [(11, 4), (16, 2), (16, 2)]]
    bounds = torch.tensor([[0, 7, 7, 11], [0, 7, 7, 16]], dtype=torch.int32)
    upstream = torch.randn(11, 4, 8)

    def results(attend):
        attended = attend(*inputs, *bounds, 9, 9, scale=0.3, window_size=(window, 0))
        return attended, *torch.autograd.grad(attended, inputs, upstream)

    torch.testing.assert_close(results(compat.varlen_attention), results(flash_stand_in()))


def test_enable_activation_checkpointing(recwarn):
    model = tiny.model().train().requires_grad_(False)
    trained = model.model.layers[0].mlp.up_proj.weight.requires_grad_()
    compat.enable_activation_checkpointing(model)
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    model(torch.tensor([[5, 6, 7]]), use_cache=False).logits.sum().backward()
    assert len(calls) == 2 and trained.grad.any()
    assert not [warning for warning in recwarn if warning.category is FutureWarning]


def test_checkpointing_modules():
    model = tiny.model()
    assert compat.checkpointing_modules(model) == []
    compat.enable_activation_checkpointing(model)
    assert set(model.model.layers) <= set(compat.checkpointing_modules(model))


def test_mark_as_edited(tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = [1, 3]
    compat.mark_as_edited(model.generation_config)
    model.generation_config.to_json_file(tmp_path / "generation_config.json")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert saved.eos_token_id == [1, 3] and not saved._from_model_config
    assert tiny.model().generation_config._from_model_config


def test_reset_accelerate_state():
    compat.reset_accelerate_state()
    accelerate.Accelerator(cpu=True, mixed_precision="no")
    with pytest.raises(ValueError, match="already been initialized"):
        accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    compat.reset_accelerate_state()
    assert accelerate.Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
    compat.reset_accelerate_state()


def test_without_importing_deepspeed(monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    with compat.without_importing_deepspeed():
        accelerate.utils.extract_model_from_parallel(torch.nn.Linear(1, 1))
    assert "deepspeed" not in sys.modules and accelerate.utils.other.is_deepspeed_available()


@pytest.mark.slow
def test_peft_ignoring_zero3(runs, two_ranks, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    settings = {"lora_config": LORA, "special_token_path": tmp_path / "tokens.json", "max_steps": 1}
    assert_same_run(two_ranks.train(runs, "run", ds_config="zero3", **settings), runs.baseline(**settings))


def test_adapter_switched_off():
    ids = torch.tensor([[5, 6, 7]])
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**LORA, init_lora_weights=False))
    adapted = model(ids).logits
    with compat.adapter_switched_off(model):
        assert torch.equal(model(ids).logits, tiny.model()(ids).logits)
        assert any(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model(ids).logits, adapted) and not torch.equal(adapted, tiny.model()(ids).logits)


def test_skip_deepspeeds_shared_memory_operator():
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    compat.skip_deepspeeds_shared_memory_operator()
    assert sys.modules["deepspeed.comm.torch"].build_shm_op() is None


def test_relink_adam_moments(runs, two_ranks):
    """The norms are in the second group, which has no weight decay."""
    moments = two_ranks.train(runs, "run", ds_config="zero2", weight_decay=0.1, max_steps=1).tensors(1, "exp_avg")
    torch.testing.assert_close(moments, runs.baseline(weight_decay=0.1, max_steps=1).tensors(1, "exp_avg"))


@pytest.mark.slow
def test_declare_borrowed_weights(runs, two_ranks):
    settings = {"lora_config": LORA | {"use_dora": True}, "max_steps": 2}
    assert_same_run(two_ranks.train(runs, "run", ds_config="zero3", **settings), runs.baseline(**settings))


@pytest.mark.slow
def test_discovering_borrowed_weights(runs, two_ranks, tmp_path):
    """This tower has an nn.MultiheadAttention, and the general text is scored before the engine's first forward."""
    use(runs, tiny_vision.save(tmp_path / "gemma3", "gemma3"), max_steps=1)
    run, alone = two_ranks.train(runs, "run", ds_config="zero3"), runs.baseline()
    assert run.summary["general_text"] == pytest.approx(alone.summary["general_text"], abs=1e-4)


def test_without_reserving_memory(model_folder, monkeypatch):
    calls = []
    monkeypatch.setattr(transformers.modeling_utils, "caching_allocator_warmup", lambda *_: calls.append(1))
    with compat.without_reserving_memory():
        transformers.AutoModelForCausalLM.from_pretrained(model_folder(), device_map="cpu")
    transformers.AutoModelForCausalLM.from_pretrained(model_folder(), device_map="cpu")
    assert calls == [1]


def test_after_each_weight(model_folder):
    seen = []
    with compat.after_each_weight(lambda module, name: seen.append(getattr(module, name))):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
    assert set(seen) == set(model.parameters())


@pytest.mark.slow
def test_without_zero3_hooks(runs, two_ranks):
    set_up(runs, "grpo")
    assert_same_run(two_ranks.train(runs, "run", ds_config="zero3", max_steps=2), runs.baseline(max_steps=2))


@pytest.mark.slow
def test_import_bitsandbytes_offline(tmp_path):
    (tmp_path / "kernels.py").write_text("print('kernels was imported')")
    code = "import sys, trainloop.compat as c; c.import_bitsandbytes_offline(); print('bitsandbytes' in sys.modules)"
    output = command(PYTHON, "-c", code, cwd=tmp_path)
    assert "True" in output and "kernels was imported" not in output


def test_keep_4bit_weights_trainable(monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    repacked = []

    def repack(*_):
        repacked.append(True)
        raise StopIteration

    monkeypatch.setattr(bitsandbytes.nn.modules, "_convert_weight_packed_for_cpu", repack)
    plain, kept = (bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu").eval() for _ in range(2))
    for layer in (plain, kept):
        assert "support_avx512bf16_for_cpu" in vars(layer)
        layer.support_avx512bf16_for_cpu = True  # whatever this processor has
    compat.keep_4bit_weights_trainable(kept)
    with torch.no_grad():
        kept(torch.ones(1, 64))
        assert not repacked
        with pytest.raises(StopIteration):
            plain(torch.ones(1, 64))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_placing_matrices(model_folder, family):
    """Mixtral's experts are stored apart, and fused as they load."""
    folder, seen = model_folder(family, dtype=torch.bfloat16), {}

    def place(name, stored, dtype):
        seen[name] = stored.dtype, dtype
        return torch.nn.Parameter(-stored.to(dtype))

    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with compat.placing_matrices(place):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = {name: -weight if weight.dim() > 1 else weight for name, weight in plain.named_parameters()}
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=0, rtol=0)
    assert set(seen.values()) == {(torch.bfloat16, torch.float32)}  # nothing was converted beforehand


def test_without_video(tmp_path):
    images_only = compat.without_video(transformers.Qwen2VLProcessor)
    images_only(transformers.Qwen2VLImageProcessorPil(), tiny.tokenizer()).save_pretrained(tmp_path)
    assert images_only.from_pretrained(tmp_path).image_processor.merge_size == 2
    assert '"processor_class": "Qwen2VLProcessor"' in (tmp_path / "processor_config.json").read_text()


def test_forget_unused_renamings(model_folder, tmp_path):
    model = transformers.AutoModel.from_pretrained(model_folder("bert"))
    model._weight_conversions = get_model_conversion_mapping(model)  # as under ZeRO-3
    model.save_pretrained(tmp_path / "unpatched")
    compat.forget_unused_renamings(model)
    model.save_pretrained(tmp_path / "patched")
    assert b"LayerNorm.gamma" in (tmp_path / "unpatched" / "model.safetensors").read_bytes()
    assert b"LayerNorm.gamma" not in (tmp_path / "patched" / "model.safetensors").read_bytes()
