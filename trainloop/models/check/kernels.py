"""The start-up check of a GPU's kernels, each alone, against plain PyTorch in fp32.

The miniature cannot check them. Some exist only in 16 bits, and others run in its reference, the model's own forward.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import grouped_mm

from trainloop.errors import describe
from trainloop.models.check.compare import Reference, Results, by_norm, compare, problem_in
from trainloop.models.device_setup import DeviceSetup, device_name
from trainloop.models.fast.attention import WIDEST_FLASH_HEAD, attend_in_one_kernel, attend_row_by_row
from trainloop.models.fast.batch import Layout, RowBounds
from trainloop.models.fast.experts import has_grouped_kernel, set_looping
from trainloop.models.fast.recurrent import (
    WholeRows,
    allow_kernels,
    in_one_kernel,
    installed_kernels,
    recurrent_layers,
    refuse_faulty_fla,
    row_by_row,
)
from trainloop.models.loading import quiet_transformers
from trainloop.models.miniature import RealModel, miniature_of, text_layers
from trainloop.models.quantisation import fused_experts

KERNEL_TOLERANCE = 0.04  # rounding to bf16 gives under 0.01, and a mask that is one token off more than 0.15
_FALLBACKS = {
    "varlen": "the variable-length attention kernel is left out",
    "recurrent_kernels": "the recurrent layers' variable-length kernel is left out",
    "recurrent_packages": "the recurrent layers run slowly, in plain PyTorch. Their kernel is left out",
    "grouped_kernel": "the experts run one by one. Their grouped kernel is left out",
}


def choose_kernels(real: RealModel, setup: DeviceSetup, techniques: frozenset[str]) -> tuple[frozenset[str], list[str]]:
    """Sets what the libraries use in this process. Returns the kernels that failed, and a warning for each."""
    skeleton, device, dtype = real.skeleton, setup.device, setup.compute_dtype
    refuse_faulty_fla(skeleton, device)
    has_packages, has_experts = bool(installed_kernels(skeleton)), bool(fused_experts(skeleton))
    to_check = sorted(techniques & {"varlen", "recurrent_kernels"})

    @torch.enable_grad()
    def check() -> dict[str, str]:
        problems: dict[str, str | None] = {}
        if "varlen" in to_check:
            problems["varlen"] = problem_in(check_varlen, head_widths(skeleton), device, dtype)
        if has_experts and has_grouped_kernel(device, dtype):
            set_looping(False)
            problems["grouped_kernel"] = problem_in(check_grouped_kernel, device)
        if has_packages:
            with quiet_transformers():  # it would warn that the packages are unused, as this is built on a CPU
                miniature = miniature_of(real)
            problems |= recurrent_problems(miniature, device, dtype, "recurrent_kernels" in to_check)
        return {name: problem for name, problem in problems.items() if problem}

    faults = real.remembered(["self-check", device_name(device), str(dtype), to_check], check)
    failed = set(faults)
    if has_experts:
        set_looping("grouped_kernel" in failed or not has_grouped_kernel(device, dtype))
    if has_packages:
        allow_kernels(skeleton, "recurrent_packages" not in failed)
    if "recurrent_packages" in failed:
        failed.add("recurrent_kernels")
    return frozenset(failed), [f"Self-check: {_FALLBACKS[name]}, as {fault}." for name, fault in faults.items()]


def head_widths(model: Any) -> list[int]:
    """Of the attention layers that the variable-length kernel can run. A miniature's may be narrower."""
    config, recurrent = model.config.get_text_config(), recurrent_layers(model)
    modules = [module for layer in text_layers(model) for module in layer.modules() if module not in recurrent]
    names = ("head_dim", "qk_head_dim", "head_size", "attention_head_size")
    widths = {width for module in modules for name in names if type(width := getattr(module, name, None)) is int}
    if not widths and getattr(config, "num_attention_heads", None):
        widths = {config.hidden_size // config.num_attention_heads}
    return sorted(width for width in widths if width % 8 == 0 and width <= WIDEST_FLASH_HEAD)


def check_varlen(widths: list[int], device: torch.device, dtype: torch.dtype) -> None:
    """The kernel is compiled apart for each width of a head and each type."""
    layout = Layout(lengths=[19, 5, 2, 30], contexts=[[0], [0, 1], [0, 2], [3]])
    bounds = send_to_device(RowBounds.of(layout), device)
    generator = torch.Generator().manual_seed(0)
    for width in widths:
        *inputs, upstream = (
            torch.randn(1, heads, 56, width, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
        )
        name, upstream = f"attention with heads of width {width}", upstream.transpose(1, 2)
        for options in ({"scaling": 1.6 * width**-0.5}, {"sliding_window": 4}):  # not the default scale
            plain = partial(attend_row_by_row, nn.Identity(), layout=layout, options=options, blocked=False)
            kernel = partial(attend_in_one_kernel, bounds=bounds, options=options)
            expected = _with_gradients(name, plain, [tensor.float() for tensor in inputs], upstream)
            compare(_with_gradients(name, kernel, inputs, upstream), by_norm(expected, KERNEL_TOLERANCE))


def check_grouped_kernel(device: torch.device) -> None:
    """It runs only in bf16. An expert without tokens must get a gradient of zero, and not what its memory held."""
    lengths = [0, 900, 0, 1, 67, 0]
    ends = torch.tensor(lengths).cumsum(0).to(device, torch.int32)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    def plain(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part.float() @ each.float() for part, each in zip(rows.split(lengths), stack, strict=True)])

    def kernel(rows: Tensor, stack: Tensor) -> Tensor:
        product = grouped_mm(rows, stack, offs=ends)
        torch.full_like(stack, torch.nan)  # freed at once, for the allocator to hand to the stack's gradient
        return product

    for inputs, outputs in ((256, 384), (256, 8), (8, 384)):  # an expert's matrix, and an adapter's factors
        rows, upstream = random(sum(lengths), inputs), random(sum(lengths), outputs)
        for stack in (random(len(lengths), inputs, outputs), random(len(lengths), outputs, inputs).mT):
            expected = _with_gradients("the product", plain, [rows, stack], upstream)
            found = _with_gradients("the product", kernel, [rows, stack], upstream)
            compare(found, by_norm(expected, KERNEL_TOLERANCE))


def recurrent_problems(model: Any, device: torch.device, dtype: torch.dtype, packed: bool) -> dict[str, str]:
    """Holds the packages' kernels against plain PyTorch on the CPU, where the miniature `model` is.

    The fault is "recurrent_packages" if a row alone is wrong, and "recurrent_kernels" if only a pack is.
    Most of these rows are so short that a leak from one to the next outweighs rounding.
    """
    lengths, width = [70, 1, 3, 2, 5, 1, 2, 19], model.get_input_embeddings().weight.shape[1]
    rows, upstream = torch.randn(2, 1, sum(lengths), width, generator=torch.Generator().manual_seed(0))

    def results(run: Callable[..., Tensor], layer: nn.Module, device: torch.device, dtype: torch.dtype) -> Results:
        def forward(rows: Tensor) -> Tensor:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                return run(layer, rows.to(device), WholeRows(lengths, device)).float().cpu()

        return _with_gradients("the layer's output", forward, [rows], upstream)

    def check(run: Callable[..., Tensor], layer: nn.Module, reference: Reference) -> None:
        for is_training in (False, True):  # Mamba has other kernels for training
            compare(results(run, layer.train(is_training), device, dtype), reference)

    runs = {"recurrent_packages": row_by_row}
    if packed:
        runs["recurrent_kernels"] = in_one_kernel
    problems: dict[str, str] = {}
    for layer in {type(layer): copy.deepcopy(layer) for layer in recurrent_layers(model)}.values():
        allow_kernels(model, False)
        try:
            expected = results(row_by_row, layer.eval(), torch.device("cpu"), torch.float32)
        except Exception as error:  # a model's remote code may have no plain form
            problems["recurrent_kernels"] = f"nothing on a CPU can check it: {describe(error).splitlines()[0]}"
            continue
        finally:
            allow_kernels(model, True)
        for name, run in runs.items():
            if problem := problem_in(check, run, layer.to(device), by_norm(expected, KERNEL_TOLERANCE)):
                problems[name] = problem
    return problems


def _with_gradients(name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Results:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    gradients = torch.autograd.grad(output, leaves, upstream.to(output.dtype))
    by_input = {f"the gradient of {name} by input {index}": gradient for index, gradient in enumerate(gradients)}
    return {name: output.detach()} | by_input
