"""FSDP2: weights, gradients and optimiser state are all sharded. accelerate cannot set it up on CPUs, so this does."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from trainloop import compat
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup, Sharding
from trainloop.models.loading import transformer_blocks
from trainloop.parallel.engines.base import Engine


@dataclass
class FsdpSetup(DeviceSetup):
    """Loads a model without any rank holding all of it.

    Of each matrix in the repeated layers a rank reads only its own rows, and keeps them aside. Until FSDP takes them,
    the model holds a stand-in that has the matrix's shape and takes no memory. It reads as NaN, so that nothing can
    compute with it unnoticed. Vectors and embeddings load whole.
    """

    rank: int = 0
    shards: dict[nn.Parameter, Tensor] = field(default_factory=dict)

    def own_rows(self, tensor: Tensor) -> slice:
        """As FSDP cuts a tensor: into equal slices, of which the last ones may be short or empty."""
        size = math.ceil(len(tensor) / self.world_size)
        return slice(min(self.rank * size, len(tensor)), min((self.rank + 1) * size, len(tensor)))

    def loading(self) -> AbstractContextManager[None]:
        return compat.placing_matrices(self._place)

    def _place(self, name: str, stored: Tensor, dtype: torch.dtype) -> nn.Parameter:
        is_in_a_layer = re.search(r"\.\d+\.", name) is not None
        if not is_in_a_layer:
            return nn.Parameter(stored.to(dtype))
        parameter = nn.Parameter(_stand_in(stored.shape, dtype))
        self.shards[parameter] = stored[self.own_rows(stored)].to(self.device, dtype, copy=True)
        return parameter

    def keep_own_part(self, weight: nn.Parameter) -> None:
        """Every rank packs the whole matrix, as its blocks' scales are not sharded."""
        if torch.__version__ < "2.13":  # its FSDP takes no integers
            raise UsageError("--load-in-4bit with --fsdp needs torch 2.13 or newer. Upgrade it, or drop one of them.")
        self.shards[weight] = weight.data[self.own_rows(weight)].clone()
        # On its device, or transformers would copy it there in full.
        weight.data = _stand_in(weight.shape, weight.dtype, weight.device)

    def injecting(self, model: nn.Module, read: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
        return self._whole(read, torch.device("cpu"))

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
        """Only to be read, since those that are changed while loading are whole anyway."""
        return self._whole(parameters, self.device)

    @contextmanager
    def _whole(self, parameters: Iterable[nn.Parameter], device: torch.device) -> Iterator[None]:
        sharded = [parameter for parameter in dict.fromkeys(parameters) if parameter in self.shards]
        for parameter in sharded:
            shard, rows = self.shards[parameter], math.ceil(len(parameter) / self.world_size)
            by_rank = shard.new_empty(self.world_size, rows, *shard.shape[1:])
            by_rank[self.rank, : len(shard)] = shard
            dist.all_gather(list(by_rank), by_rank[self.rank])
            parameter.data = by_rank.flatten(0, 1)[: len(parameter)].to(
                device if shard.is_floating_point() else shard.device
            )
        yield
        for parameter in sharded:
            parameter.data = _stand_in(parameter.shape, parameter.dtype, parameter.device)

    def hand_over(self, unit: nn.Module) -> None:
        """Put this rank's rows where FSDP will cut them out. It never reads the other rows."""
        for parameter in unit.parameters():
            if parameter in self.shards:
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=self.device)
                parameter.data[self.own_rows(parameter)] = self.shards.pop(parameter)


def _stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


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

    def _forward(self, batch: Any) -> dict[str, Tensor]:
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
