"""Runs the real forward and backward pass on fake tensors, to learn what a micro-batch costs."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from trainloop import compat
from trainloop.errors import describe
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.kernels import tile_mlps
from trainloop.models.memory.fake import Meter, fake_autocast, fake_mode, make_fake
from trainloop.models.memory.state import Size
from trainloop.models.miniature import RealModel, layers_left_out, shallow_skeleton, text_layers, trains_nothing

# Lays rows out as a batch, and returns a function that computes the batch's loss.
Collate = Callable[[Sequence[Any]], Callable[[], Tensor]]


class DryRunFailed(Exception):
    """The model's code needs real values."""


@dataclass(frozen=True)
class Cost:
    """Of one micro-batch."""

    peak_bytes: int  # beyond the weights, the optimiser's state and any gradients of earlier micro-batches
    kept_bytes: int = 0  # what the layers keep on the device for the backward pass
    offloaded_bytes: int = 0  # and what they keep on the host


def fake_model(real: RealModel, setup: DeviceSetup) -> Any:
    """The first layers, with fake weights."""
    model = shallow_skeleton(real, setup)
    make_fake(model)
    return model


@dataclass
class DryRun:
    """It runs one layer or two of each kind. Each layer that is left out keeps what one of its kind did."""

    real: RealModel
    setup: DeviceSetup
    objective: Callable[[Any], Collate]  # of the fake model
    route: str  # says how `objective` computes, so that results for one route are not taken for another's
    memory_savers: frozenset[str] = frozenset()  # those for long rows that the run may use
    owner: nn.Module | None = None  # of the model, if the objective also trains other parameters of it

    def cost(self, rows: Sequence[Any], recompute: bool, saves_memory: bool = False, is_first: bool = False) -> Cost:
        """With the activations of all layers recomputed, or of none. `saves_memory` adds tiles and offloading.

        The first micro-batch of an update allocates the gradients, while its activations go.
        """
        setup = self.setup
        savers = sorted(self.memory_savers) if saves_memory else []
        hardware = [setup.device.type, setup.precision, setup.dtype_in_forward(), setup.sharded, setup.ranks_per_row]
        new_gradients = Size.of(self.real.trained_skeleton.parameters()).trained if is_first else None
        arguments = rows, recompute, savers, new_gradients
        question = ["cost", self.route, hardware, *arguments]
        try:
            return Cost(**self.real.remembered(question, lambda: asdict(self._measure(*arguments))))
        except Exception as error:  # a model may do anything with the values that it asks for
            raise DryRunFailed(describe(error).splitlines()[0]) from None

    @cached_property
    def _prepared(self) -> tuple[Any, Collate, list[Any]]:
        """The fake model, its objective, and the modules that can recompute their activations."""
        model = fake_model(self.real, self.setup).train()
        if model.supports_gradient_checkpointing:
            compat.enable_activation_checkpointing(model)
        if trains_nothing(self.real):  # what the task trains lies in front of its layers, or among them
            model.enable_input_require_grads()
        return model, self.objective(model), compat.checkpointing_modules(model)

    @cached_property
    def _layers_left_out(self) -> Counter[int]:
        return Counter(layers_left_out(self.real))

    @torch.enable_grad()
    def _measure(self, rows: Sequence[Any], recompute: bool, savers: list[str], new_gradients: int | None) -> Cost:
        model, collate, recomputable = self._prepared
        tile_mlps(model, above=0 if "tiled_mlp" in savers else math.inf)
        for module in recomputable:
            module.gradient_checkpointing = recompute
        for parameter in (self.owner or model).parameters():
            if parameter.requires_grad:
                parameter.grad = torch.empty_like(parameter) if new_gradients is None else None
        compute_loss = collate(rows)

        offloads = "offloading" in savers and bool(recomputable)
        gradient_bytes = 0 if new_gradients is None else 4 * (new_gradients - Size.of(model.parameters()).trained)
        copies = self._layers_left_out  # outside the meter, since finding them builds a model
        with fake_mode(self.setup) as meter:
            layers = _LayersLeftOut(meter, text_layers(model), copies, gradient_bytes)
            offloading = _dropping_hidden_states() if offloads else nullcontext()
            with layers.in_forward(), fake_autocast(self.setup), offloading:
                loss = compute_loss()
                kept_bytes = layers.kept_bytes()
            if loss.requires_grad:
                torch.autograd.backward(get_gradient_edge(loss))  # given a tensor, it switches function modes off
        return Cost(meter.peak_bytes, kept_bytes, layers.hidden_bytes if offloads else 0)


def _dropping_hidden_states() -> Any:
    """As offloading does, but to nowhere."""

    def drop(tensor: Tensor) -> Any:
        return partial(torch.empty, tensor.shape, dtype=tensor.dtype) if tensor.dim() == 3 else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(drop, lambda saved: saved() if callable(saved) else saved)


class _LayersLeftOut:
    """Adds them to a meter. Each holds a copy of whatever a layer of its kind holds, until the last one's backward."""

    def __init__(self, meter: Meter, layers: list[nn.Module], copies: Counter[int], gradient_bytes: int) -> None:
        """`copies` says for each layer how many it stands for. Their backward pass allocates `gradient_bytes`."""
        self.meter, self.layers, self.copies, self.gradient_bytes = meter, layers, copies, gradient_bytes
        self.hidden_bytes = 0  # of the inputs of all layers
        self._held_bytes = 0  # by the layers that are left out
        self._kept: list[tuple[weakref.finalize, int]] = []  # for each storage, its bytes in all layers of its kind

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, layer in enumerate(self.layers):
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(partial(self._leave, index), with_kwargs=True))
            yield
        for finalizer, _ in self._kept:  # from here on, `_after_backward` frees the copies
            finalizer.detach()

    def kept_bytes(self) -> int:
        """By all layers."""
        return sum(size for finalizer, size in self._kept if finalizer.alive)

    def _enter(self, _layer: nn.Module, _args: Any) -> None:
        self._before = self.meter.storages.copy()

    def _leave(self, index: int, layer: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if not torch.is_grad_enabled():
            return
        hidden: Any = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if layer is self.layers[-1] and hidden.requires_grad:
            hidden.register_hook(self._after_backward)
        copies = self.copies[index]
        self.hidden_bytes += (1 + copies) * hidden.nbytes
        made = set(self.meter.storages - self._before) - {tree_leaves(result)[0].meta.untyped_storage()}
        for storage in made | {hidden.meta.untyped_storage()}:
            self._hold(copies * storage.nbytes())
            finalizer = weakref.finalize(storage, self._hold, -copies * storage.nbytes())
            self._kept.append((finalizer, (1 + copies) * storage.nbytes()))

    def _after_backward(self, _gradient: Tensor) -> None:
        self._hold(-self._held_bytes)
        self.meter.add(self.gradient_bytes)
        self.gradient_bytes = 0

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self.meter.add(size)
