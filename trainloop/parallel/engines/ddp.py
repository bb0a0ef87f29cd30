"""Data parallelism: every rank holds the whole model."""

import warnings
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from trainloop.parallel.engines.base import Engine


class DataParallel(Engine):
    """Gradients are reduced once per update, in a pass of their own after the last micro-batch.

    That gives up overlapping the reduction with the last backward. In return no collective runs inside a micro-batch,
    so a rank can run any number of them, and can start its share again after running out of memory.
    """

    name = "ddp"

    def _kwargs_handlers(self) -> list[Any]:
        # find_unused_parameters also keeps the buckets' order fixed, which a bit-exact resume needs.
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        return [*super()._kwargs_handlers(), ddp]

    def prepare(self, module: nn.Module) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="`broadcast_buffers`")  # accelerate has no other way to say it
            super().prepare(_ForwardOrReduction(module))

    def _forward(self, batch: Any) -> dict[str, Tensor]:
        with self.model.no_sync():
            return self.model(batch)

    def reduce_gradients(self) -> None:
        self.model(None).backward()

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # they are views of DDP's buckets; new ones would double them


class _ForwardOrReduction(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any) -> Any:
        if batch is None:
            return _Touch.apply(*(parameter for parameter in self.parameters() if parameter.requires_grad))
        return self.module(batch)


class _Touch(torch.autograd.Function):
    """Reaches every parameter in the backward pass, which fires DDP's hooks, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
