"""FSDP2: weights, gradients and optimiser state are all sharded. accelerate cannot set it up on CPUs, so this does."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from trainloop.models.device_setup import Sharding
from trainloop.models.loading import transformer_blocks
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.engines.fsdp_loading import FsdpSetup


class FullySharded(Engine):
    name = "fsdp"
    lockstep = True
    shards_state = True
    setup: FsdpSetup

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.setup = FsdpSetup(**vars(self.setup), rank=self.world.rank)
        self.setup.sharding = Sharding("fsdp")

    def prepare(self, module: nn.Module) -> None:
        mesh = init_device_mesh(self.device.type, (self.world.size,))
        # Inputs keep their types: rotary tables and a task's own numbers must not be rounded.
        policy = MixedPrecisionPolicy(self.setup.compute_dtype, torch.float32, cast_forward_inputs=False)
        for unit in [*transformer_blocks(module), module]:
            self.setup.hand_over(unit)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.model = module
        self.optimizer = self.optimizer_spec.build(module)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        with self.setup.autocast():
            sums = self.model(batch)
        if not torch.is_grad_enabled():
            self.model.reshard()  # the root otherwise stays gathered until a backward
        return sums

    @contextmanager
    def outside_forward(self) -> Iterator[None]:
        if not hasattr(self.model, "do_nothing"):  # FSDP takes the first module that runs for the root
            self.model.do_nothing = lambda: None
            register_fsdp_forward_method(self.model, "do_nothing")
            self.model.do_nothing()
        self.model.unshard()
        with self.setup.autocast():
            yield
        self.model.reshard()

    @contextmanager
    def whole_weights(self, module: nn.Module) -> Iterator[None]:
        blocks: list[Any] = list(transformer_blocks(module))
        with self.outside_forward():  # so that the root is known before any block runs
            for block in blocks:
                block.set_reshard_after_forward(False, recurse=False)
                block.unshard()
        yield
        for block in blocks:
            block.reshard()
            block.set_reshard_after_forward(True, recurse=False)

    def _clip(self, parameters: list[nn.Parameter], max_norm: float) -> Tensor:
        return _whole(nn.utils.clip_grad_norm_(parameters, max_norm))

    def read(self, parameter: nn.Parameter, kind: str = "weight") -> Tensor:
        return _whole(self._stored(parameter, kind))

    def span(self, parameter: nn.Parameter) -> range:
        rows, width = self.setup.own_rows(parameter), math.prod(parameter.shape[1:])
        return range(rows.start * width, rows.stop * width)

    def read_span(self, parameter: nn.Parameter, kind: str) -> Tensor:
        stored: Any = self._stored(parameter, kind)
        return stored.to_local()

    def write_span(self, parameter: nn.Parameter, kind: str, values: Tensor) -> None:
        shard = self.read_span(parameter, kind)
        shard.copy_(values.view(shard.shape))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
