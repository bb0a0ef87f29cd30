"""Leaves out the GPU kernels that fail their check, which the miniature's check in fp32 cannot do.

Some of them exist only in 16 bits. Others run in the model's own forward too, which is that check's reference.
"""

import torch

from trainloop.models.blueprint import Blueprint
from trainloop.models.device_setup import DeviceSetup, device_name
from trainloop.models.fast.grouped_product import has_grouped_kernel, set_looping
from trainloop.models.fast.recurrent_packages import allow_kernels, installed_kernels, refuse_faulty_fla
from trainloop.models.fast.self_check import grouped_kernel_problem, head_widths, recurrent_problems, varlen_problem
from trainloop.models.loading import quiet_transformers
from trainloop.models.quantisation import fused_experts

_FALLBACKS = {
    "varlen": "the variable-length attention kernel is left out",
    "recurrent_kernels": "the recurrent layers' variable-length kernel is left out",
    "recurrent_packages": "the recurrent layers run slowly, in plain PyTorch. Their kernel is left out",
    "grouped_kernel": "the experts run one by one. Their grouped kernel is left out",
}


def choose_kernels(
    blueprint: Blueprint, setup: DeviceSetup, techniques: frozenset[str]
) -> tuple[frozenset[str], list[str]]:
    """Sets what the libraries use in this process. Returns the kernels that failed, and a warning for each."""
    skeleton, device, dtype = blueprint.skeleton, setup.device, setup.compute_dtype
    has_packages = bool(installed_kernels(skeleton))
    if not _is_on_gpu(setup):
        if has_packages:  # transformers before 5.25 hands them a CPU's tensors
            allow_kernels(skeleton, False)
        return frozenset(), []

    refuse_faulty_fla(skeleton, device)
    has_experts = bool(fused_experts(skeleton))
    to_check = sorted(techniques & {"varlen", "recurrent_kernels"})

    @torch.enable_grad()
    def check() -> dict[str, str]:
        problems: dict[str, str | None] = {}
        if "varlen" in to_check:
            problems["varlen"] = varlen_problem(head_widths(skeleton), device, dtype)
        if has_experts and has_grouped_kernel(device, dtype):
            set_looping(False)
            problems["grouped_kernel"] = grouped_kernel_problem(device)
        if has_packages:
            with quiet_transformers():  # it would warn that the packages are unused, as this is built on a CPU
                miniature = blueprint.miniature()
            problems |= recurrent_problems(miniature, device, dtype, "recurrent_kernels" in to_check)
        return {name: problem for name, problem in problems.items() if problem}

    faults = blueprint.remembered(["self-check", device_name(device), str(dtype), to_check], check)
    failed = set(faults)
    if has_experts:
        set_looping("grouped_kernel" in failed or not has_grouped_kernel(device, dtype))
    if has_packages:
        allow_kernels(skeleton, "recurrent_packages" not in failed)
    if "recurrent_packages" in failed:
        failed.add("recurrent_kernels")
    return frozenset(failed), [f"Self-check: {_FALLBACKS[name]}, as {fault}." for name, fault in faults.items()]


def _is_on_gpu(setup: DeviceSetup) -> bool:
    return setup.device.type == "cuda" and not setup.is_planned
