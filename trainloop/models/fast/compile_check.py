"""The start-up check of compiling and of CUDA graphs: on the run's device, in its precision, at the model's real width.

It uses the model's first layers with random weights. What it compiles is what the run then uses.
"""

import copy
import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.errors import describe
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.backbone import Backbone
from trainloop.models.fast.compiling import Compiler
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.self_check import GRADIENT_TOLERANCE, ROW_LENGTH, probe_rows

logger = logging.getLogger(__name__)

# In 16 bits, no two ways to compute agree closely. So both are held against fp32, and compiled code may be off by so
# many times as much as the fast path is.
ROUNDING_ALLOWANCE = 3

Results = dict[str, Tensor]


def with_compiling(
    build_model: Callable[[], Any], fast_path: FastPath, setup: DeviceSetup, longest: int, may_capture: bool
) -> FastPath | None:
    """`fast_path` with as much of the two as gives its results. None if compiling does not."""
    checked = None
    try:
        trial = _Trial(build_model(), fast_path, setup, longest)
        trial.check(fast_path.adding("compile"))
        checked = fast_path.adding("compile")
        if may_capture:
            with _refusing_host_reads(setup.device):  # one would break a capture halfway
                trial.run(trial.backbone(checked), setup)
            trial.check(checked.adding("cuda_graph"))
            checked = checked.adding("cuda_graph")
    except Exception as error:  # the compiler has many ways to fail, and the run needs none of it
        left_out = "CUDA graphs" if checked else "compiling"
        logger.warning("Self-check: going on without %s. %s", left_out, describe(error).splitlines()[0])
    return checked


class Mismatch(Exception):
    pass


class _Trial:
    def __init__(self, model: Any, fast_path: FastPath, setup: DeviceSetup, longest: int) -> None:
        self.model = model.train()
        self.setup = setup
        rows = probe_rows(model, max(longest, ROW_LENGTH))  # over a few tokens, rounding would be a matter of luck
        # The second pack has the size of the first, so it shows whatever was kept of the first one's bounds.
        self.packs = [rows, rows[::-1]]
        in_fp32 = Backbone(copy.deepcopy(model).float(), fast_path)
        self.exact = self.run(in_fp32, replace(setup, precision="no"))
        rounding = self.errors(fast_path)
        usual = statistics.median(rounding.values())
        self.tolerances = {
            name: GRADIENT_TOLERANCE + ROUNDING_ALLOWANCE * max(error, usual) for name, error in rounding.items()
        }

    def backbone(self, fast_path: FastPath) -> Backbone:
        backbone = Backbone(self.model, fast_path, Graphs(falls_back=False))
        backbone.compiler = Compiler(falls_back=False)
        return backbone

    def check(self, fast_path: FastPath) -> None:
        for name, error in self.errors(fast_path).items():
            if not error <= self.tolerances[name]:
                raise Mismatch(f"{name} is off by {error:.1%}.")

    def errors(self, fast_path: FastPath) -> dict[str, float]:
        """Relative to each tensor's norm. Some gradients are zero but for rounding, such as that of a key's bias."""
        found = self.run(self.backbone(fast_path), self.setup)
        floor = 1e-3 * max(float(exact.norm()) for exact in self.exact.values())
        return {
            name: float((found[name] - exact).norm()) / max(float(exact.norm()), floor)
            for name, exact in self.exact.items()
        }

    def run(self, backbone: Backbone, setup: DeviceSetup) -> Results:
        """The gradients add up over the packs, as over an update's micro-batches."""
        backbone.model.zero_grad()
        results = {f"output {index}": _one_pass(backbone, rows, setup) for index, rows in enumerate(self.packs)}
        for name, parameter in backbone.model.named_parameters():
            if parameter.grad is not None:
                results[f"the gradient of {name}"] = parameter.grad
        return results


def _one_pass(backbone: Backbone, rows: list[Tokens], setup: DeviceSetup) -> Tensor:
    batch = backbone.pack(rows).to(setup.device, non_blocking=setup.device.type == "cuda")
    with setup.autocast():
        hidden = backbone(batch.inputs).last_hidden_state[0].index_select(0, batch.positions).float()
    # Weights that differ, so that every label and every feature counts in its own way.
    weights = torch.arange(hidden.numel(), device=setup.device).sin().view_as(hidden)
    (hidden * weights).sum().backward()
    return hidden.detach()


@contextmanager
def _refusing_host_reads(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
