"""The packages with kernels for recurrent layers. transformers uses any that is installed, on every path."""

import inspect
import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from trainloop.errors import UsageError
from trainloop.models.fast.recurrent import recurrent_layers
from trainloop.models.fast.swapping import own_class


def missing_kernels(model: Any) -> list[str]:
    return [package for module, package in _packages(model).items() if find_spec(module) is None]


def installed_kernels(model: Any) -> list[str]:
    return [package for module, package in _packages(model).items() if find_spec(module) is not None]


def _packages(model: Any) -> dict[str, str]:
    """Those that its recurrent layers would use on a GPU, by the name that they are imported as."""
    packages = {}
    for layer in recurrent_layers(model):
        packages["causal_conv1d"] = "causal-conv1d"
        if hasattr(layer, "D"):  # Mamba's skip connection
            packages["mamba_ssm"] = "mamba-ssm"
        elif hasattr(layer, "A_log"):
            packages["fla"] = "flash-linear-attention"
    return packages


def refuse_faulty_fla(model: Any, device: torch.device) -> None:
    """See https://github.com/fla-org/flash-linear-attention/issues/640 and its fix, pull request 983."""
    fla = sys.modules.get("fla")  # the model's code has imported it, if it can be imported
    if fla is None or "fla" not in _packages(model):
        return
    if Version(fla.__version__) < Version("0.6"):
        raise UsageError(
            f"This model would use flash-linear-attention {fla.__version__}, and trainloop needs 0.6 or later. "
            "Run: pip install --upgrade flash-linear-attention"
        )
    import triton

    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    if is_hopper and Version(triton.__version__) < Version("3.7.1"):
        raise UsageError(
            f"flash-linear-attention computes wrong gradients on a Hopper GPU with Triton {triton.__version__}. "
            "Install torch 2.13, which brings Triton 3.7.1, or run: pip uninstall flash-linear-attention fla-core"
        )


def allow_kernels(model: Any, is_allowed: bool) -> None:
    """Whether this process's models of that family use the packages, or transformers' plain PyTorch functions."""
    for name in {own_class(layer).__module__ for layer in recurrent_layers(model)}:
        module = sys.modules[name]
        for attribute, (with_kernel, plain) in _functions_with_kernels(module).items():
            setattr(module, attribute, with_kernel if is_allowed else plain)


@cache
def _functions_with_kernels(module: ModuleType) -> dict[str, tuple[Any, Any]]:
    """transformers has no switch for them. It wraps each plain function in one that prefers the package's."""
    functions = {}
    for attribute, value in vars(module).items():
        wrapper = value
        if isinstance(value, nn.Module):  # the `kernels` package has wrapped it once more
            wrapper = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if inspect.isfunction(wrapper) and wrapper.__code__.co_qualname.startswith("use_kernel_func_from_hub"):
            functions[attribute] = value, inspect.unwrap(wrapper)
    return functions
