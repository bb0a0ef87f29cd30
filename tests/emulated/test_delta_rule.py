"""flash-linear-attention's real kernels, in Triton's interpreter, under a hybrid's packed rows."""

import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import hub_kernels

from tests import tiny
from tests.models.test_fast_path import FAST, gradients, own_logprobs, rows, score
from trainloop.data.example import Tokens
from trainloop.models.check.kernels import recurrent_problems
from trainloop.models.fast import recurrent

if sys.platform != "linux":
    pytest.skip("Triton is built for Linux only", allow_module_level=True)

CPU = torch.device("cpu")
IN_ONE_KERNEL = FAST.adding("recurrent_kernels", "shared_prefixes")
ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}  # the interpreter takes each head apart
ONE_HEAD |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


class LoopCounter(int):
    """The kernels call `.to` on their loop counters, which are plain ints in the interpreter."""

    def to(self, dtype):
        return self


def convolution(x, weight, bias=None, seq_idx=None, activation=None):
    """causal-conv1d is written in CUDA, so this takes its place."""
    lengths = x.shape[2] if seq_idx is None else seq_idx[0].bincount().tolist()
    padded = [torch.nn.functional.pad(row, (weight.shape[1] - 1, 0)) for row in x.split(lengths, 2)]
    convolved = [torch.conv1d(row, weight[:, None], bias, groups=len(weight)) for row in padded]
    return torch.nn.functional.silu(torch.cat(convolved, 2))


def leaking_convolution(x, weight, bias=None, activation=None):
    return convolution(x, weight, bias)


@pytest.fixture
def use_kernels(monkeypatch):
    """After use_kernels(), transformers hands a CPU's tensors to the packages, as it would a GPU's."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling
    from triton.runtime.autotuner import Autotuner

    importlib.import_module("fla.ops.gated_delta_rule")
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [1.0] * 3)  # there is no device to time on
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, bench: bench())  # nor to tune for
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            monkeypatch.setattr(module, "range", lambda *ends: list(map(LoopCounter, range(*ends))), raising=False)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    functions = recurrent._functions_with_kernels(modeling)

    def use(convolution=convolution):
        monkeypatch.setitem(sys.modules, "causal_conv1d", SimpleNamespace(causal_conv1d_fn=convolution))
        for attribute, package in (("torch_chunk_gated_delta_rule", "fla"), ("causal_conv1d_fn", "causal_conv1d")):
            wrap = hub_kernels.use_kernel_func_from_hub_with_fallback(attribute.removeprefix("torch_"), package)
            monkeypatch.setattr(modeling, attribute, wrap(functions[attribute][1]))
        recurrent._functions_with_kernels.cache_clear()

    yield use
    recurrent._functions_with_kernels.cache_clear()


@pytest.fixture
def kernel_calls(monkeypatch):
    """The boundaries that each call of the delta rule's kernel got."""
    from fla.ops.gated_delta_rule import chunk

    calls, forward = [], chunk.chunk_gated_delta_rule_fwd

    def noting(*args, **kwargs):
        calls.append(inspect.signature(forward).bind(*args, **kwargs).arguments.get("cu_seqlens"))
        return forward(*args, **kwargs)

    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_fwd", noting)
    return calls


@pytest.mark.parametrize(
    ("layers", "lengths"), [(1, (20, 3)), pytest.param(2, (70, 2, 9), marks=pytest.mark.slow)], ids=["short", "chunks"]
)
def test_a_pack_in_one_kernel_gives_what_plain_pytorch_gives_each_row(
    use_kernels, kernel_calls, monkeypatch, layers, lengths
):
    kinds = ["linear_attention"] * layers + ["full_attention"]
    model = tiny.model("qwen3_5_text", **ONE_HEAD, layer_types=kinds, num_hidden_layers=len(kinds))
    sequences = rows(*lengths)
    sequences.append(Tokens([*sequences[0].ids[:18], 7, 8], [True] * 20))  # it shares a prefix
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected.mean())
    assert not kernel_calls

    use_kernels()
    monkeypatch.setattr(recurrent, "_is_in_16_bits", lambda rows: True)  # fp32 allows a tight comparison
    found = score(model, IN_ONE_KERNEL, sequences).logprobs
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients(model, found.mean()), expected_gradients, atol=1e-5, rtol=1e-3)
    assert [len(boundaries) for boundaries in kernel_calls] == [len(sequences) + 1] * layers
    assert all(boundaries is kernel_calls[0] for boundaries in kernel_calls)


@pytest.mark.slow
def test_the_check_passes_the_real_kernel(use_kernels):
    model = tiny.model("qwen3_5_text", **ONE_HEAD)
    use_kernels()
    assert recurrent_problems(model, CPU, torch.float32, packed=True) == {}


@pytest.mark.slow
def test_the_check_notices_a_convolution_that_ignores_the_boundaries(use_kernels):
    use_kernels(leaking_convolution)
    problems = recurrent_problems(tiny.model("qwen3_5_text", **ONE_HEAD), CPU, torch.float32, packed=True)
    assert list(problems) == ["recurrent_kernels"] and "off by" in problems["recurrent_kernels"]


@pytest.mark.slow
def test_the_check_notices_a_gradient_that_is_wrong_row_by_row_too(use_kernels, monkeypatch):
    """Such is the fault on Hopper. A reference that used the kernel would share it."""
    from fla.ops.gated_delta_rule import chunk

    backward = chunk.chunk_gated_delta_rule_bwd

    def wrong(*args, **kwargs):
        of_queries, of_keys, *others = backward(*args, **kwargs)
        return of_queries, of_keys / 2, *others

    use_kernels()
    monkeypatch.setattr(chunk, "chunk_gated_delta_rule_bwd", wrong)
    problems = recurrent_problems(tiny.model("qwen3_5_text", **ONE_HEAD), CPU, torch.float32, packed=False)
    assert "off by" in problems["recurrent_packages"]


@pytest.mark.slow
def test_a_run_on_a_cpu_keeps_to_plain_pytorch(use_kernels, kernel_calls, runs, model_folder, monkeypatch):
    """Even where transformers would not, as before 5.25."""
    monkeypatch.setattr(recurrent, "find_spec", lambda name: name)
    use_kernels()
    run = runs.train(model_name=model_folder("qwen3_5_text"), max_steps=1, test_path=None)
    assert run.summary["route"].startswith("packed") and not kernel_calls
