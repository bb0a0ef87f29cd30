"""Runs the real forward and backward pass on tensors without values, to learn what a micro-batch costs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainloop import compat
from trainloop.data.example import Tokens
from trainloop.errors import describe
from trainloop.models.blueprint import Blueprint
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.kernels import tile_mlps
from trainloop.models.memory.meter import Meter
from trainloop.models.memory.phantom import make_phantom
from trainloop.models.miniature import text_layers

# Given a model: a function that lays sequences out as a batch, and returns one that computes the batch's loss.
Objective = Callable[[Any], Callable[[Sequence[Tokens]], Callable[[], Tensor]]]


class CannotRehearse(Exception):
    """The model's code needs real values."""


@dataclass(frozen=True)
class Cost:
    """Of one micro-batch."""

    peak_bytes: int  # beyond the weights, their gradients and the optimiser's state
    flops: int
    launches: int
    host_syncs: int


class Rehearsal:
    """It runs one layer or two of each kind. Each layer that is left out adds what one of its kind did."""

    def __init__(
        self,
        blueprint: Blueprint,
        setup: DeviceSetup,
        objective: Objective,
        route: str,
        lean_measures: frozenset[str] = frozenset(),
    ) -> None:
        """`route` says how `objective` computes, so that results for one route are not taken for another's."""
        self.blueprint = blueprint
        self.setup = setup
        self.objective = objective
        self.route = route
        self.lean_measures = lean_measures

    def cost(self, sequences: Sequence[Tokens], recompute: bool, lean: bool = False) -> Cost:
        """With the activations of all layers recomputed, or of none. `lean` adds the measures for long rows."""
        setup = self.setup
        measures = sorted(self.lean_measures) if lean else []
        hardware = [setup.device.type, setup.precision, setup.dtype_in_forward(), setup.sharded, setup.ranks_per_row]
        rows = [(sequence.ids, sequence.scored) for sequence in sequences]
        found = self.blueprint.remembered(
            ["cost", self.route, hardware, rows, recompute, measures], lambda: self._try(sequences, recompute, measures)
        )
        if "failure" in found:
            raise CannotRehearse(found["failure"])
        return Cost(**found)

    def _try(self, sequences: Sequence[Tokens], recompute: bool, measures: list[str]) -> dict[str, Any]:
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                return asdict(self._measure(sequences, recompute, measures))
        except Exception as error:  # a model may do anything with the values that it asks for
            return {"failure": describe(error).splitlines()[0]}

    @cached_property
    def _model(self) -> Any:
        model = self.blueprint.shallow_skeleton(self.setup).train()
        make_phantom(model)
        for parameter in model.parameters():
            if parameter.requires_grad:  # as after an earlier micro-batch
                parameter.grad = torch.empty_like(parameter)
        if model.supports_gradient_checkpointing:
            compat.enable_activation_checkpointing(model)
        if self.blueprint.is_frozen:  # what the task trains lies in front of its layers, or among them
            model.enable_input_require_grads()
        self._prepare = self.objective(model)
        self._checkpointing = compat.checkpointing_modules(model)
        return model

    def _measure(self, sequences: Sequence[Tokens], recompute: bool, measures: list[str]) -> Cost:
        model = self._model
        tile_mlps(model, above=0 if "tiled_mlp" in measures else math.inf)
        for module in self._checkpointing:
            module.gradient_checkpointing = recompute
        compute_loss = self._prepare(sequences)
        meter = Meter()
        # The device's own autocast would not apply to phantoms.
        autocast = replace(self.setup, device=torch.device("cpu")).autocast()
        with _watching(text_layers(model), meter) as by_layer, meter:
            with autocast:
                loss = compute_loss()
            if loss.requires_grad:
                loss.backward()

        total = asdict(meter.reading)
        for index in self.blueprint.layers_left_out:
            for name in ("flops", "launches", "host_syncs"):
                total[name] += by_layer[index][name]
            if not ("offloading" in measures and self._checkpointing):
                total["peak_bytes"] += by_layer[index]["live_bytes"]
        del total["live_bytes"]
        return Cost(**total)


@contextmanager
def _watching(layers: list[nn.Module], meter: Meter) -> Iterator[list[Counter[str]]]:
    """For each layer: the bytes that it leaves for the backward pass, and its work in both passes."""
    by_layer: list[Counter[str]] = [Counter() for _ in layers]
    left: set[int] = set()
    working_back: int | None = None
    last: Counter[str] = Counter()

    def since_last() -> Counter[str]:
        nonlocal last
        change = Counter(asdict(meter.reading))
        change.subtract(last)
        last = Counter(asdict(meter.reading))
        return change

    def enter(index: int, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        if index in left:  # it is being recomputed
            return
        since_last()
        hidden = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: go_back_to(index - 1 if index else None))

    def leave(index: int, _layer: nn.Module, _args: Any, result: Any) -> None:
        if index in left:
            return
        left.add(index)
        by_layer[index].update(since_last())
        hidden = tree_leaves(result)[0]
        if index == len(layers) - 1 and hidden.requires_grad:
            hidden.register_hook(lambda _: go_back_to(index))

    def go_back_to(index: int | None) -> None:
        nonlocal working_back
        change = since_last()
        del change["live_bytes"]
        if working_back is not None:
            by_layer[working_back].update(change)
        working_back = index

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, index), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(partial(leave, index)))
        yield by_layer
        go_back_to(None)
