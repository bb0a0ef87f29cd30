"""Captures CUDA graphs and replays them: a backbone's two passes for each size of pack, and the sampler's steps.

The head and the task's loss run between the two passes, as ordinary code. So they may use any number of labels.
"""

import logging
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainloop.errors import describe
from trainloop.models.memory.allocator import release_memory

logger = logging.getLogger(__name__)

MOST_SIZES = 32  # of packs. Further ones run without a graph.

Inputs = dict[str, Any]
Forward = Callable[[dict[str, Tensor], Inputs], Tensor]  # it uses these parameters in place of its own
Work = Callable[[], None]


class Pool:
    """A stream, the graphs that were captured on it, and the memory that they share.

    They must die together. Destroying any one frees the stream's cuBLAS workspace, whose address the others still use.
    https://github.com/pytorch/pytorch/issues/193402
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.memory = torch.cuda.MemPool()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm_up(self, works: Sequence[Work]) -> None:
        """Compiling, tuning and cuBLAS's first call cannot be captured, and what they keep must not be in the pool."""
        with self._on_own_stream(), torch.random.fork_rng(devices=[self.stream.device]):
            for work in works:
                work()

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """Runs them once more, and returns a replay of each.

        A read by the host would invalidate a capture, which leaks the pool. In that run it only raises an error.
        """
        torch.cuda.empty_cache()
        with (
            torch.cuda.use_mem_pool(self.memory),
            torch.compiler.set_stance("fail_on_recompile"),
            _refusing_host_reads(),
        ):
            self.warm_up(works)
        replays: list[Work] = []
        with self._on_own_stream():
            for work in works:
                replays.append(partial(self._replay, len(self._graphs)))
                self._graphs.append(torch.cuda.CUDAGraph())
                # Other threads, such as NCCL's, go on using CUDA meanwhile.
                with torch.cuda.graph(self._graphs[-1], cast(Any, self.memory.id), self.stream, "thread_local"):
                    work()
        return replays

    def close(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()

    def _replay(self, index: int) -> None:
        self._graphs[index].replay()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The backward pass stays on this thread, as only this one allocates from the pool."""
        torch.clear_autocast_cache()  # or a graph would read a weight's cached copy, and not the weight
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
            torch.clear_autocast_cache()


@contextmanager
def _refusing_host_reads() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CapturedPass:
    """Of one size. Its backward pass adds to the gradients that the parameters have now, in place."""

    hidden: Tensor
    grad_hidden: Tensor
    replay_forward: Work
    replay_backward: Work

    def __init__(self, forward: Forward, parameters: dict[str, nn.Parameter], inputs: Inputs) -> None:
        self.forward = forward
        self.parameters = parameters
        self.inputs = tree_map_only(Tensor, torch.clone, inputs)

    def run_forward(self) -> None:
        self.hidden = self.forward({name: _alias(weight) for name, weight in self.parameters.items()}, self.inputs)
        self.grad_hidden = torch.zeros_like(self.hidden)  # so that a warm-up leaves the gradients as they are

    def run_backward(self) -> None:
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
    """A device's graphs, all of one backbone and in one pool."""

    def __init__(self, falls_back: bool = True) -> None:
        self.falls_back = falls_back
        self.is_off = False
        self.passes: dict[tuple[torch.Size, ...], CapturedPass] = {}
        self.decode_steps: dict[Hashable, Any] = {}
        self._pool: Pool | None = None
        self._kept: dict[Hashable, Tensor] = {}
        self._parameters: dict[str, nn.Parameter] = {}
        self._addresses: list[int] = []
        self._pending: Callable[[], PendingBackward | None] = lambda: None

    @property
    def hold_memory(self) -> bool:
        return self._pool is not None or bool(self._kept)

    def replay(self, forward: Forward, inputs: Inputs) -> Tensor | None:
        """The hidden states, which hold until the next replay. None if this pass must run without a graph."""
        if self._pending() is not None:
            return None
        captured = self._pass_for(forward, inputs)
        if captured is None:
            return None
        captured.load(inputs)
        pending = PendingBackward(captured)
        self._pending = weakref.ref(pending)
        return _Replay.apply(torch.empty(0, requires_grad=True), pending)

    def capture(self, works: Sequence[Work], is_warm: bool = False) -> list[Work] | None:
        """A replay of each, or None if the run goes on without graphs. They must bear being run several times."""
        try:
            self._pool = self._pool or Pool()
            if not is_warm:
                self._pool.warm_up(works)
            return self._pool.capture(works)
        except Exception as error:
            if not self.falls_back:
                raise
            reason = f"a capture fails with {describe(error).splitlines()[0]}"
        self.give_up(reason)  # outside the handler, whose traceback holds on to the activations
        return None

    def keep(self, name: Hashable, tensor: Tensor) -> Tensor:
        """A copy at the address that the last one of this name had, so that the graphs which read it serve again."""
        if self.is_off:
            return tensor
        if name not in self._kept or len(self._kept[name]) < tensor.numel():
            if name in self._kept:
                self._destroy_graphs()
            self._kept[name] = tensor.new_empty(tensor.numel())
        return self._kept[name][: tensor.numel()].view(tensor.shape).detach().copy_(tensor)

    def follow_weights(self, backbone: nn.Module) -> None:
        """A graph reads and writes fixed addresses. DDP moves the gradients once, into its buckets."""
        if not self._parameters:
            self._parameters = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
        addresses = []
        for parameter in self._parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            addresses += [parameter.data_ptr(), parameter.grad.data_ptr()]
        if addresses != self._addresses:
            self._destroy_graphs()
            self._addresses = addresses

    def clear(self) -> None:
        """Hands all their memory back. Later passes are captured anew."""
        self._kept.clear()
        self._destroy_graphs()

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

    def _destroy_graphs(self) -> None:
        if self._pool is not None:
            self.passes.clear()
            self.decode_steps.clear()
            self._pool.close()
            self._pool = None
            release_memory()

    def _pass_for(self, forward: Forward, inputs: Inputs) -> CapturedPass | None:
        # Smaller passes fit into a larger one's memory, but not the other way round.
        tokens = inputs["input_ids"].numel()
        if self.passes and all(tokens > each.inputs["input_ids"].numel() for each in self.passes.values()):
            self._destroy_graphs()
        size = tuple(tensor.shape for tensor in _tensors(inputs))
        if size in self.passes or len(self.passes) == MOST_SIZES:
            return self.passes.get(size)
        captured = CapturedPass(forward, self._parameters, inputs)
        # A warm-up beside a full pool would need the activations' memory twice.
        replays = self.capture([captured.run_forward, captured.run_backward], is_warm=bool(self.passes))
        if replays is None:
            return None
        captured.replay_forward, captured.replay_backward = replays
        self.passes[size] = captured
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
