"""Each technique for speed, against the plain computation."""

from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference, tiny
from tests.models.test_fast_path import gradients, own_logprobs, rows, score
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from trainloop.config.groups import TECHNIQUES
from trainloop.data.example import Tokens
from trainloop.data.packing import find_segments
from trainloop.models.fast import blocked_attention, kernels, linear
from trainloop.models.fast.batch import packed_batch
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.memory import long_rows
from trainloop.models.memory.budget import Budget
from trainloop.training.micro_batches import MicroBatcher

needs_onednn = pytest.mark.skipif(not linear.onednn_works(), reason="this torch has no oneDNN")
HOOKED_IN_AN_MLP = ["act_fn", "down_proj", "down_proj.base_layer", "gate_proj.base_layer", "up_proj.lora_B.default"]
SYSTEM = "the cat sat on the mat under a red tree " * 4


def nested_prefixes():
    """Two levels of shared prefix, a duplicate, a row that is a prefix of others, and a stranger."""
    system, question, first, second, other = (row.ids for row in rows(30, 20, 9, 12, 25))
    sequences = [system + question + first, system + question + second, system + other, system + other, system, first]
    return [Tokens(ids, [True] * len(ids)) for ids in sequences]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mistral"])
@pytest.mark.parametrize("lora", [None, LORA | {"init_lora_weights": False, "bias": "all"}], ids=["full", "lora"])
@pytest.mark.parametrize(
    "extras",
    [
        {"shared_prefixes"},
        {"folded_lora", "fused_gate", "fused_rotary", "fused_norm"},
        pytest.param(
            {"onednn", "folded_lora", "fused_gate", "blocked_attention", "shared_prefixes"}, marks=needs_onednn
        ),
    ],
    ids=lambda extras: "+".join(sorted(extras)),
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_loss_and_gradients_equal_the_models_own(family, lora, extras, monkeypatch):
    monkeypatch.setattr("trainloop.models.fast.attention.SHORT_ROW", 0)
    monkeypatch.setattr(blocked_attention, "QUERIES_PER_BLOCK", 12)
    model, sequences = tiny.model(family, attention_bias=True), nested_prefixes()
    model.set_attn_implementation("eager")  # in transformers 5.17, sdpa leaves out Gemma 2's cap
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.3)
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(**lora))
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected.mean())
    scores = score(model, FastPath("packed", True, frozenset(extras)), sequences, summed=True)
    torch.testing.assert_close(scores.logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(model, scores.total / len(expected)), expected_gradients, atol=1e-5, rtol=1e-4)


@needs_onednn
@pytest.mark.parametrize("scores_per_block", [1, 2**20], ids=["a head at a time", "all heads at once"])
@pytest.mark.parametrize(("earlier", "window"), [(0, 50), (20, 70), (20, 25)])
def test_blocked_attention_in_bf16_keeps_the_precision_of_fp32_scores(scores_per_block, earlier, window, monkeypatch):
    """With scores this large, rounding them to bf16 would give errors of 2% and more."""
    monkeypatch.setattr(blocked_attention, "QUERIES_PER_BLOCK", 20)
    monkeypatch.setattr(blocked_attention, "SCORES_PER_BLOCK", scores_per_block)
    torch.manual_seed(0)
    shapes = [(1, 6, 50, 16), (1, 3, earlier + 50, 16), (1, 3, earlier + 50, 16)]
    inputs = [(4 * torch.randn(shape)).bfloat16().requires_grad_() for shape in shapes]
    upstream = torch.randn(1, 50, 6, 16).bfloat16()
    attended = blocked_attention.blocked_attention(*inputs, 0.3, window)
    found = attended, *torch.autograd.grad(attended, inputs, upstream)

    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    distance = torch.arange(earlier, earlier + 50)[:, None] - torch.arange(earlier + 50)
    attended = torch.nn.functional.scaled_dot_product_attention(
        *exact, attn_mask=(distance >= 0) & (distance < window), scale=0.3, enable_gqa=True
    ).transpose(1, 2)
    expected = attended, *torch.autograd.grad(attended, exact, upstream.double())
    for ours, reference_values in zip(found, expected, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - reference_values).norm() < 0.012 * reference_values.norm()


def test_shared_tokens_and_tokens_that_no_label_needs_are_not_run():
    assert packed_batch(nested_prefixes(), share_prefixes=True).inputs["input_ids"].numel() == 30 + 20 + 9 + 12 + 25 + 9
    row = Tokens([5, 6, 7, 8, 9], [False, False, True, False, False])
    assert packed_batch([row], trim=True).inputs["input_ids"].tolist() == [[5, 6]]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 9, 20])), min_size=1, max_size=4), min_size=1)
)
def test_segments_spell_every_sequence(stretches):
    sequences = [[token for token, length in parts for _ in range(length)] for parts in stretches]
    segments, paths = find_segments(sequences)
    for sequence, path in zip(sequences, paths, strict=True):
        assert [token for index in path for token in segments[index].ids] == sequence
        assert [segments[index].parent for index in path] == [None, *path[:-1]]


@pytest.mark.parametrize("backend", mostly_slow([None, *MAIN_BACKENDS], None, "fsdp"))
def test_a_system_prompt_is_computed_once_and_the_run_is_unchanged(runs, model_folder, two_ranks, backend):
    path = runs.file("rows.jsonl", [row | {"prompt": SYSTEM + row["prompt"]} for row in tiny.rows(11)])
    common = {
        "train_path": path,
        "lora_config": LORA,
        "model_name": model_folder("mixtral" if backend is None else "llama"),
    }
    run = two_ranks.train(runs, "run", **common, **BACKENDS[backend]) if backend else runs.train(**common)
    plain = runs.baseline(no_fast_path=True, **common)
    assert_same_run(run, plain)
    assert sum(run.column("model_flops")) < 0.9 * sum(plain.column("model_flops"))


def test_folded_dropout_drops_at_its_rate_and_uses_one_mask_both_ways():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**LORA, lora_dropout=0.25, init_lora_weights=False))
    linear.install_folded_lora(model.train())
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    x = torch.randn(1, 500, 32, requires_grad=True)
    upstream = torch.randn(1, 500, 48)
    y = layer(x)
    found = torch.autograd.grad(y, [x, a, b], upstream)
    kept = (found[0] - upstream @ layer.base_layer.weight).abs() > 1e-5
    assert kept.float().mean() == pytest.approx(0.75, abs=0.015)
    expected = layer.base_layer(x) + 2 * (x * kept / 0.75) @ a.T @ b.T
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found, torch.autograd.grad(expected, [x, a, b], upstream), atol=1e-3, rtol=1e-4)


def mlp_with_a_fused_gate(**options):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(**LORA, init_lora_weights=False, **options))
    linear.install_folded_lora(model.train())
    linear.install_fused_gate(model)
    return model.get_base_model().model.layers[0].mlp


def test_a_fused_gate_keeps_two_wide_tensors_and_draws_the_same_dropout():
    mlp, x = mlp_with_a_fused_gate(lora_dropout=0.25), torch.randn(1, 50, 32, requires_grad=True)
    trained = [x, *(parameter for parameter in mlp.parameters() if parameter.requires_grad)]

    def run(forward):
        wide = set()

        def note(tensor):
            if tensor.is_floating_point() and tensor.numel() == 50 * 48:
                wide.add(tensor.data_ptr())
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = forward(mlp, x)
        return len(wide), [y, *torch.autograd.grad(y.sin().sum(), trained)]

    (kept, found), (kept_by_llama, expected) = run(type(mlp).forward), run(mlp.replaces.forward)
    assert (kept, kept_by_llama) == (2, 4)
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(
    ("family", "names"), [("llama", HOOKED_IN_AN_MLP), ("mixtral", ["experts.base_layer.base_layer"])]
)
def test_no_technique_passes_over_a_hook_inside_a_block(family, names):
    def adapted():
        model = tiny.model(family)
        peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))
        return model

    plain, fast, sequences = adapted(), adapted(), rows(9, 20)
    scorer = Scorer(fast, FastPath("packed", True, frozenset({"folded_lora", "fused_gate", "expert_lora"})))
    unhooked = own_logprobs(plain, sequences)
    for name in names:
        with ExitStack() as hooks:
            for model in (plain, fast):
                module = model.model.layers[1].mlp.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(lambda _module, _inputs, output: 3 * output))
            expected = own_logprobs(plain, sequences)
            assert not torch.allclose(expected, unhooked, atol=1e-3)
            torch.testing.assert_close(scorer(scorer.collate(sequences)).logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "is_fused"), [("llama", True), ("qwen3", True), ("cohere", False), ("gpt2", False)])
def test_only_attention_that_rotates_as_llamas_does_gets_our_rotation(family, is_fused, monkeypatch):
    model, calls, backward = tiny.model(family), [], kernels._Rotation.backward
    monkeypatch.setattr(kernels._Rotation, "backward", lambda *given: calls.append(1) or backward(*given))
    score(model, FastPath("packed", True, frozenset({"fused_rotary"})), rows(9, 20)).total.backward()
    assert len(calls) == (4 if is_fused else 0)


def test_the_rotations_gradient_holds_for_any_table():
    x, cos, sin = torch.randn(3, 1, 2, 3, 8, dtype=torch.float64)
    assert torch.autograd.gradcheck(kernels._Rotation.apply, (x.requires_grad_(), cos, sin))


@pytest.mark.slow
@needs_onednn
def test_each_technique_is_on_until_it_is_switched_off(runs, monkeypatch):
    """test_cuda.py does the same for those that need a GPU. Long rows, experts and hybrids have files of their own."""
    expected, *_ = reference.train(runs.common["model_name"], runs.common["train_path"], 3, lora=LORA)
    allocator_calls = []
    monkeypatch.setattr("trainloop.models.fast.path.onednn_is_faster", lambda: True)
    monkeypatch.setattr("trainloop.parallel.engines.base.keep_freed_memory", lambda: allocator_calls.append(1))
    on_cpu = set(TECHNIQUES) - {
        "varlen",
        "grouped_attention",
        "fused_softmax",
        "liger",
        "cuda_graph",
        "compiled_decoding",
        "expert_lora",
        "masked_lora",
        "recurrent_kernels",
        *long_rows.MEMORY_SAVERS,
    }

    def in_use(without):
        allocator_calls.clear()
        run = runs.train(str(without), lora_config=LORA, without=without, test_path=None)
        assert run.column("train_loss_batch") == pytest.approx(expected, abs=1e-4)
        route = run.summary["route"].replace("packed rows", "packing").replace("head in chunks", "chunked_head")
        return {name for name in on_cpu if name in route or (name == "allocator" and allocator_calls)}

    assert in_use(without=None) == on_cpu
    for technique in on_cpu:
        need_it = {"shared_prefixes", "blocked_attention", "fused_rotary"} if technique == "packing" else set()
        assert in_use(without=technique) == on_cpu - {technique} - need_it


@pytest.mark.no_shortcuts
def test_a_wrong_kernel_is_dropped_and_the_others_stay(runs, monkeypatch, capsys):
    monkeypatch.setattr(kernels._RmsNorm, "backward", lambda ctx, upstream: (upstream, None, None))
    route = runs.train(lora_config=LORA, as_test=True).summary["route"]
    assert (
        "fused_norm" not in route and "folded_lora" in route and "fused_norm (the gradient" in capsys.readouterr().err
    )


def test_a_missing_private_operator_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not linear.onednn_works()


def test_only_as_many_layers_are_recomputed_as_memory_requires(runs, model_folder, monkeypatch):
    folder = model_folder(num_hidden_layers=4)
    plain, seen, begin = runs.train("plain", model_name=folder), {}, MicroBatcher.prepare_forward

    def noting(self, micro_batch):
        batch, layers = begin(self, micro_batch), self.task.model.model.layers
        if self.task.training:
            seen[self.model.computed_tokens(micro_batch.examples)] = [layer.gradient_checkpointing for layer in layers]
        return batch

    monkeypatch.setattr(
        "trainloop.models.memory.model.MemoryModel.budget", lambda *_, **__: Budget(30, 30, tokens_kept=40)
    )
    monkeypatch.setattr(MicroBatcher, "prepare_forward", noting)
    assert_same_run(runs.train(model_name=folder), plain)
    assert seen[min(seen)] == [False] * 4
    assert 53 < max(seen) < 80 and seen[max(seen)] == [True, True, False, False]


def test_tf32_holds_only_while_training(runs):
    before, seen = torch.backends.cuda.matmul.fp32_precision, set()
    runs.train(tf32=True, as_test=True, callbacks=[lambda _: seen.add(torch.backends.cuda.matmul.fp32_precision)])
    assert seen == {"tf32"} and torch.backends.cuda.matmul.fp32_precision == before != "tf32"


@pytest.mark.no_shortcuts
def test_no_model_is_loaded_with_kernels_from_the_hub(runs, monkeypatch):
    asked, set_use_kernels = [], transformers.PreTrainedModel.set_use_kernels

    def noting(model, use_kernels, *arguments, **options):
        asked.append(use_kernels)
        return set_use_kernels(model, use_kernels, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", noting)
    runs.train(as_test=True)
    assert asked and not any(asked)
