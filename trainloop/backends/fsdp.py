"""FSDP2: weights, gradients and optimiser state are all sharded. accelerate cannot set it up on CPUs, so this does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainloop.backends.base import Backend
from trainloop.errors import UsageError
from trainloop.model.loading import transformer_blocks
from trainloop.optim import adamw


class FullySharded(Backend):
    name = "fsdp"
    lockstep = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.config.mx in ("fp16", "fp8"):
            raise UsageError(f"--fsdp does not support --mx {self.config.mx}. Use --mx bf16, or --ds-config zero3.")
        self.placement.weight_shards = self.placement.optimizer_shards = self.ranks.world_size
        self.placement.sharded = True

    def prepare(self, task: nn.Module) -> None:
        mesh = init_device_mesh(self.device.type, (self.ranks.world_size,))
        # Inputs keep their types: rotary tables and a task's own numbers must not be rounded.
        policy = MixedPrecisionPolicy(self.placement.compute_dtype, torch.float32, cast_forward_inputs=False)
        for module in [*transformer_blocks(task), task]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.model, self.optimizer = task, adamw(task, self.config)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        with self.placement.autocast():
            sums = self.model(batch)
        if not torch.is_grad_enabled():
            self.model.reshard()  # the root otherwise stays gathered until a backward
        return sums

    @contextmanager
    def outside_forward(self) -> Iterator[None]:
        self.model.unshard()
        with self.placement.autocast():
            yield
        self.model.reshard()

    def _clip(self, parameters: list[nn.Parameter], limit: float) -> float:
        return float(_whole(nn.utils.clip_grad_norm_(parameters, limit)))

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        return _whole(self._stored(parameter, moment))

    def write(self, parameter: nn.Parameter, moment: str | None, whole: Tensor) -> None:
        stored: Any = self._stored(parameter, moment)
        stored.copy_(distribute_tensor(whole, stored.device_mesh, stored.placements, src_data_rank=None))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
