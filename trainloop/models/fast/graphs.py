"""Captures a backbone's forward and backward pass as CUDA graphs, a pair for each size of pack, and replays them.

The head and the task's loss run between the two, as ordinary code. So they may use any number of labels.
"""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainloop.errors import describe
from trainloop.models.memory.allocator import release_memory

logger = logging.getLogger(__name__)

MOST_SIZES = 32  # further ones run without a graph

Inputs = dict[str, Any]
Forward = Callable[[dict[str, Tensor], Inputs], Tensor]  # it uses these parameters in place of its own


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all pools, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Pool:
    """A stream, and the memory that all of its graphs share."""

    def __init__(self) -> None:
        self.stream = _side_stream(torch.cuda.current_device())
        self.handle = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], None]) -> None:
        """Compiling, tuning and cuBLAS's first call on a stream cannot be captured."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            work()
        torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Nothing is computed until the result is called."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's, go on using CUDA meanwhile.
        capturing = torch.cuda.graph(graph, pool=self.handle, stream=self.stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self.stream), capturing:  # the first puts the stream back if the capture fails
            work()
        return graph.replay


class CapturedPass:
    """Of one size. Its backward pass adds to the gradients that the parameters have now, in place."""

    hidden: Tensor
    grad_hidden: Tensor

    def __init__(self, forward: Forward, parameters: dict[str, nn.Parameter], inputs: Inputs) -> None:
        self.forward = forward
        self.parameters = parameters
        self.inputs = tree_map_only(Tensor, torch.clone, inputs)

    def warm_up(self) -> None:
        self._run_forward()
        self.grad_hidden.zero_()  # so that the gradients stay as they are
        self._run_backward()

    def capture(self, pool: Pool) -> None:
        self.replay_forward = pool.capture(self._run_forward)
        self.replay_backward = pool.capture(self._run_backward)

    def _run_forward(self) -> None:
        self.hidden = self.forward({name: _alias(weight) for name, weight in self.parameters.items()}, self.inputs)
        self.grad_hidden = torch.empty_like(self.hidden)

    def _run_backward(self) -> None:
        with torch.autocast(self.hidden.device.type, enabled=False):
            self.hidden.backward(self.grad_hidden)
        self.hidden = self.hidden.detach()

    def load(self, inputs: Inputs) -> None:
        for own, new in zip(_tensors(self.inputs), _tensors(inputs), strict=True):
            own.copy_(new)


@dataclass
class PendingBackward:
    """It lives from a forward's replay to its backward. Meanwhile the pool holds that pass's activations."""

    captured: CapturedPass


class Graphs:
    """A device's graphs, all of one backbone."""

    def __init__(self, falls_back: bool = True) -> None:
        self.falls_back = falls_back
        self.is_off = False
        self.passes: dict[tuple[torch.Size, ...], CapturedPass] = {}
        self._pool: Pool | None = None
        self._most_tokens = 0
        self._parameters: dict[str, nn.Parameter] = {}
        self._addresses: list[int] = []
        self._pending: Callable[[], PendingBackward | None] = lambda: None

    def replay(self, backbone: nn.Module, forward: Forward, inputs: Inputs) -> Tensor | None:
        """The hidden states, which hold until the next replay. None if this pass must run without a graph."""
        if self.is_off or self._pending() is not None:
            return None
        self._clear_if_gradients_moved(backbone)
        captured = self._pass_for(forward, inputs)
        if captured is None:
            return None
        captured.load(inputs)
        pending = PendingBackward(captured)
        self._pending = weakref.ref(pending)
        return _Replay.apply(torch.empty(0, requires_grad=True), pending)

    def clear(self) -> None:
        """Hands the pool's memory back. Later passes are captured anew."""
        if self._pool is not None:
            self.passes.clear()
            self._pool = None
            release_memory()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_off, self.is_off = self.is_off, True
        try:
            yield
        finally:
            self.is_off = was_off

    def give_up(self, reason: str) -> None:
        logger.warning("Going on without CUDA graphs, as %s.", reason)
        self.is_off = True
        self.clear()

    def _clear_if_gradients_moved(self, backbone: nn.Module) -> None:
        """A graph writes to fixed addresses. DDP moves the gradients once, into its buckets."""
        if not self._parameters:
            self._parameters = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
        addresses = []
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            addresses += [parameter.data_ptr(), parameter.grad.data_ptr()]
        if addresses != self._addresses:
            self.clear()
            self._addresses = addresses

    def _pass_for(self, forward: Forward, inputs: Inputs) -> CapturedPass | None:
        tokens = inputs["input_ids"].numel()
        if tokens > self._most_tokens:  # smaller passes fit into a larger one's memory, but not the other way round
            self.clear()
            self._most_tokens = tokens
        size = tuple(tensor.shape for tensor in _tensors(inputs))
        if size in self.passes or len(self.passes) == MOST_SIZES:
            return self.passes.get(size)
        try:
            self.passes[size] = self._captured(forward, inputs)
            return self.passes[size]
        except Exception as error:
            if not self.falls_back:
                raise
            reason = f"a capture fails with {describe(error).splitlines()[0]}"
        self.give_up(reason)  # outside the handler, whose traceback holds on to the activations
        return None

    def _captured(self, forward: Forward, inputs: Inputs) -> CapturedPass:
        captured = CapturedPass(forward, self._parameters, inputs)
        if self._pool is None:  # a warm-up beside a full pool would need the activations' memory twice
            self._pool = Pool()
            self._pool.warm_up(captured.warm_up)
        captured.capture(self._pool)
        return captured


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, pending: PendingBackward) -> Tensor:
        """`anchor` only makes autograd come back here."""
        ctx.pending = pending
        pending.captured.replay_forward()
        return pending.captured.hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[None, None]:
        captured = ctx.pending.captured
        del ctx.pending
        captured.grad_hidden.copy_(grad_hidden)
        captured.replay_backward()
        return None, None


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    """The same weight and gradient, without DDP's hooks and autograd's tie to the default stream."""
    alias = nn.Parameter(parameter.detach())
    alias.grad = parameter.grad
    return alias


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
