"""The table of techniques: when each applies, what it builds on, and how it is installed.

A new one is a row here, and its name in config/groups.py, which may not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast import kernels
from trainloop.models.fast.compiling import compile_blocks
from trainloop.models.fast.experts import install_expert_lora, mask_expert_lora
from trainloop.models.fast.head import install_head
from trainloop.models.fast.matmul import onednn_is_faster
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import separate_rows
from trainloop.models.fast.rotary import install_fused_rotary


@dataclass(frozen=True)
class RunFacts:
    """All that decides whether a technique can pay in a run."""

    setup: DeviceSetup
    has_lora: bool
    has_attention_dropout: bool
    shares_prefixes: bool
    is_built_in_task: bool
    has_experts: bool
    has_grouped_kernel: bool
    has_recurrent_layers: bool
    lacks_recurrent_kernels: bool

    @property
    def on_gpu(self) -> bool:
        return self.setup.device.type == "cuda"

    @property
    def prefers_onednn(self) -> bool:
        return self.setup.device.type == "cpu" and onednn_is_faster()

    def can_run_on_gpu(self, package: str) -> bool:
        return self.on_gpu and not self.setup.is_planned and find_spec(package) is not None


@dataclass(frozen=True)
class Technique:
    applies: Callable[[RunFacts], bool] = lambda run: True
    install: Callable[[Any], None] = lambda model: None  # it swaps classes, so weights and their names stay as they are
    needs: str | None = None  # another technique
    skips_self_check: bool = False  # it is decided, and checked, at a later point
    skipped_in_dry_run: bool = False  # it needs real values. It must keep no more memory than the plain layer.
    for_encoders: bool = False


def _packing_applies(run: RunFacts) -> bool:
    """A recurrent layer may run once for each row, and under ZeRO-3 all ranks must call it equally often."""
    return not (run.has_recurrent_layers and run.setup.gathers_per_module)


def _recurrent_kernels_apply(run: RunFacts) -> bool:
    return run.has_recurrent_layers and not run.lacks_recurrent_kernels and run.on_gpu and run.setup.precision != "no"


def _folding_applies(run: RunFacts) -> bool:
    """A folded layer multiplies by the frozen weight itself. ZeRO-3 would not gather that, and fp8 would not apply."""
    return run.has_lora and not run.setup.gathers_per_module and run.setup.precision != "fp8"


def _masking_applies(run: RunFacts) -> bool:
    """It spends arithmetic to save launches, which a CPU does not have."""
    return run.has_experts and run.on_gpu and not run.has_grouped_kernel


def _capture_applies(run: RunFacts) -> bool:
    """A replay runs no Python: no engine's hooks, and nothing that a user's task may do to the model's layers."""
    if torch.__version__ < "2.13":  # a capture that fails leaves the random generator unusable
        return False
    return run.on_gpu and run.setup.sharding.kind == "none" and run.is_built_in_task and not run.setup.deterministic


# They are installed in this order. A module that one has taken is left to it.
TECHNIQUES = {
    "packing": Technique(_packing_applies, separate_rows, for_encoders=True),
    "chunked_head": Technique(install=install_head),
    "shared_prefixes": Technique(lambda run: run.shares_prefixes, needs="packing"),
    "onednn": Technique(
        lambda run: run.prefers_onednn and run.setup.precision == "no",
        kernels.install_onednn,
        skipped_in_dry_run=True,
        for_encoders=True,
    ),
    "folded_lora": Technique(_folding_applies, kernels.install_folded_lora, for_encoders=True),
    "fused_gate": Technique(_folding_applies, kernels.install_fused_gate),
    "fused_rotary": Technique(install=install_fused_rotary, needs="packing"),
    "expert_lora": Technique(lambda run: run.has_experts and _folding_applies(run), install_expert_lora),
    "masked_lora": Technique(_masking_applies, mask_expert_lora, needs="expert_lora"),
    "liger": Technique(lambda run: run.can_run_on_gpu("liger_kernel"), kernels.install_liger, skipped_in_dry_run=True),
    "fused_norm": Technique(install=kernels.install_fused_norm),
    "blocked_attention": Technique(lambda run: run.prefers_onednn, needs="packing", skipped_in_dry_run=True),
    "varlen": Technique(lambda run: run.setup.has_flash_attention and not run.has_attention_dropout, needs="packing"),
    "recurrent_kernels": Technique(
        _recurrent_kernels_apply,
        needs="packing",
        skipped_in_dry_run=True,
    ),
    "grouped_attention": Technique(lambda run: run.on_gpu, needs="packing"),
    "fused_softmax": Technique(lambda run: run.can_run_on_gpu("triton"), needs="chunked_head", skipped_in_dry_run=True),
    "compile": Technique(install=compile_blocks, skips_self_check=True, skipped_in_dry_run=True),  # --compile decides
    "cuda_graph": Technique(_capture_applies, skips_self_check=True, skipped_in_dry_run=True),
    "compiled_decoding": Technique(skips_self_check=True, skipped_in_dry_run=True),
    "allocator": Technique(skips_self_check=True),
    "tiled_mlp": Technique(skips_self_check=True),
    "offloading": Technique(skips_self_check=True),
}


def install(model: Any, fast_path: FastPath) -> None:
    """`swapping.restore_classes` undoes it."""
    in_use = _basics(fast_path) | fast_path.extras
    for name, technique in TECHNIQUES.items():
        if name in in_use:
            technique.install(model)


def possible_extras(fast_path: FastPath, allowed: frozenset[str]) -> frozenset[str]:
    """Those that the check on the miniature may add to this layout and head."""
    extras = set()
    others = allowed - {"packing", "chunked_head"}
    for name in others:
        technique = TECHNIQUES[name]
        has_what_it_needs = technique.needs is None or technique.needs in _basics(fast_path) | others
        if has_what_it_needs and not technique.skips_self_check:
            extras.add(name)
    return frozenset(extras)


def for_dry_run(fast_path: FastPath, setup: DeviceSetup) -> FastPath:
    if setup.compiles:  # a compiled MLP keeps one more wide tensor, and its pack is padded
        fast_path = fast_path.without("fused_gate")
    return fast_path.without(*(name for name, technique in TECHNIQUES.items() if technique.skipped_in_dry_run))


def _basics(fast_path: FastPath) -> set[str]:
    in_use = {"packing": fast_path.layout == "packed", "chunked_head": fast_path.chunked_head}
    return {name for name, is_used in in_use.items() if is_used}
