"""A fast path, and the table of its techniques: when each applies, what it builds on, and how it is installed.

A new technique is a row here, and its name in config/groups.py, which may not import torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal, Self

import torch

from trainloop.data.example import Example, sequences_of
from trainloop.data.packing import distinct_tokens, group_by_length, pack, pack_by_prefix
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.compiling import compile_blocks
from trainloop.models.fast.experts import install_expert_lora, mask_expert_lora
from trainloop.models.fast.head import install_head
from trainloop.models.fast.kernels import install_fused_norm, install_fused_rotary, install_liger
from trainloop.models.fast.linear import install_folded_lora, install_fused_gate, install_onednn, onednn_is_faster
from trainloop.models.fast.recurrent import separate_rows
from trainloop.models.memory.budget import Budget

COMPILED = ("compile", "cuda_graph", "compiled_decoding")  # the later ones build on the first
PREFIXES_PAY_BELOW = 0.85  # the share of an update's tokens that is left once shared ones count once


@dataclass(frozen=True)
class FastPath:
    """The techniques by which a model runs its rows."""

    layout: Literal["packed", "padded", "single"]
    chunked_head: bool
    extras: frozenset[str] = frozenset()  # further techniques, by their names in the table below

    def __str__(self) -> str:
        layout = {"packed": "packed rows", "padded": "padded rows", "single": "one row at a time"}[self.layout]
        head = "head in chunks" if self.chunked_head else "the model's own head"
        return ", ".join([layout, head, *sorted(self.extras)])

    def adding(self, *techniques: str) -> Self:
        return replace(self, extras=self.extras.union(techniques))

    def without(self, *techniques: str) -> Self:
        return replace(self, extras=self.extras.difference(techniques))

    @property
    def techniques(self) -> frozenset[str]:
        """All that it uses."""
        basics = {"packing": self.layout == "packed", "chunked_head": self.chunked_head}
        return self.extras.union(name for name, is_used in basics.items() if is_used)

    def install(self, model: Any) -> None:
        """`restore_classes` undoes it."""
        for name, technique in TECHNIQUES.items():
            if name in self.techniques:
                technique.install(model)

    def possible_extras(self, allowed: frozenset[str]) -> frozenset[str]:
        """Those that the check on the miniature may add to this layout and head."""
        extras = set()
        others = allowed - {"packing", "chunked_head"}
        for name in others:
            technique = TECHNIQUES[name]
            has_what_it_needs = technique.needs is None or technique.needs in self.techniques | others
            if has_what_it_needs and not technique.skips_self_check:
                extras.add(name)
        return frozenset(extras)

    def for_dry_run(self, setup: DeviceSetup) -> Self:
        skipped = [name for name, technique in TECHNIQUES.items() if technique.skipped_in_dry_run]
        if setup.compiles:  # a compiled MLP keeps one more wide tensor, and its pack is padded
            skipped.append("fused_gate")
        return self.without(*skipped)

    def split(self, examples: Sequence[Example], budget: Budget, max_rows: int) -> list[list[Example]]:
        """Into the micro-batches that suit it."""
        if self.layout == "single":
            return group_by_length(examples, budget.tokens, max_rows=1)
        if self.layout == "padded":
            return group_by_length(examples, budget.tokens, max_rows)
        if "shared_prefixes" in self.extras:
            total_tokens = sum(example.tokens for example in examples)
            if distinct_tokens(examples) < PREFIXES_PAY_BELOW * total_tokens:
                return pack_by_prefix(examples, budget.tokens_with_prefix, max_rows)
        return pack(examples, budget.tokens, max_rows)

    def computed_tokens(self, examples: Sequence[Example]) -> int:
        lengths = [len(sequence) for sequence in sequences_of(examples)]
        if self.layout == "padded":
            return len(lengths) * max(lengths)
        if "shared_prefixes" in self.extras:
            return distinct_tokens(examples)
        return sum(lengths)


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
    skips_self_check: bool = False  # the miniature's first check leaves it out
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
        install_onednn,
        skipped_in_dry_run=True,
        for_encoders=True,
    ),
    "folded_lora": Technique(_folding_applies, install_folded_lora, for_encoders=True),
    "fused_gate": Technique(_folding_applies, install_fused_gate),
    "fused_rotary": Technique(install=install_fused_rotary, needs="packing"),
    "expert_lora": Technique(lambda run: run.has_experts and _folding_applies(run), install_expert_lora),
    "masked_lora": Technique(_masking_applies, mask_expert_lora, needs="expert_lora"),
    "liger": Technique(lambda run: run.can_run_on_gpu("liger_kernel"), install_liger, skipped_in_dry_run=True),
    "fused_norm": Technique(install=install_fused_norm),
    "blocked_attention": Technique(lambda run: run.prefers_onednn, needs="packing", skipped_in_dry_run=True),
    "varlen": Technique(lambda run: run.setup.has_flash_attention and not run.has_attention_dropout, needs="packing"),
    "recurrent_kernels": Technique(_recurrent_kernels_apply, needs="packing", skipped_in_dry_run=True),
    "grouped_attention": Technique(lambda run: run.on_gpu, needs="packing"),
    "fused_softmax": Technique(lambda run: run.can_run_on_gpu("triton"), needs="chunked_head", skipped_in_dry_run=True),
    "compile": Technique(install=compile_blocks, skips_self_check=True, skipped_in_dry_run=True),  # --compile decides
    "cuda_graph": Technique(_capture_applies, skips_self_check=True, skipped_in_dry_run=True),
    "compiled_decoding": Technique(skips_self_check=True, skipped_in_dry_run=True),
    "allocator": Technique(skips_self_check=True),
    "tiled_mlp": Technique(skips_self_check=True),
    "offloading": Technique(skips_self_check=True),
}
